"""The controller's end of an actor. Whatever goes wrong with an actor comes out of here as WorkerLost."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar, overload

import ray
from ray.exceptions import RayError, RayTaskError

from baton.controller.cluster.placement import ActorSlot
from baton.controller.schedule.dispatch import WorkerLost
from baton.errors import BatonError, without_colour

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")


class Handle(Generic[A]):
    """One actor of class A, from its start until it is lost. A call names the class's method, so mypy checks it."""

    def __init__(self, slot: ActorSlot, actor: Any) -> None:
        self.slot = slot
        self.actor = actor
        self._lost: asyncio.Future[WorkerLost] = asyncio.get_running_loop().create_future()

    @property
    def failure(self) -> WorkerLost | None:
        return self._lost.result() if self._lost.done() else None

    @overload
    async def call(self, method: Callable[Concatenate[A, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T: ...

    @overload
    async def call(self, method: Callable[Concatenate[A, P], T], *args: P.args, **kwargs: P.kwargs) -> T: ...

    async def call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        return await self._call(method.__name__, *args, **kwargs)

    async def within(self, seconds: float, call: Awaitable[T]) -> T:
        """Ends the actor if it does not answer `call` in time."""
        try:
            async with asyncio.timeout(seconds):
                return await call
        except TimeoutError:
            raise self.lose(f"is stuck: it did not answer within {seconds:g} s.") from None

    async def stalled_for(self, limit: float) -> float:
        """How long the actor's work has made no progress. Every kind of actor answers this."""
        return await self.within(limit, self._call("stalled_for"))

    async def watch(self, limit: float) -> NoReturn:
        """Raises once the actor is dead, or has made no progress for `limit` seconds."""
        while not self._lost.done():
            if await self.stalled_for(limit) > limit:
                self.lose(f"is stuck: it made no progress for {limit:g} s.")
            await asyncio.wait([self._lost], timeout=min(limit / 4, 2))
        raise self._lost.result()

    def lose(self, reason: str, raised: bool = False) -> WorkerLost:
        """Ends the actor, which also ends every wait on it. The first reason given is the one that is kept."""
        if not self._lost.done():
            self._lost.set_result(WorkerLost(self.slot.name, reason, raised))
            ray.kill(self.actor)
        return self._lost.result()

    async def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await getattr(self.actor, name).remote(*args, **kwargs)
        except RayError as error:
            raise self._explain(error) from None

    def _explain(self, error: RayError) -> Exception:
        if not isinstance(error, RayTaskError):
            detail = " ".join(str(error).split("worker process has died.")[-1].split())
            return self.lose(f"died. {detail[:300]}")
        if isinstance(error.cause, BatonError):
            return error.cause
        return self.lose(f"failed.\n{without_colour(str(error))}", raised=True)


async def despite_failures(calls: Iterable[Awaitable[T]]) -> list[T | None]:
    """Gives None for each actor that is lost, which its supervisor will deal with."""

    async def one(call: Awaitable[T]) -> T | None:
        with suppress(WorkerLost):
            return await call
        return None

    return await asyncio.gather(*map(one, calls))
