"""Starts a worker, watches its memory, and kills it with everything that it has started."""

import asyncio
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from baton.support.processes import process_trees
from baton.support.workers import messages

START_SECONDS = 600
_PACKAGE = Path(__file__).parents[2]
_MOST_STACKS = 8


class MemoryLimit(NamedTuple):
    key: str  # in the config
    gb: float | None  # None is a quarter of the node's

    @property
    def bytes(self) -> float:
        return self.gb * 2**30 if self.gb else psutil.virtual_memory().total / 4


class WorkerProcess:
    """Runs `module`, whose main calls `child.serve`. That gets `setup`, and what it then sends goes to `on_message`.

    The process also ends with the event loop that made it.
    """

    def __init__(
        self,
        module: str,
        setup: Any,
        on_message: Callable[[Any], None],
        memory: MemoryLimit,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[bool] = loop.create_future()  # false if it ended before it had loaded its setup
        self.ended: asyncio.Future[str] = loop.create_future()  # with the cause
        self.alive = True
        self.out_of_memory = False
        self.fullness = 0.0  # how much it has used of the memory that was left to it when it was ready
        self.stacks = ""  # once it has ended: where it crashed or was stopped, as `faulthandler` writes it
        self._cause: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._living = asyncio.create_task(self._live(module, setup, on_message, memory, variables or {}))

    def send(self, message: Any) -> None:
        """Call it only once the process is `ready`."""
        messages.send(self._writer, message)

    def kill(self, cause: str | None = None) -> None:
        if not self.alive:
            return
        self.alive = False
        self._cause = self._cause or cause
        if self._process is not None:
            members = process_trees([self._process.pid]) if self._process.returncode is None else []
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            for member in members:  # some may have left its process group
                with suppress(psutil.Error):
                    member.kill()

    async def stop(self, cause: str, blocked_threads: Iterable[int] = ()) -> None:
        """Kills it, after asking its running threads and `blocked_threads` for their stacks."""
        if not self.alive or self._cause or self._process is None:
            return
        self._cause = cause
        try:
            if sys.platform == "linux":
                for thread in [*blocked_threads, *_running_threads(self._process.pid)][:_MOST_STACKS]:
                    ctypes.CDLL(None).tgkill(self._process.pid, thread, messages.STACK_SIGNAL)
                    await asyncio.sleep(0.05)  # one thread can write at a time
        finally:  # also if this caller is cancelled, since every other has left it to this one
            self.kill()

    async def _live(
        self, module: str, setup: Any, on_message: Callable[[Any], None], memory: MemoryLimit, variables: Any
    ) -> None:
        with ExitStack() as stack:
            try:
                stacks = stack.enter_context(tempfile.TemporaryFile())
                ours, theirs = socket.socketpair()
                with theirs:
                    reader, self._writer = await asyncio.open_connection(sock=ours)
                    stack.callback(self._writer.close)
                    self.send(sys.path)
                    self.send(setup)
                    if not self.alive:
                        return
                    process = self._process = _spawn(module, [theirs.fileno(), stacks.fileno()], variables)
                stack.enter_context(process)  # which reaps it, also if this task is cancelled
                watching = [asyncio.create_task(self._read(reader, on_message))]
                watching.append(asyncio.create_task(self._guard(process, memory)))
                for task in watching:
                    stack.callback(task.cancel)
                await asyncio.wait(watching, return_when=asyncio.FIRST_COMPLETED)
                self.kill()
                while process.poll() is None:
                    await asyncio.sleep(0.005)
                self.stacks = os.pread(stacks.fileno(), 1 << 20, 0).decode(errors="replace")
                self._cause = (self._cause or _death(process.returncode)) + _users_frames(self.stacks)
            except Exception as error:
                self._cause = f"Its process could not be started: {error!r}"
            finally:
                self.kill()
                if not self.ready.done():
                    self.ready.set_result(False)
                self.ended.set_result(self._cause or "Its process was ended.")

    async def _read(self, reader: asyncio.StreamReader, on_message: Callable[[Any], None]) -> None:
        with suppress(EOFError, ConnectionError):
            try:
                problem = await asyncio.wait_for(messages.receive(reader), START_SECONDS)
            except TimeoutError:
                problem = f"Its process did not import it within {START_SECONDS} s."
            if problem:
                return self.kill(problem)
            self.ready.set_result(True)
            while True:
                on_message(await messages.receive(reader))

    async def _guard(self, process: subprocess.Popen[bytes], memory: MemoryLimit) -> None:
        """Returns when the worker has died, or has grown so large that Ray might kill an actor for lack of memory.

        The socket does not always tell of a death, since a fork of the worker may hold it open.
        """
        while process.poll() is None and not self.ready.done():
            await asyncio.wait([self.ready], timeout=0.1)
        limit = memory.bytes
        with suppress(psutil.Error):
            watched = psutil.Process(process.pid)
            at_first = watched.memory_info().rss
            while process.poll() is None:
                if (size := watched.memory_info().rss) > limit:
                    self.out_of_memory = True
                    return await self.stop(f"It used more than {memory.key} ({limit / 2**30:.1f}).")
                self.fullness = (size - at_first) / max(limit - at_first, 1)
                await asyncio.sleep(0.1)


async def reaped(processes: Iterable[WorkerProcess]) -> None:
    """Waits for processes that have been killed."""
    if endings := [process.ended for process in processes]:
        await asyncio.wait(endings, timeout=5)


def _spawn(module: str, descriptors: list[int], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """It writes to this process's log, unbuffered so that a kill loses nothing."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_PACKAGE.parent)]))  # this very package
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", module, *map(str, descriptors)],
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        env={**os.environ, **variables, "PYTHONPATH": path},
        start_new_session=True,
    )


def _running_threads(pid: int) -> list[int]:
    running = []
    with suppress(psutil.Error):
        for thread in psutil.Process(pid).threads():
            with suppress(psutil.Error):
                if psutil.Process(thread.id).status() == psutil.STATUS_RUNNING:
                    running.append(thread.id)
    return running


def _death(status: int) -> str:
    name = f" ({signal.strsignal(-status)})" if status < 0 else ""
    return f"Its process died with status {status}{name}."


def _users_frames(stacks: str) -> str:
    """The first stack, down to where Baton called the user's code."""
    first = re.search(r"(?m)(^  File .*\n)+", stacks)
    frames = first[0].partition(f'  File "{_PACKAGE}/')[0] if first else ""
    return f" It was at (most recent call first):\n{frames[:4000].rstrip()}" if frames else ""
