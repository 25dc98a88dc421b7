"""Scores episodes in processes that can be killed.

A blocking reward has a process to itself for the length of a call. Async rewards share one process, any number of
calls at a time. A call that hangs, or whose process dies, is tried once more in a fresh process.

Three kinds stay in the caller's process: those that only wait for a server or for a reward model, and those that
need the live environments.
"""

import asyncio
import itertools
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil

from baton.config.schema import RewardConfig
from baton.errors import BatonError
from baton.rewards import worker
from baton.rewards.calling import load_rewards, reward_names
from baton.rewards.conventions import Played
from baton.rewards.results import Result
from baton.types import GroupRequest, Message
from baton.user_code import user_traceback

Outcome = tuple[list[Result] | None, str | None]  # each episode's result, or what went wrong
AskModel = Callable[[int, list[Message]], Awaitable[float]]  # takes the reward's index
WithEnvironments = Callable[[Callable[..., Any], dict[str, Any]], Awaitable[Any]]  # calls a reward, adding them

_ATTEMPTS = 2
_START_SECONDS = 600


class _Process:
    """One worker process, and the calls that are waiting for its answers."""

    def __init__(self, configs: Sequence[RewardConfig], max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._calls: dict[int, asyncio.Future[Outcome]] = {}
        self._numbers = itertools.count()
        self._process: asyncio.subprocess.Process | None = None
        self.usable = True
        self.started = asyncio.create_task(self._start(configs))

    async def _start(self, configs: Sequence[RewardConfig]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", worker.__name__, str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": _package_path()},
            )
        reader, self._writer = await asyncio.open_connection(sock=ours)
        worker.send(self._writer, sys.path)
        worker.send(self._writer, configs)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            await worker.receive(reader)
        self._reading = asyncio.create_task(self._read(reader, self._process))

    async def _read(self, reader: asyncio.StreamReader, process: asyncio.subprocess.Process) -> None:
        guard = asyncio.create_task(self._guard_memory(process.pid))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, score, error = await worker.receive(reader)
                if (call := self._calls.get(number)) and not call.done():
                    call.set_result((score, error))
        self.kill()
        self._writer.close()
        status = await process.wait()
        cause = guard.result() if guard.done() else None
        guard.cancel()
        for call in self._calls.values():
            if not call.done():
                call.set_result((None, cause or f"Its process died with status {status}."))

    async def _guard_memory(self, pid: int) -> str | None:
        """Kills a worker that grows too large, before the node runs short of memory and Ray kills an actor."""
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            while process.memory_info().rss <= self._max_bytes:
                await asyncio.sleep(0.1)
            self.kill()
            return f"It used more than rollout.reward_memory_gb ({self._max_bytes / 2**30:.1f})."
        return None

    async def call(self, index: int, arguments: dict[str, Any], count: int, timeout: float) -> Outcome:
        """After a failure the process is retired, and ends with its last call."""
        await asyncio.wait([self.started], timeout=_START_SECONDS)
        if not self.started.done():
            self.kill()
            return None, f"Its process did not import it within {_START_SECONDS} s."
        self.started.result()
        if self._reading.done():
            return None, "Its process died."
        number = next(self._numbers)
        answer = self._calls[number] = asyncio.get_running_loop().create_future()
        outcome: Outcome = None, f"It ran past its timeout of {timeout:g} s."
        try:
            worker.send(self._writer, (number, index, arguments, count))
            await asyncio.wait([answer], timeout=timeout)
            outcome = answer.result() if answer.done() else outcome
            return outcome
        finally:
            del self._calls[number]
            if outcome[1] is not None:
                self.usable = False
            if not self.usable and not self._calls:
                self.kill()

    def kill(self) -> None:
        self.usable = False
        if self._process is not None and self._process.returncode is None:
            with suppress(psutil.Error):  # asyncio's own kill may reap the process, and then warn that it is missing
                process = psutil.Process(self._process.pid)
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        member.kill()

    async def reaped(self) -> None:
        if self._process is not None:
            await self._process.wait()


class RewardPool:
    """Calls the configured rewards for one replica, with at most `size` blocking calls at a time."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        size: int,
        memory_gb: float | None = None,
        steps: int = 0,
        ask_model: AskModel | None = None,
    ) -> None:
        """`steps` is the run's length. Without `ask_model`, reward models give no score."""
        self._steps = steps
        self._ask_model = ask_model
        self._max_bytes = memory_gb * 2**30 if memory_gb else psutil.virtual_memory().total / 4
        self._configs = list(configs)
        self._names = reward_names(configs)
        self._rewards = load_rewards(configs)
        self.takes_groups = any(reward.takes_group for reward in self._rewards)
        self.takes_environments = any(reward.takes_environments for reward in self._rewards)
        self._slots = asyncio.Semaphore(size)
        self._idle: list[_Process] = []
        self._shared: _Process | None = None
        self._all: set[_Process] = set()

    async def start(self) -> None:
        """Starts the first process, so that a file which cannot be imported there stops the run before it trains."""
        if any(reward.runs_in_worker for reward in self._rewards):
            process = self._spawn()
            self._idle.append(process)
            await process.started
            await asyncio.sleep(0)
            if not process.usable:
                raise BatonError("A reward worker died while importing the rewards. Its traceback is in the logs.")

    async def score(
        self,
        request: GroupRequest,
        played: Played,
        as_group: bool = False,
        call_with_environments: WithEnvironments | None = None,
    ) -> dict[str, str]:
        """Adds scores to one episode, or `as_group` to a group's, from the rewards that take one or a group.

        Returns what went wrong with each reward that failed, by name. Its episodes are then unscored.
        Without `call_with_environments`, a reward that takes `environments` gives no score.
        """
        chosen = [i for i, reward in enumerate(self._rewards) if reward.takes_group == as_group and played]
        errors = {}
        outcomes = await asyncio.gather(*(self._score(i, request, played, call_with_environments) for i in chosen))
        for i, (results, why) in zip(chosen, outcomes):
            if why:
                errors[self._names[i]] = f"The reward '{self._names[i]}' failed. {why}"
            for place, (episode, _) in enumerate(played):
                episode.scores[self._names[i]], extras = results[place] if results else (None, {})
                for name, value in extras.items():
                    episode.extras[f"{self._names[i]}/{name}" if name in episode.extras else name] = value
                episode.error = episode.error or errors.get(self._names[i])
                if why and not (self._rewards[i].is_remote or self._rewards[i].is_model):
                    episode.reward_crashed = True
        return errors

    def close(self) -> None:
        for process in self._all:
            process.kill()

    async def reaped(self) -> None:
        """Waits for the processes that `close` killed. Call it before the event loop ends."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(process.reaped() for process in self._all)), 5)

    async def _score(
        self, index: int, request: GroupRequest, played: Played, call_with_environments: WithEnvironments | None
    ) -> Outcome:
        reward = self._rewards[index]
        arguments = reward.arguments(request, played, self._steps)
        if not reward.runs_in_worker:
            return await self._score_in_process(index, arguments, len(played), call_with_environments)
        call = index, arguments, len(played), self._configs[index].timeout
        for attempt in range(_ATTEMPTS):
            if reward.is_async and attempt == 0:
                if self._shared is None or not self._shared.usable:
                    self._shared = self._spawn()
                score, error = await self._shared.call(*call)
            else:  # a second try runs alone, so that it cannot fail for another call's fault
                async with self._slots:
                    process = self._lease(fresh=attempt > 0)
                    score, error = await process.call(*call)
                    self._idle.append(process)
            if error is None:
                break
        return score, error

    async def _score_in_process(
        self, index: int, arguments: dict[str, Any], count: int, call_with_environments: WithEnvironments | None
    ) -> Outcome:
        reward = self._rewards[index]
        timeout = self._configs[index].timeout
        collector, loggers = reward.collector(count)
        try:
            async with asyncio.timeout(timeout if reward.takes_environments else None) as limit:
                if reward.is_remote:
                    value = await reward.function(**arguments)
                elif reward.is_model and self._ask_model:
                    value = await self._ask_model(index, reward.function(**arguments))
                elif reward.takes_environments and call_with_environments:
                    value = await call_with_environments(reward.function, arguments | loggers)
                else:
                    return None, None
            return collector.results(value), None
        except BatonError as error:
            return None, str(error)
        except Exception as error:
            return None, f"It ran past its timeout of {timeout:g} s." if limit.expired() else user_traceback(error)

    def _lease(self, fresh: bool) -> _Process:
        self._idle = [process for process in self._idle if process.usable]
        if self._idle and fresh:
            self._idle.pop().kill()
        return self._idle.pop() if self._idle and not fresh else self._spawn()

    def _spawn(self) -> _Process:
        self._all = {process for process in self._all if process.usable or process._calls}
        process = _Process(self._configs, self._max_bytes)
        self._all.add(process)
        return process


def _package_path() -> str:
    """So that the child finds this very package, however this process found it."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(worker.__file__)))
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
