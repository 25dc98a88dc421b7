"""An MCP server with state. Each episode gets a process of its own, and so an empty basket."""

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

PRICES = {
    "apple": 13,
    "bread": 27,
    "cheese": 58,
    "coffee": 74,
    "egg": 9,
    "honey": 66,
    "milk": 31,
    "rice": 42,
    "tea": 35,
}

server = MCPServer("shop", log_level="WARNING")
basket: list[str] = []


@server.tool()
def buy(item: str) -> str:
    """Put one item in the basket, and get the basket's total."""
    if item not in PRICES:
        raise ToolError(f"The shop sells only {', '.join(PRICES)}.")
    basket.append(item)
    return f"The total is {sum(PRICES[bought] for bought in basket)}."


if __name__ == "__main__":
    server.run()
