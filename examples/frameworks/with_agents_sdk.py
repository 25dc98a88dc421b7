"""An agent of the OpenAI Agents SDK, which uses /v1/responses. Needs openai-agents."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or the SDK uploads every episode to OpenAI


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


async def solve(base_url: str, api_key: str, model: str, prompt: str, answer: int) -> float:
    agent = Agent(name="Assistant", instructions="You are a helpful assistant.", model=model, tools=[multiply])
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client))
        result = await Runner.run(agent, prompt, run_config=config)
    return float(str(answer) in result.final_output)
