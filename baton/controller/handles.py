"""The controller's end of each actor. Whatever goes wrong with an actor comes out of here as WorkerLost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError

from baton.controller.dispatch import WorkerLost
from baton.controller.placement import Seat
from baton.errors import BatonError
from baton.types import Episode, GroupRequest


class Handle:
    def __init__(self, seat: Seat, actor: Any) -> None:
        self.seat, self.actor = seat, actor
        self.holds = 0  # the version of its weights
        self.serving = False
        self.url: str | None = None
        self._lost: asyncio.Future[WorkerLost] = asyncio.get_running_loop().create_future()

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

    async def generate(self, request: GroupRequest, finished: Callable[[list[Episode]], None]) -> Any:
        left, stream = len(request.indices), self.actor.generate.remote(request)
        try:
            async for reference in stream:
                if not left:
                    await stream.completed()  # had the actor died just now, the reference would hold that error
                    return reference
                episodes = await reference
                left -= len(episodes)
                finished(episodes)
        except RayError as error:
            raise self._explain(error) from None
        raise self.lose("ended a group early.")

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
            self._lost.set_result(WorkerLost(self.seat.name, reason, raised))
            ray.kill(self.actor)
        return self._lost.result()

    def _explain(self, error: RayError) -> Exception:
        if not isinstance(error, RayTaskError):
            return self.lose(f"died. {' '.join(str(error).split('worker process has died.')[-1].split())[:300]}")
        if isinstance(error.cause, BatonError):
            return error.cause
        return self.lose(f"failed.\n{error}", raised=True)
