"""The keys of an MCP server under `rollout.mcp_servers`: those of the usual `mcpServers` files, and a few more."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from baton.config.keys import key
from baton.config.tree import KeyPath, Unquoted
from baton.errors import ConfigError, nearest

# How other programs' files spell the same things.
_KEY_ALIASES = {"transport": "type", "transportType": "type", "serverUrl": "url", "httpUrl": "url"}
_HTTP_ALIASES = ("streamable-http", "streamable_http", "streamableHttp")
_FOR_OTHER_CLIENTS = ("disabled", "autoApprove", "alwaysAllow", "trust", "description", "timeout")
_SCRIPTS = (".js", ".mjs", ".cjs", ".ts", ".sh")


@dataclass(kw_only=True)
class McpServerConfig:
    command: str | None = key(None, "The program that is the server, which is spoken to over stdio.", min_length=1)
    args: list[str] = key(list, "Its arguments.")
    env: dict[str, str] = key(dict, "Its variables. It inherits only HOME, LOGNAME, PATH, SHELL, TERM and USER.")
    cwd: str | None = key(None, "Its working directory; null is the run's.", min_length=1)
    url: str | None = key(None, "The address of a server that speaks HTTP, in place of `command`.", min_length=1)
    headers: dict[str, str] = key(dict, "Sent with each request to `url`.")
    type: Literal["stdio", "http", "sse"] | None = key(
        None, "Null is `stdio` for a command, `sse` for a URL that ends in /sse, and otherwise `http`."
    )
    tools: list[str] | None = key(None, "Which of its tools the model gets; null is all of them.", min_length=1)
    prefix: str = key("", "Put before the name of each of its tools.", pattern=r"^[\w.-]*$")
    session: Literal["episode", "shared"] = key(
        "episode", "Each episode has its own, or all of a replica's share one, which suits a server with no state."
    )
    max_sessions: int | None = key(
        None,
        "Most episodes of a replica with a session of their own; null is 32 for a command, and any for a URL.",
        ge=1,
    )
    start_timeout: float = key(60.0, "Seconds for the server to start or to accept a session.", gt=0)

    @property
    def transport(self) -> str:
        if self.type or self.url is None:
            return self.type or "stdio"
        return "sse" if self.url.partition("?")[0].rstrip("/").endswith("/sse") else "http"


Servers = dict[str, McpServerConfig]


def with_usual_spellings(tree: Any, path: KeyPath = ()) -> Any:
    """A config's tree with each `mcp_servers` in the schema's spelling. It must still have its Unquoted values."""
    if not isinstance(tree, dict):
        return tree
    if path[-2:] != ("rollout", "mcp_servers"):
        return {name: with_usual_spellings(value, (*path, name)) for name, value in tree.items()}
    entries = tree["mcpServers"] if tree.keys() == {"mcpServers"} and isinstance(tree["mcpServers"], dict) else tree
    return {
        name: _respelt(entry, ".".join(map(str, (*path, name)))) if isinstance(entry, dict) else entry
        for name, entry in entries.items()
        if not (isinstance(entry, dict) and _as_text(entry.get("disabled")) in ("true", "yes", "on"))
    }


def _respelt(given: dict[str, Any], where: str) -> dict[str, Any]:
    entry = {_KEY_ALIASES.get(name, name): value for name, value in given.items() if name not in _FOR_OTHER_CLIENTS}
    known = [field.name for field in fields(McpServerConfig)]
    for name in entry:
        if name not in known:
            raise ConfigError(f"{where}.{name}: no such key.{nearest(str(name), known)} It takes {', '.join(known)}.")
    if entry.get("type") in _HTTP_ALIASES:
        entry["type"] = "http"
    if isinstance(entry.get("args"), list):
        entry["args"] = [_as_text(value) for value in entry["args"]]
    for name in ("env", "headers"):
        values = entry[name] = entry.get(name) or {}
        # Checked here because pydantic's message would quote the value, which may be a secret.
        if not isinstance(values, dict) or not all(isinstance(_as_text(value), str) for value in values.values()):
            raise ConfigError(f"{where}.{name}: expected a mapping of names to text.")
        entry[name] = {str(variable): _as_text(value) for variable, value in values.items()}
    return entry


def _as_text(value: Any) -> Any:
    if isinstance(value, Unquoted):
        return value.text
    return str(value).lower() if isinstance(value, bool | int | float) else value


def broken_by_servers(servers: Servers) -> Iterator[str]:
    for name, server in servers.items():
        yield from (f"rollout.mcp_servers.{name}{problem}" for problem in _problems(server))


def _problems(server: McpServerConfig) -> Iterator[str]:
    if (server.command is None) == (server.url is None):
        yield ": give either `command`, for a server that Baton starts, or `url`, for one that is running."
        return
    if (server.transport == "stdio") != (server.url is None):
        yield f".type: {server.type} needs {'`command`' if server.type == 'stdio' else '`url`'}."
    if server.url is not None and not re.match(r"https?://[^/\s]", server.url):
        yield ".url: expected an address that starts with http:// or https://."
    for name in ("headers",) if server.url is None else ("args", "env", "cwd"):
        if getattr(server, name):
            yield f".{name}: this would be ignored, because the server has no `{'command' if server.url else 'url'}`."
    for name, value in server.headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"([!-~]+( +[!-~]+)*)?", value):
            yield f".headers.{name}: a header is one line of ASCII, with no space at either end."
    if server.session == "shared" and server.max_sessions is not None:
        yield ".max_sessions: this would be ignored, because there is one session, which is shared."


def map_arguments(servers: Servers, change: Callable[[Any], Any]) -> Servers:
    """The servers with `change` applied to each argument that names a Python file."""
    return {
        name: replace(server, args=[change(entry) if entry.endswith(".py") else entry for entry in server.args])
        for name, server in servers.items()
    }


def server_files(servers: Servers) -> Iterator[Path]:
    """The scripts that the servers' arguments name, for other nodes.

    A script at an absolute path is taken to be installed on each node, unless it is Python: moved, it would lose its
    packages.
    """
    for server in servers.values():
        folder = Path(server.cwd or "")
        for entry in server.args:
            path = folder / entry
            if Path(entry).is_absolute():
                can_move = path.suffix == ".py"
            else:
                can_move = not folder.is_absolute() and path.suffix in (".py", *_SCRIPTS)
            if can_move and path.is_file():
                yield path
