"""Runs tools, environments and agents away from the event loop that drives the engine, so none can block it."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from baton.user_code import is_async, name_of


class UserThread:
    """Blocking calls all run on this one thread, because objects such as database connections are tied to a thread.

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
            return await _free_loop().run(result, name_of(function))
        return result


def _serve(calls: Any) -> None:
    for future, function in iter(calls.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(_as_plain_exception(error))


async def _await_user_code(awaitable: Any) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise _as_plain_exception(error) from error
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise _as_plain_exception(error) from error  # from a task of the user's own


def _as_plain_exception(error: BaseException) -> Exception:
    """`sys.exit()` in a tool must not end the replica, and a future cannot carry StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"{error!r} was raised").with_traceback(error.__traceback__)


class _UserLoop:
    """An event loop for the user's coroutines, on a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._timed_out: asyncio.Task[Any] | None = None  # a call that was blocking the thread when it was cancelled
        self._seen: asyncio.Task[Any] | None = None  # what `is_stuck` last saw running, until the loop next goes round
        self.thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self.thread.start()

    async def run(self, awaitable: Any, name: str) -> Any:
        tasks = []

        async def named() -> Any:
            task = asyncio.current_task()
            assert task is not None
            task.set_name(name)
            tasks.append(task)
            return await _await_user_code(awaitable)

        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(named(), self._loop))
        except asyncio.CancelledError:
            if (running := asyncio.current_task(self._loop)) in tasks:
                self._timed_out = running
            raise

    def blocked_by(self) -> str | None:
        running = asyncio.current_task(self._loop)
        return running.get_name() if running is not None and running is self._timed_out else None

    def is_stuck(self) -> bool:
        """Whether one task has been running, without awaiting, since this was last asked."""
        running = asyncio.current_task(self._loop)
        stuck = running is not None and running is self._seen
        self._seen = running
        self._loop.call_soon_threadsafe(setattr, self, "_seen", None)
        return stuck


_loops: list[_UserLoop] = []


def _free_loop() -> _UserLoop:
    """Coroutines share one loop, so that they can share clients and locks. A spare loop is used while it is blocked."""
    if all(loop.blocked_by() for loop in _loops):
        _loops.append(_UserLoop())
    return next((loop for loop in _loops if not loop.blocked_by()), _loops[-1])


def blocked_by() -> str | None:
    """The name of an async function that is past its time limit and still has not awaited, if there is one."""
    return next(filter(None, (loop.blocked_by() for loop in _loops)), None)


def stuck_threads() -> list[int]:
    """The system's ids of the threads on which an async function has not awaited since this was last called."""
    return [loop.thread.native_id for loop in _loops if loop.is_stuck() and loop.thread.native_id]
