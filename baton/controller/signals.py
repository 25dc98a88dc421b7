"""The controller's event loop, on a thread of its own, and how Ctrl-C and SIGTERM ask it to stop.

The loop has its own thread because a notebook's main thread is already running one, and because it must go on watching
the actors while the main thread runs the user's code.
"""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_SAME_SIGNAL_SECONDS = 0.5  # `timeout` signals the process and then its whole group, which is one request to stop


class Stopped(BaseException):
    """Ctrl-C or SIGTERM. Callers outside Baton see KeyboardInterrupt. A user's `except Exception` lets it through."""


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


class LoopThread:
    """An event loop that runs until it is closed, and takes work from any other thread."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def run(self, work: Awaitable[T]) -> T:
        """Blocks. If the caller is interrupted, `work` is cancelled, and has ended by the time that this raises."""
        outcome: Future[T] = Future()
        ended = threading.Event()
        tasks: list[asyncio.Task[None]] = []

        async def report() -> None:
            try:
                outcome.set_result(await work)
            except BaseException as error:  # SystemExit and KeyboardInterrupt would otherwise end the loop
                outcome.set_exception(error)

        def start() -> None:
            tasks.append(asyncio.create_task(report()))
            tasks[0].add_done_callback(lambda _: ended.set())

        self._loop.call_soon_threadsafe(start)
        try:
            while not ended.wait(0.2):  # Python runs a signal's handler only between two waits
                pass
        except BaseException:
            self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            ended.wait()
            raise
        return outcome.result(timeout=0)

    def close(self) -> None:
        """Cancels what is still running."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())


class ControllerLoop(LoopThread):
    """Its work can watch `stop`, which the first signal sets. A second signal cancels the work."""

    def __init__(self) -> None:
        super().__init__("controller")
        self.stop = asyncio.Event()
        self.may_interrupt: Callable[[], bool] = lambda: False  # whether the first signal also raises Stopped at once
        self.stop_is_final = True  # the run ends with it, and not just one of a notebook's calls
        self._listening = False
        self._first_signal: float | None = None

    @contextmanager
    def stopping_on_signals(self, final: bool = True) -> Iterator[None]:
        """Ends in KeyboardInterrupt if a signal stopped the block. It may be nested, and works on the main thread."""
        if self._listening or threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        self._listening = True
        self.stop_is_final = final
        try:
            yield
        except Stopped:
            raise KeyboardInterrupt from None
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
            self._listening = False
            self._first_signal = None
            self._loop.call_soon_threadsafe(self.stop.clear)

    @property
    def signalled(self) -> bool:
        return self._first_signal is not None

    def _on_signal(self, *_: Any) -> None:
        if self._first_signal is None:
            self._first_signal = time.monotonic()
            self._loop.call_soon_threadsafe(self.stop.set)
            if self.may_interrupt():
                raise Stopped
        elif time.monotonic() - self._first_signal >= _SAME_SIGNAL_SECONDS:
            raise KeyboardInterrupt


def run_stoppable(main: Callable[[asyncio.Event], Awaitable[T]]) -> T:
    """Runs `main` on a loop of its own, and gives it the event that the first signal sets."""
    with closing(ControllerLoop()) as loop, loop.stopping_on_signals():
        return loop.run(main(loop.stop))
