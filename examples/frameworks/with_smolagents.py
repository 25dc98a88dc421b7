"""A smolagents agent, which forces a call in every turn. Needs smolagents and openai. It sends no telemetry."""

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool


@tool
def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One factor.
        b: The other.
    """
    return a * b


def solve(base_url: str, api_key: str, model: str, prompt: str, answer: int) -> float:
    chat = OpenAIModel(model_id=model, api_base=base_url, api_key=api_key)
    agent = ToolCallingAgent(tools=[multiply], model=chat, verbosity_level=LogLevel.OFF)
    return float(str(answer) in str(agent.run(prompt)))
