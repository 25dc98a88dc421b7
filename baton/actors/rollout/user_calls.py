"""Runs tools, environments and agents away from the event loop that drives the engine, so none can block it."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

from baton.user_code import is_async


class UserThread:
    """Blocking calls all run on this one thread, since objects such as database connections insist on that.

    A thread cannot be killed. One that hangs is abandoned, and does not keep the process alive.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] | None = None

    def __enter__(self) -> "UserThread":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._calls is not None:
            self._calls.put(None)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_async(function):
            result = function(*args, **kwargs)
        else:
            if self._calls is None:
                self._calls = queue.SimpleQueue()
                threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
            future: Future[Any] = Future()
            self._calls.put((future, lambda: function(*args, **kwargs)))
            result = await asyncio.wrap_future(future)
        if inspect.isawaitable(result):
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_contained(result), _user_loop()))
        return result


def _serve(calls: Any) -> None:
    for future, function in iter(calls.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(_ordinary(error))


async def _contained(awaitable: Any) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise _ordinary(error) from error
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise _ordinary(error) from error  # from a task of the user's own


def _ordinary(error: BaseException) -> Exception:
    """`sys.exit()` in a tool must not end the replica, and a future cannot carry StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"{error!r} was raised").with_traceback(error.__traceback__)


@cache
def _user_loop() -> asyncio.AbstractEventLoop:
    """One loop for all of the user's coroutines, so that they can share clients and locks."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
