"""Running the controller's event loop so that Ctrl-C and SIGTERM ask it to stop, in a script or in a notebook."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_SAME_SIGNAL_SECONDS = 0.5  # `timeout` signals the process and then its whole group, which is one request to stop


class Stopped(Exception):
    """Ctrl-C or SIGTERM. Outside the event loop it becomes KeyboardInterrupt."""


async def first_of(*awaitables: Awaitable[Any]) -> Any:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def unless_stopped(stop: asyncio.Event, work: Awaitable[T]) -> T:
    async def stopping() -> None:
        await stop.wait()
        raise Stopped

    return await first_of(stopping(), work)


def run_stoppable(main: Callable[[asyncio.Event], Awaitable[T]]) -> T:
    """The first signal sets the event that `main` is given. A second cancels it, and raises KeyboardInterrupt.

    The loop has a thread of its own, because a notebook's main thread is already running one.
    """
    stop, started = asyncio.Event(), threading.Event()
    running: list[Any] = []
    signalled: list[float] = []

    async def wrapped() -> T:
        running.extend([asyncio.get_running_loop(), asyncio.current_task()])
        started.set()
        return await main(stop)

    def on_signal(*_: Any) -> None:
        loop, task = running
        signalled.append(time.monotonic())
        if len(signalled) > 1 and signalled[-1] - signalled[0] < _SAME_SIGNAL_SECONDS:
            return
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(task.cancel if stop.is_set() else stop.set)

    with ThreadPoolExecutor(1, "controller") as thread:
        future = thread.submit(asyncio.run, wrapped())
        started.wait()
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            while not wait([future], timeout=0.2).done:
                pass
            return future.result()
        except (asyncio.CancelledError, Stopped):
            raise KeyboardInterrupt from None
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
