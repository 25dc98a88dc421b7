"""Tools that run outside the replica: MCP servers, and the built-in Python tool."""
