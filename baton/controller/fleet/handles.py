"""The controller's end of each actor. Whatever goes wrong with an actor comes out of here as WorkerLost."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError

from baton.controller.cluster.placement import ActorSlot
from baton.controller.schedule.dispatch import WorkerLost
from baton.errors import BatonError, without_colour
from baton.types import Episode, GroupRequest, Stored


class Handle:
    def __init__(self, slot: ActorSlot, actor: Any) -> None:
        self.slot, self.actor = slot, actor
        self.holds = 0  # the version of its weights
        self.serving = False
        self.url: str | None = None
        self._lost: asyncio.Future[WorkerLost] = asyncio.get_running_loop().create_future()
        self._tickets, self._unsent, self._collecting = itertools.count(), dict[int, GroupRequest](), False
        self._pending: dict[int, tuple[int, Callable[[list[Episode]], None], asyncio.Future[list[Stored]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def loss(self) -> WorkerLost | None:
        return self._lost.result() if self._lost.done() else None

    @property
    def version(self) -> int | None:
        return self.holds if self.serving and not self.loss else None

    async def call(self, method: str, *arguments: Any, limit: float | None = None) -> Any:
        try:
            async with asyncio.timeout(limit):
                return await getattr(self.actor, method).remote(*arguments)
        except TimeoutError:
            raise self.lose(f"is stuck: it did not answer `{method}` within {limit or 0:g} s.") from None
        except RayError as error:
            raise self._explain(error) from None

    async def generate(self, request: GroupRequest, finished: Callable[[list[Episode]], None]) -> list[Stored]:
        """Requests that are made together travel together, and their results come back many at a time."""
        loop, ticket = asyncio.get_running_loop(), next(self._tickets)
        done: asyncio.Future[list[Stored]] = loop.create_future()
        if not self._unsent:
            self._in_background(self._send())
        self._unsent[ticket], self._pending[ticket] = request, (len(request.indices), finished, done)
        return await done

    async def _send(self) -> None:
        requests, self._unsent = self._unsent, {}
        sending = self.actor.submit.remote(requests)
        if not self._collecting:
            self._collecting = True
            self._in_background(self._collect())
        await sending

    async def _collect(self) -> None:
        try:
            while self._pending:
                reference, bundle = self.actor.collect.options(num_returns=2).remote()
                results = await reference
                for ticket, episodes in results.episodes.items():
                    self._pending[ticket][1](episodes)
                for ticket, first in results.complete.items():
                    count, _, done = self._pending.pop(ticket)
                    if not done.cancelled():
                        done.set_result([Stored(bundle, place) for place in range(first, first + count)])
        finally:
            self._collecting = False

    def _in_background(self, work: Awaitable[Any]) -> None:
        """Its failure is that of every request in flight."""

        async def watched() -> None:
            try:
                await work
            except Exception as error:
                failure = self._explain(error) if isinstance(error, RayError) else error
                while self._pending:
                    if not (done := self._pending.popitem()[1][2]).cancelled():
                        done.set_exception(failure)

        self._tasks.add(task := asyncio.create_task(watched()))
        task.add_done_callback(self._tasks.discard)

    async def watch(self, limit: float) -> NoReturn:
        """Raises once the actor is dead, or has made no progress for `limit` seconds."""
        while not self._lost.done():
            if await self.call("stalled_for", limit=limit) > limit:
                self.lose(f"is stuck: it made no progress for {limit:g} s.")
            await asyncio.wait([self._lost], timeout=min(limit / 4, 2))
        raise self._lost.result()

    def lose(self, reason: str, raised: bool = False) -> WorkerLost:
        """Ends the actor, which also ends every wait on it. The first reason given is the one that is kept."""
        if not self._lost.done():
            self._lost.set_result(WorkerLost(self.slot.name, reason, raised))
            ray.kill(self.actor)
        return self._lost.result()

    def _explain(self, error: RayError) -> Exception:
        if not isinstance(error, RayTaskError):
            return self.lose(f"died. {' '.join(str(error).split('worker process has died.')[-1].split())[:300]}")
        if isinstance(error.cause, BatonError):
            return error.cause
        return self.lose(f"failed.\n{without_colour(str(error))}", raised=True)
