"""An MCP server with state. Each episode gets a process of its own, and so an empty basket."""

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

PRICES = {
    "apple": 13,
    "beans": 18,
    "bread": 27,
    "butter": 47,
    "cake": 83,
    "cheese": 58,
    "coffee": 74,
    "corn": 16,
    "egg": 9,
    "fish": 92,
    "flour": 24,
    "honey": 66,
    "jam": 39,
    "juice": 52,
    "lemon": 11,
    "milk": 31,
    "oil": 61,
    "pasta": 29,
    "pepper": 21,
    "rice": 42,
    "salt": 7,
    "soup": 45,
    "sugar": 33,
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
