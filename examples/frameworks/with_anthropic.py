"""The tool runner of Anthropic's client, which uses /v1/messages. Needs anthropic."""

import os

from anthropic import Anthropic, beta_tool

os.environ["ANTHROPIC_OPEN_TELEMETRY"] = "false"


@beta_tool
def multiply(a: int, b: int) -> str:
    """Multiply two numbers."""
    return str(a * b)


def solve(base_url: str, api_key: str, model: str, prompt: str, answer: int) -> float:
    messages = [{"role": "user", "content": prompt}]
    with Anthropic(base_url=base_url, api_key=api_key) as client:
        runner = client.beta.messages.tool_runner(model=model, max_tokens=1024, tools=[multiply], messages=messages)
        return float(str(answer) in runner.until_done().content[0].text)
