"""One connection to an MCP server, through the `mcp` package. All of it runs on the MCP event loop."""

import asyncio
import functools
import os
import ssl
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import IO, Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from baton.config.mcp import McpServerConfig
from baton.errors import one_line

MAX_TOOLS = 1000
_MAX_EVENT_BYTES = 16 << 20
_PROBE_SECONDS = 10.0
_REFUSALS = (401, 403, 408, 429)  # with the 5xx, the statuses that say nothing about the call itself
_GUARD = str(Path(__file__).with_name("guard.py"))


class Broken(Exception):
    """The connection cannot be used any more. The message goes on from 'the server'."""


class Hung(Broken):
    """It is open, but nothing comes back."""


class Connection:
    """It starts to connect when it is made, and lasts until `close` or the server's failure.

    The package's contexts must be entered and left by one task, so a task of its own holds them.
    """

    def __init__(self, config: McpServerConfig, starts: asyncio.Semaphore, stderr: IO[bytes] | None = None) -> None:
        """`starts` is held while a process starts. Without `stderr`, the process writes to ours."""
        self._config = config
        self._starts = starts
        self._stderr = stderr
        self._client: Client | None = None
        self._settled = asyncio.Event()  # it is connected, or never will be
        self._scope = anyio.CancelScope()
        self._failure: str | None = None
        self.has_session = config.transport != "http"  # over HTTP, only if the server gives it an id
        self._holder = asyncio.create_task(self._hold())

    @property
    def is_closed(self) -> bool:
        return self._scope.cancel_called or self._holder.done()

    def when_gone(self, callback: Callable[[], None]) -> None:
        self._holder.add_done_callback(lambda _: callback())

    async def list_tools(self) -> list[types.Tool]:
        client = await self._connected()
        tools: list[types.Tool] = []
        cursor = None
        try:
            async with asyncio.timeout(self._config.start_timeout):
                for _ in range(MAX_TOOLS):
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if len(tools) > MAX_TOOLS:
                        break
                    if not (cursor := page.next_cursor):
                        return tools
        except TimeoutError:
            raise Hung(f"did not list its tools within start_timeout ({self._config.start_timeout:g} s).") from None
        except Exception as error:
            raise await self._broken(f"did not list its tools. {_cause(error)}") from None
        raise Broken(f"lists more than {MAX_TOOLS:,} tools or pages of tools.")

    async def call(self, name: str, arguments: dict[str, Any], timeout: float) -> types.CallToolResult:
        """Raises TimeoutError or MCPError only if the server still answers, so that the call is to blame."""
        client = await self._connected()
        try:
            async with asyncio.timeout(timeout):
                return await client.call_tool(name, arguments)
        except (TimeoutError, MCPError) as error:
            if isinstance(error, ConnectionClosedError | SessionNotFoundError):
                raise await self._broken(f"was lost during a call of {name}. {_cause(error)}") from None
            await self._probe(client, name, min(timeout, _PROBE_SECONDS))
            raise
        except Exception as error:
            raise await self._broken(f"failed in a call of {name}. {_cause(error)}") from None

    async def close(self) -> None:
        """Returns once the server's processes are gone. The package bounds each wait."""
        self._scope.cancel()
        await asyncio.shield(self._holder)

    async def _connected(self) -> Client:
        await self._settled.wait()
        if self._client is None or self.is_closed:
            raise await self._broken("is no longer connected.")
        return self._client

    async def _probe(self, client: Client, name: str, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await client.list_tools()  # the newest protocol has no ping
        except TimeoutError:
            self._scope.cancel()
            raise Hung(f"hangs: since a call of {name} it answers nothing.") from None
        except Exception as error:
            raise await self._broken(f"was lost during a call of {name}. {_cause(error)}") from None

    async def _broken(self, seen: str) -> Broken:
        """The transport's own error says more than what a request saw, and comes out only as it closes."""
        await self.close()
        return Broken(self._failure or seen)

    async def _hold(self) -> None:
        try:
            with self._scope:
                try:
                    await self._stay_connected("legacy")
                except* MCPError as errors:
                    if getattr(_first(errors), "code", None) != types.UNSUPPORTED_PROTOCOL_VERSION:
                        raise
                    await self._stay_connected("auto")
        except Exception as error:
            failed = "was lost" if self._client else "did not start" if self._config.command else "cannot be reached"
            self._failure = f"{failed}. {_cause(error)}"
        finally:
            self._settled.set()

    async def _stay_connected(self, mode: str) -> None:
        """The `legacy` handshake is tried first, because over HTTP the newest protocol has no sessions."""
        with anyio.CancelScope() as start:
            async with AsyncExitStack() as stack:
                async with AsyncExitStack() as starting:
                    if self._config.command:
                        await starting.enter_async_context(self._starts)
                    start.deadline = anyio.current_time() + self._config.start_timeout
                    client = Client(await self._transport(stack), mode=mode, cache=None, validate_tool_results=False)
                    self._client = await stack.enter_async_context(client)
                    start.deadline = float("inf")
                self._settled.set()
                await anyio.sleep_forever()
        self._failure = f"did not answer within start_timeout ({self._config.start_timeout:g} s)."

    async def _transport(self, stack: AsyncExitStack) -> AbstractAsyncContextManager[Any]:
        config = self._config
        if config.url is None:
            return stdio_client(_guarded(config), self._stderr)  # type: ignore[arg-type]
        if config.transport == "sse":
            return sse_client(
                config.url, httpx_client_factory=lambda *_, **__: self._http(), max_sse_event_size=_MAX_EVENT_BYTES
            )
        http = await stack.enter_async_context(self._http())
        return streamable_http_client(config.url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES)

    def _http(self) -> httpx2.AsyncClient:
        """It has no limits of its own on time or on connections, so that calls never queue against their time limit."""
        return httpx2.AsyncClient(
            headers=self._config.headers,
            timeout=None,
            limits=httpx2.Limits(max_connections=None),
            verify=_certificates(),
            event_hooks={"response": [self._inspect]},
        )

    async def _inspect(self, response: httpx2.Response) -> None:
        """The package would report a refusal or an outage as an error of the tool, and without its status."""
        self.has_session |= "mcp-session-id" in response.headers
        is_message = response.request.method == "POST"
        is_outage = is_message and response.is_server_error and b'"jsonrpc"' not in await response.aread()
        if is_outage or (is_message and response.status_code in _REFUSALS):
            response.raise_for_status()


def _guarded(config: McpServerConfig) -> StdioServerParameters:
    """Programs of Baton's own Python environment come first on PATH, as if it had been activated."""
    assert config.command is not None
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    return StdioServerParameters(
        command=sys.executable,
        args=["-I", "-S", _GUARD, str(os.getpid()), os.path.expanduser(config.command), *config.args],
        env={"PATH": path} | config.env,
        cwd=config.cwd and os.path.expanduser(config.cwd),
    )


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Loading them takes longer than the rest of a session."""
    return httpx2.create_ssl_context()


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _cause(error: BaseException) -> str:
    error = _first(error)
    if isinstance(error, httpx2.HTTPStatusError):  # its own text has the URL, which may hold a key
        return f"HTTP {error.response.status_code} {error.response.reason_phrase}."
    return one_line(error)
