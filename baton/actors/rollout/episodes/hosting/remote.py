"""The replica's side of one episode worker: the episodes that have a seat in it, and whether it is still of use."""

import asyncio
import itertools
import re
from contextlib import nullcontext, suppress
from typing import Any

from baton.actors.rollout.episodes.hosting.calls import CLOSE_SECONDS, Scores, Step
from baton.actors.rollout.episodes.hosting.protocol import BEAT_SECONDS, FRAME, Answer, Beat, Call, Cancel, Leave
from baton.config.schema import RolloutConfig
from baton.support.workers.parent import MemoryLimit, WorkerProcess
from baton.user_code import RelayedError

_MODULE = "baton.actors.rollout.episodes.hosting.worker"
_FROZEN_SECONDS = 0.5  # a worker that has been unresponsive for this long is holding up its episodes
_SPENT_SECONDS = 10  # after this long new episodes go to another, which is more than a late import takes
_MOST_FROZEN_SECONDS = 60  # and after this long it is killed, if it has other episodes to hold up


class EpisodeWorker:
    """One process, from before it starts until it has ended. With a `gate`, it starts only once it holds that."""

    def __init__(self, config: RolloutConfig, gate: asyncio.Semaphore | None = None) -> None:
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[bool] = loop.create_future()
        self.ended: asyncio.Future[str] = loop.create_future()  # with the cause
        self.seats: dict[int, Seat] = {}
        self.hosted = 0  # episodes, over its whole life
        self.is_shared = gate is None
        self.process: WorkerProcess | None = None
        self.answers: dict[int, asyncio.Future[Answer]] = {}  # by the number of the call
        self.numbers = itertools.count()
        self.beat = Beat([], set(), False)
        self._unresponsive = 0.0  # seconds, counted in beats so that a pause of the replica does not add to them
        self._killed = False
        self._patience = max(_FROZEN_SECONDS, min(config.episode_timeout / 2, _MOST_FROZEN_SECONDS))
        self._living = asyncio.create_task(self._live(config, gate))

    @property
    def alive(self) -> bool:
        return not self._killed and (self.process is None or self.process.alive)

    @property
    def is_frozen(self) -> bool:
        """Something holds the GIL, or an async function does not await."""
        return self._unresponsive >= _FROZEN_SECONDS

    @property
    def is_spent(self) -> bool:
        """It should finish its episodes and be replaced. That is how a slow leak costs no episode."""
        half_full = self.process is not None and self.process.fullness > 0.5
        return half_full or self._unresponsive >= _SPENT_SECONDS or self.beat.has_abandoned_call

    @property
    def named_seats(self) -> set[int]:
        """The seats whose code was running when it crashed or was stopped, as far as the stacks tell."""
        return set(map(int, re.findall(rf" in {FRAME}(\d+)", self.process.stacks if self.process else "")))

    def take_seat(self) -> "Seat":
        self.hosted += 1
        seat = self.seats[self.hosted] = Seat(self, self.hosted)
        return seat

    def leave(self, seat: "Seat") -> None:
        del self.seats[seat.number]
        if not self.seats and not self.is_shared:
            self.kill()
        elif self.ready.done():
            self.send(Leave(seat.number))

    def send(self, message: Call | Cancel | Leave) -> None:
        if self.process is not None and self.process.alive:
            self.process.send(message)

    def kill(self) -> None:
        self._killed = True
        if self.process is not None:
            self.process.kill()

    async def stop_frozen(self) -> None:
        assert self.process is not None
        cause = f"It held up the other episodes of its process for {self._unresponsive:.1f} s."
        await self.process.stop(cause, self.beat.stuck_threads)

    async def _live(self, config: RolloutConfig, gate: asyncio.Semaphore | None) -> None:
        cause = "Its process was ended."
        try:
            async with gate or nullcontext():
                if self._killed:
                    return
                memory = MemoryLimit("rollout.episode_memory_gb", config.episode_memory_gb)
                process = self.process = WorkerProcess(_MODULE, config, self._take, memory)
                if await asyncio.shield(process.ready):
                    self.ready.set_result(True)
                    await self._watch(process)
                cause = process.ended.result()
        finally:
            if not self.ready.done():
                self.ready.set_result(False)
            self.ended.set_result(cause)

    async def _watch(self, process: WorkerProcess) -> None:
        while True:
            await asyncio.wait([process.ended], timeout=BEAT_SECONDS)
            if process.ended.done():
                return
            self._unresponsive += BEAT_SECONDS
            for number, seat in self.seats.items():
                if self.is_frozen or (self.beat.hogs and number not in self.beat.hogs):
                    seat.held_up += BEAT_SECONDS
                elif self.beat.hogs:
                    seat.held_up = 0.0
            if not self.seats and self.is_spent:
                self.kill()
            elif self._unresponsive >= self._patience and self.hosted > 1:
                await self.stop_frozen()

    def _take(self, message: Answer | Beat) -> None:
        if isinstance(message, Beat):
            self.beat = message
            if not message.stuck_threads:
                self._unresponsive = 0.0
        elif (answer := self.answers.get(message.number)) and not answer.done():
            answer.set_result(message)


class Seat:
    """One episode's `Calls`, made in a worker. If the worker ends, no call returns: the pool cancels the episode."""

    def __init__(self, worker: EpisodeWorker, number: int) -> None:
        self.number = number
        self.held_up = 0.0  # seconds for which the worker was frozen, or slowed by another episode
        self.held_up_in_cancelled_call = 0.0  # the most of that within one call that ran out of time
        self.in_call = False  # also true after a call that was given up on
        self._worker = worker

    async def run_agent(self, offered: dict[str, Any]) -> Scores:
        return await self._call("run_agent", offered)

    async def reset(self, offered: dict[str, Any]) -> str | None:
        return await self._call("reset", offered)

    async def step(self, reply: str) -> Step:
        return await self._call("step", reply)

    async def call_method(self, name: str, arguments: dict[str, Any]) -> str:
        return await self._call("call_method", name, arguments)

    async def get_reward(self) -> float | None:
        return await self._call("get_reward")

    async def close(self, failed: bool) -> None:
        if not self._worker.alive:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(BEAT_SECONDS if failed and self._worker.is_frozen else CLOSE_SECONDS + 1):
                await self._call("close", failed, may_cancel=False)

    async def _call(self, method: str, *arguments: Any, may_cancel: bool = True) -> Any:
        worker = self._worker
        number = next(worker.numbers)
        waiting = worker.answers[number] = asyncio.get_running_loop().create_future()
        held_up_before = self.held_up
        try:
            worker.send(Call(self.number, number, method, arguments))
            self.in_call = True
            answer: Answer = await waiting
            self.in_call = False
        except asyncio.CancelledError:
            if may_cancel:
                self.held_up_in_cancelled_call = max(self.held_up_in_cancelled_call, self.held_up - held_up_before)
                worker.send(Cancel(self.number))
            raise
        finally:
            del worker.answers[number]
        if answer.error:
            raise RelayedError.of(*answer.error)
        return answer.value
