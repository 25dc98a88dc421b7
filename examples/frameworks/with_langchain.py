"""A LangChain agent. Needs langchain and langchain-openai."""

import langsmith
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

langsmith.configure(enabled=False)  # whatever the environment says about tracing


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def solve(base_url: str, api_key: str, model: str, prompt: str, answer: int) -> float:
    chat = ChatOpenAI(base_url=base_url, api_key=api_key, model=model)
    agent = create_agent(chat, tools=[multiply], system_prompt="You are a helpful assistant.")
    result = agent.invoke({"messages": [{"role": "user", "content": prompt}]})
    return float(str(answer) in result["messages"][-1].text)
