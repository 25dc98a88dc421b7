"""What a toolbox needs of tools that run in another process."""

import os
import sys
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from baton.errors import BatonError

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class ToolServerError(BatonError):
    """A server did not start, died or hangs. The episode ends unscored, since that is not the policy's doing."""


class ToolResult(NamedTuple):
    text: str  # for the model
    failed: bool = False
    failure: str | None = None  # for the user, who is shown each tool's first


class ToolSession(Protocol):
    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Keeps to its own time limit. Raises ToolServerError if the server is at fault."""


class ToolServer(Protocol):
    key: str  # in the config
    schemas: list[dict[str, Any]]
    note: str  # for the start of the run

    def session(self) -> AbstractAsyncContextManager[ToolSession]:
        """What one episode calls. Entering it may wait for other episodes to end, and never fails."""

    async def close(self) -> None: ...
