"""An episode worker: a process that runs the agent or the environments of many episodes, as a replica's threads would.

The main thread only answers the replica. It also reports every BEAT_SECONDS, so silence means that the GIL is held.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from baton.actors.rollout.episodes.hosting.calls import DirectCalls
from baton.actors.rollout.episodes.hosting.protocol import BEAT_SECONDS, FRAME, Answer, Beat, Call, Cancel, Leave
from baton.actors.rollout.episodes.task import Task
from baton.actors.rollout.episodes.user_calls import UserThread, stuck_threads
from baton.config.schema import RolloutConfig
from baton.support.workers.child import Send, outside_the_loop, serve
from baton.user_code import is_async, name_of, user_traceback


@dataclass(eq=False)
class _Running:
    """A call of the user's code that has not returned."""

    seat: int
    cpu_seconds: Callable[[], float]
    abandoned: bool = False  # nobody waits for it any more


_running: set[_Running] = set()


class _WatchedCalls(DirectCalls):
    """Lists each call in `_running`, and makes it from a frame whose name tells which episode a stack belongs to."""

    def __init__(self, task: Task, seat: int) -> None:
        super().__init__(task)
        self._seat = seat

    async def _call_on(self, thread: UserThread, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running = _Running(self._seat, lambda: 0.0)

        def blocking() -> Any:
            running.cpu_seconds = _stopwatch()
            with _listed(running):
                result = function(*args, **kwargs)
            return self._named(awaiting, function)(result) if inspect.isawaitable(result) else result

        async def awaiting(result: Any = None) -> Any:
            running.cpu_seconds = lambda: 0.0  # the thread is shared
            with _listed(running):
                return await (function(*args, **kwargs) if result is None else result)

        try:
            return await super()._call_on(thread, self._named(awaiting if is_async(function) else blocking, function))
        finally:
            running.abandoned = True

    def _named(self, wrapper: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        code = wrapper.__code__.replace(co_name=f"{FRAME}{self._seat}")
        return FunctionType(code, wrapper.__globals__, name_of(function), wrapper.__defaults__, wrapper.__closure__)


@contextmanager
def _listed(running: _Running) -> Iterator[None]:
    _running.add(running)
    try:
        yield
    finally:
        _running.discard(running)


def _stopwatch() -> Callable[[], float]:
    """Tells any thread how much CPU time this thread has used from now on."""
    if not hasattr(time, "pthread_getcpuclockid"):  # macOS
        return lambda: 0.0
    clock = time.pthread_getcpuclockid(threading.get_ident())
    start = time.clock_gettime(clock)
    return lambda: time.clock_gettime(clock) - start


class _Host:
    """Handles the replica's messages."""

    def __init__(self, config: RolloutConfig, send: Send) -> None:
        with outside_the_loop():
            self._task = Task(config)
        self._send = send
        self._seats: dict[int, _WatchedCalls] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}  # by seat, which makes one call at a time
        self._hog_seconds = max(config.episode_timeout / 50, 0.2)
        self._beating = asyncio.create_task(self._beat())

    def __call__(self, message: Call | Cancel | Leave) -> None:
        seat = message.seat
        previous = self._answering.get(seat)
        if isinstance(message, Cancel):
            if previous:
                previous.cancel()
        else:
            self._answering[seat] = asyncio.create_task(self._handle(message, previous))

    async def _handle(self, message: Call | Leave, previous: asyncio.Task[None] | None) -> None:
        seat = message.seat
        if previous and not previous.done():  # a cancelled call must first mark its environment as spoilt
            await asyncio.wait([previous])
        if isinstance(message, Leave):
            del self._answering[seat]
            if seat in self._seats:
                self._seats.pop(seat).release()
            return
        if seat not in self._seats:
            self._seats[seat] = _WatchedCalls(self._task, seat)
        try:
            value = await getattr(self._seats[seat], message.method)(*message.arguments)
            self._send(Answer(message.number, value, None))
        except Exception as error:
            self._send(Answer(message.number, None, (type(error).__name__, str(error), user_traceback(error))))

    async def _beat(self) -> None:
        abandoned_before: set[_Running] = set()  # an async call needs a moment to take its cancellation
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            running = _running.copy()
            abandoned = {call for call in running if call.abandoned}
            hogs = {call.seat for call in running if _cpu_seconds(call) > self._hog_seconds}
            self._send(Beat(stuck_threads(), hogs, bool(abandoned & abandoned_before)))
            abandoned_before = abandoned


def _cpu_seconds(call: _Running) -> float:
    try:
        return call.cpu_seconds()
    except OSError:  # its thread has just ended
        return 0.0


if __name__ == "__main__":
    serve(_Host)
