"""Taking turns on shared GPUs, so that each side has nearly the whole card while it works.

Who waits for whom, when the sides share GPUs:
- The trainers work only once every replica has freed its memory.
- The replicas work only once the trainers have moved their state to the host.
- A replica loads while the trainers are kept waiting, because vLLM sizes its cache from the memory that is free.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from baton.actors.rollout.actor import RolloutActor
from baton.actors.train.actor import TrainActor
from baton.config.schema import ClusterConfig
from baton.controller.cluster.placement import Placement
from baton.controller.fleet.handles import despite_failures
from baton.controller.fleet.replicas import Replica
from baton.controller.fleet.trainers import Trainers


class Turns:
    """The turns of one fleet. Where the sides have devices of their own, it only takes the trainers' lock."""

    def __init__(
        self,
        trainers: Trainers,
        replicas: Callable[[], list[Replica]],
        placement: Placement,
        limits: ClusterConfig,
        samples_ahead: bool,
    ) -> None:
        """With `samples_ahead` the sides work at the same time, so the trainers keep their state on the GPUs."""
        self._trainers = trainers
        self._replicas = replicas
        self._limits = limits
        self._share_devices = placement.colocated
        self._replicas_sleep = placement.colocated and placement.engine == "vllm"
        self._trainers_leave = placement.colocated and not samples_ahead
        self._trainers_have_left = False
        self._loading = 0  # replicas, which hold the trainers' lock between them
        self._beginning_to_load = asyncio.Lock()

    @asynccontextmanager
    async def of_the_trainers(self, is_sampling: Callable[[], bool]) -> AsyncIterator[None]:
        """The built-in engine drops its cache and goes on. vLLM gives up its weights too, so its episodes end first.

        That wait is outside the trainers' lock, which a replacement replica would need.
        """
        while self._replicas_sleep and is_sampling():
            await asyncio.sleep(0.005)
        async with self._trainers.lock:
            if self._share_devices:
                limit = self._limits.stuck_timeout
                await despite_failures(r.free_memory(limit, self._replicas_sleep) for r in self._replicas())
            self._trainers_have_left = False
            yield

    @asynccontextmanager
    async def of_the_replicas(self) -> AsyncIterator[None]:
        """Holds the trainers' lock for a weight transfer. The replicas keep the GPUs after it."""
        async with self._trainers.lock:
            await self._move_trainers_out()
            yield

    @asynccontextmanager
    async def to_load(self, replica: Replica) -> AsyncIterator[None]:
        """Several replicas may load at once. Each then frees its memory, since the next turn may be the trainers'."""
        if not self._share_devices:
            yield
            return
        await self._trainers.started.wait()
        async with self._beginning_to_load:
            if not self._loading:
                await self._trainers.lock.acquire()
            self._loading += 1
        try:
            async with self._beginning_to_load:
                await self._move_trainers_out()
            yield
            await replica.within(self._limits.stuck_timeout, replica.call(RolloutActor.sleep))
        finally:
            self._loading -= 1
            if not self._loading:
                self._trainers.lock.release()

    async def _move_trainers_out(self) -> None:
        if self._trainers_leave and not self._trainers_have_left:
            await asyncio.gather(*(rank.call(TrainActor.leave_device) for rank in self._trainers.ranks))
            self._trainers_have_left = True
