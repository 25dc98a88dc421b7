"""An MCP server's tools, and the sessions through which episodes call them.

Who waits for whom: an episode waits for one of `max_sessions` before it starts, and keeps it to its end. It connects at
its first call, so an episode that makes none costs no process. Connections live on an event loop of their own, which
keeps their parsing and their processes away from the loop that drives the engine.
"""

import asyncio
import functools
import json
import tempfile
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

import pydantic_core
from mcp import MCPError, types

from baton.actors.rollout.tool_servers.interface import CORES, ToolResult, ToolServerError
from baton.actors.rollout.tool_servers.mcp_connection import Broken, Connection, Hung
from baton.config.mcp import McpServerConfig
from baton.config.secrets import SecretFilter
from baton.errors import ConfigError, nearest

T = TypeVar("T")

_DEFAULT_PROCESSES = 32
_STDERR_BYTES = 1500


class McpServer:
    """One entry of `rollout.mcp_servers`. Making it connects once, to list the tools, and blocks until that is done."""

    def __init__(self, name: str, config: McpServerConfig, timeout: float) -> None:
        self.key = f"rollout.mcp_servers.{name}"
        self._config = config
        self._timeout = timeout
        self._is_shared = config.session == "shared"
        self._limit = config.max_sessions or (_DEFAULT_PROCESSES if config.command and not self._is_shared else None)
        self._slots = asyncio.Semaphore(self._limit) if self._limit else nullcontext()
        self._starts = asyncio.Semaphore(CORES)  # more at once would only run into start_timeout
        self._connections: set[Connection] = set()
        self._shared: Connection | None = None
        listed, has_session = asyncio.run_coroutine_threadsafe(self._list_tools(), _loop()).result()
        tools = self._chosen(listed)
        self.schemas = [_schema(tool, config.prefix) for tool in tools]
        names = ", ".join(config.prefix + tool.name for tool in tools)
        self.note = f"{self.key} ({config.transport}) has the tools {names}. {self._describe_sessions(has_session)}"

    @asynccontextmanager
    async def session(self) -> AsyncIterator["_Session"]:
        async with self._slots:
            session = _Session(self, in_order=not self._is_shared)
            try:
                yield session
            finally:
                session.has_ended = True
                if session.has_called and not self._is_shared:
                    await asyncio.shield(_on_loop(self._end(session)))

    async def close(self) -> None:
        async def close_all() -> None:
            await asyncio.gather(*(connection.close() for connection in self._connections))

        await _on_loop(close_all())

    async def _list_tools(self) -> tuple[list[types.Tool], bool]:
        with tempfile.TemporaryFile() as stderr:
            connection = Connection(self._config, self._starts, stderr)
            try:
                return await connection.list_tools(), connection.has_session
            except Broken as error:
                await connection.close()
                stderr.seek(0)
                hide = SecretFilter(self._config, ("rollout", "mcp_servers", "server"))
                written = hide(stderr.read().decode(errors="replace")).strip()[-_STDERR_BYTES:]
                said = f"\nIts last output:\n{written}" if written else ""
                raise ConfigError(f"{self.key}: the server {hide(str(error))}{said}") from None
            finally:
                await connection.close()

    def _chosen(self, listed: list[types.Tool]) -> list[types.Tool]:
        by_name = {tool.name: tool for tool in listed}
        if not by_name:
            raise ConfigError(f"{self.key}: the server has no tools.")
        for name in self._config.tools or ():
            if name not in by_name:
                has = ", ".join(by_name)
                raise ConfigError(f"{self.key}.tools: it has no tool '{name}'.{nearest(name, by_name)} It has: {has}.")
        # Sorted, because a server may list them in another order each time, and every replica must write one prompt.
        return [by_name[name] for name in dict.fromkeys(self._config.tools or sorted(by_name))]

    def _describe_sessions(self, has_session: bool) -> str:
        if self._is_shared:
            return "A replica's episodes share one session."
        if not has_session:
            return "Warning: the server keeps no sessions, so all episodes share whatever state it has."
        own = f"Each episode has its own {'process' if self._config.command else 'session'}"
        bound = f", so a replica plays at most {self._limit} at once (max_sessions)" if self._limit else ""
        return f"{own}{bound}. If the server has no state, `session: shared` is faster."

    async def call(self, session: "_Session", name: str, arguments: dict[str, Any]) -> ToolResult:
        """Runs on the MCP loop."""
        try:
            pydantic_core.from_json(pydantic_core.to_json({"params": {"arguments": arguments}}), allow_inf_nan=False)
        except ValueError as error:  # sending them would break the connection
            return ToolResult(f"Error: wrong arguments. {error}", True)
        try:
            result = await self._call_or_reconnect(session, name.removeprefix(self._config.prefix), arguments)
        except TimeoutError:
            overran = f"It ran past rollout.tool_timeout ({self._timeout:g} s)."
            return ToolResult(f"Error: timed out after {self._timeout:g} s.", True, overran)
        except MCPError as error:
            return ToolResult(f"Error: {error}", True, f"{self.key} answered: {error}")
        except Broken as error:
            logs = " What it wrote is in the replica's log." if self._config.command else ""
            raise ToolServerError(f"{self.key}: the server {error}{logs}") from None
        text = _as_text(result)
        if not result.is_error:
            return ToolResult(text)
        return ToolResult(text if text.startswith("Error") else f"Error: {text}", True, f"{self.key}: {text[:2000]}")

    async def _call_or_reconnect(self, session: "_Session", name: str, arguments: Any) -> types.CallToolResult:
        """An episode's own connection is never replaced, since its state would be gone."""
        if session.has_ended:
            raise Broken("is no longer connected.")
        if not self._is_shared:
            session.connection = session.connection or self._connect()
            return await session.connection.call(name, arguments, self._timeout)
        try:
            return await self._shared_connection().call(name, arguments, self._timeout)
        except Hung:
            raise
        except Broken:  # it may have died while idle, or of another episode's call
            return await self._shared_connection().call(name, arguments, self._timeout)

    def _shared_connection(self) -> Connection:
        if self._shared is None or self._shared.is_closed:
            self._shared = self._connect()
        return self._shared

    def _connect(self) -> Connection:
        connection = Connection(self._config, self._starts)
        self._connections.add(connection)
        connection.when_gone(lambda: self._connections.discard(connection))
        return connection

    async def _end(self, session: "_Session") -> None:
        if session.connection:
            await session.connection.close()


class _Session:
    """One episode's use of a server. If the server has state, the calls of a turn reach it one after another."""

    def __init__(self, server: McpServer, in_order: bool) -> None:
        self._server = server
        self._order = asyncio.Lock() if in_order else nullcontext()
        self.connection: Connection | None = None  # only the MCP loop touches it
        self.has_called = False
        self.has_ended = False

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        self.has_called = True
        async with self._order:
            return await _on_loop(self._server.call(self, name, arguments))


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mcp", daemon=True).start()
    return loop


def _on_loop(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _loop()))


def _schema(tool: types.Tool, prefix: str) -> dict[str, Any]:
    """Titles are left out, as for functions: they only repeat the names, in every prompt."""

    def untitled(entry: Any) -> Any:
        return {k: v for k, v in entry.items() if k not in ("title", "$schema")} if isinstance(entry, dict) else {}

    properties = {name: untitled(entry) for name, entry in (tool.input_schema.get("properties") or {}).items()}
    parameters = untitled(tool.input_schema) | {"properties": properties}
    description = (tool.description or "").strip()
    function = {"name": prefix + tool.name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _as_text(result: types.CallToolResult) -> str:
    """Structured content is shown only where there is no text, which by the protocol repeats it."""
    parts = [_part_as_text(part) for part in result.content]
    if result.structured_content is not None and not any(part.type == "text" for part in result.content):
        parts.insert(0, json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)


def _part_as_text(part: types.ContentBlock) -> str:
    if part.type == "text":
        return part.text
    if part.type == "resource_link":
        return f"[resource {part.name}: {part.uri}]"
    if part.type != "resource":
        return f"[{part.mime_type} content, not shown]"
    if isinstance(part.resource, types.TextResourceContents):
        return part.resource.text
    return f"[binary resource {part.resource.uri}, not shown]"
