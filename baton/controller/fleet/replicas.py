"""One rollout replica as the controller sees it: its state, and the groups that it is playing."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from ray.exceptions import RayError

from baton.actors.rollout.actor import RolloutActor
from baton.controller.cluster.placement import ActorSlot
from baton.controller.fleet.handles import Handle
from baton.controller.schedule.dispatch import WorkerLost
from baton.types import Episode, GroupRequest, Stored


class State(Enum):
    STARTING = auto()  # it has not yet confirmed the trainers' weights
    SERVING = auto()
    ASLEEP = auto()  # it has given its GPU's memory to the trainers, until the next weight update
    LOST = auto()


class _InFlight(NamedTuple):
    size: int
    on_episodes: Callable[[list[Episode]], None]
    done: asyncio.Future[list[Stored]]


class Replica(Handle[RolloutActor]):
    """Requests that are made together travel in one message, and their results come back many at a time."""

    def __init__(self, slot: ActorSlot, actor: Any) -> None:
        super().__init__(slot, actor)
        self.state = State.STARTING
        self.url: str | None = None
        self.takes_adapter = False  # its engine is sent a LoRA adapter alone. This is known once it is linked.
        self._version = 0
        self._tickets = itertools.count()
        self._unsent: dict[int, GroupRequest] = {}
        self._in_flight: dict[int, _InFlight] = {}
        self._collecting = False
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def version(self) -> int | None:
        """The version of its weights, or None while it cannot serve."""
        return self._version if self.state is State.SERVING else None

    def serve(self, version: int) -> None:
        if self.state is not State.LOST:
            self.state = State.SERVING
            self._version = version

    async def free_memory(self, limit: float, stops_serving: bool) -> None:
        if self.state is State.SERVING:
            if stops_serving:
                self.state = State.ASLEEP
            await self.within(limit, self.call(RolloutActor.sleep))

    def lose(self, reason: str, raised: bool = False) -> WorkerLost:
        self.state = State.LOST
        return super().lose(reason, raised)

    async def generate(self, request: GroupRequest, finished: Callable[[list[Episode]], None]) -> list[Stored]:
        ticket = next(self._tickets)
        done: asyncio.Future[list[Stored]] = asyncio.get_running_loop().create_future()
        if not self._unsent:
            self._in_background(self._send())
        self._unsent[ticket] = request
        self._in_flight[ticket] = _InFlight(len(request.indices), finished, done)
        return await done

    async def _send(self) -> None:
        requests, self._unsent = self._unsent, {}
        sending = self.actor.submit.remote(requests)
        if not self._collecting:
            self._collecting = True
            self._in_background(self._collect())
        await sending

    async def _collect(self) -> None:
        """The transcripts come as a second reference, which the controller passes on unread."""
        try:
            while self._in_flight:
                reference, bundle = self.actor.collect.options(num_returns=2).remote()
                results = await reference
                for ticket, episodes in results.episodes.items():
                    self._in_flight[ticket].on_episodes(episodes)
                for ticket, first in results.complete.items():
                    size, _, done = self._in_flight.pop(ticket)
                    if not done.cancelled():
                        done.set_result([Stored(bundle, place) for place in range(first, first + size)])
        finally:
            self._collecting = False

    def _in_background(self, work: Awaitable[Any]) -> None:
        """If `work` fails, so does every request in flight."""

        async def watched() -> None:
            try:
                await work
            except Exception as error:
                failure = self._explain(error) if isinstance(error, RayError) else error
                while self._in_flight:
                    _, request = self._in_flight.popitem()
                    if not request.done.cancelled():
                        request.done.set_exception(failure)

        task = asyncio.create_task(watched())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
