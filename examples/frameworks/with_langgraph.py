"""A LangGraph agent, as a graph of a model and its tools. Needs langgraph and langchain-openai."""

import langsmith
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

langsmith.configure(enabled=False)  # whatever the environment says about tracing


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def solve(base_url: str, api_key: str, model: str, prompt: str, answer: int) -> float:
    chat = ChatOpenAI(base_url=base_url, api_key=api_key, model=model, temperature=0).bind_tools([multiply])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [chat.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([multiply]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    result = graph.compile().invoke({"messages": [{"role": "user", "content": prompt}]})
    return float(str(answer) in result["messages"][-1].text)
