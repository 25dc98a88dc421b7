"""The keys of an MCP server under `rollout.mcp_servers`."""

from dataclasses import dataclass

from baton.config.keys import key


@dataclass(kw_only=True)
class McpServerConfig:
    command: str | None = key(None, "The program that is the server, which is spoken to over stdio.", min_length=1)
    args: list[str] = key(list, "Its arguments.")
    url: str | None = key(None, "The address of a server that speaks HTTP, in place of `command`.", min_length=1)
