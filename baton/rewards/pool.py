"""Scores episodes in processes that can be killed.

A blocking reward has a process to itself for the length of a call. Async rewards share one process, any number of
calls at a time. A call that hangs, or whose process dies, is tried once more in a fresh process.

Three kinds stay in the caller's process: those that only wait for a server or for a reward model, and those that
need the live environments.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from baton.config.schema import RewardConfig
from baton.errors import BatonError
from baton.rewards import worker
from baton.rewards.calling import load_rewards, reward_names
from baton.rewards.conventions import Played
from baton.rewards.results import Result
from baton.support.workers.parent import MemoryLimit, WorkerProcess, reaped
from baton.types import GroupRequest, Message
from baton.user_code import user_traceback

Outcome = tuple[list[Result] | None, str | None]  # each episode's result, or what went wrong
AskModel = Callable[[int, list[Message]], Awaitable[float]]  # takes the reward's index
WithEnvironments = Callable[[Callable[..., Any], dict[str, Any]], Awaitable[Any]]  # calls a reward, adding them

_ATTEMPTS = 2
_VARIABLES = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


class _Process(WorkerProcess):
    """One worker process, and the calls that are waiting for its answers."""

    def __init__(self, configs: Sequence[RewardConfig], memory: MemoryLimit) -> None:
        super().__init__(worker.__name__, configs, self._take_answer, memory, _VARIABLES)
        self._calls: dict[int, asyncio.Future[Outcome]] = {}
        self._numbers = itertools.count()
        self._retired = False

    @property
    def usable(self) -> bool:
        return self.alive and not self._retired

    def _take_answer(self, message: tuple[int, list[Result] | None, str | None]) -> None:
        number, results, error = message
        if call := self._calls.get(number):
            call.set_result((results, error))

    async def call(self, index: int, arguments: dict[str, Any], count: int, timeout: float) -> Outcome:
        """After a failure the process is retired, and ends with its last call."""
        if not await asyncio.shield(self.ready):
            return None, self.ended.result()
        number = next(self._numbers)
        answer = self._calls[number] = asyncio.get_running_loop().create_future()
        outcome: Outcome = None, f"It ran past its timeout of {timeout:g} s."
        try:
            self.send((number, index, arguments, count))
            await asyncio.wait([answer, self.ended], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                outcome = answer.result()
            elif self.ended.done():
                outcome = None, self.ended.result()
            return outcome
        finally:
            del self._calls[number]
            if outcome[1] is not None:
                self._retired = True
            if self._retired and not self._calls:
                self.kill()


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
        self._memory = MemoryLimit("rollout.reward_memory_gb", memory_gb)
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
            if not await asyncio.shield(process.ready):
                raise BatonError(f"A reward worker died while importing the rewards. {process.ended.result()}")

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
        await reaped(self._all)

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
        self._all = {process for process in self._all if not process.ended.done()}
        process = _Process(self._configs, self._memory)
        self._all.add(process)
        return process
