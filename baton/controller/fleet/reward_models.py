"""The actors that hold reward models. The replicas call them directly, so each must be told where they are."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable

from baton.actors.rollout.actor import RolloutActor
from baton.actors.rollout.reward_actor import RewardActor
from baton.config.schema import ClusterConfig
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import ActorSlot
from baton.controller.cluster.reservation import Reservation
from baton.controller.fleet.handles import Handle, despite_failures
from baton.controller.fleet.replicas import Replica
from baton.controller.schedule.dispatch import WorkerLost
from baton.controller.signals import first_of


class RewardModel:
    """The reward at `index` among those of all the tasks. Its actor is replaced whenever it is lost."""

    def __init__(self, index: int, slot: ActorSlot, limits: ClusterConfig) -> None:
        self._index = index
        self._slot = slot
        self._limits = limits
        self.handle: Handle[RewardActor] | None = None
        self.loaded = asyncio.Event()

    async def supervise(
        self,
        reservation: Reservation,
        replicas: Callable[[], Iterable[Replica]],
        on_failure: Callable[[WorkerLost], None],
    ) -> None:
        """Raises WorkerLost if the actor's node is gone."""
        while True:
            handle = self.handle = Handle[RewardActor](self._slot, reservation.spawn(RewardActor, self._slot))
            try:
                await handle.within(self._limits.start_timeout, handle.call(RewardActor.start, self._index))
                self.loaded.set()
                await first_of(handle.watch(self._limits.stuck_timeout), self._introduce_to_all(replicas()))
            except WorkerLost as failure:
                self.loaded.clear()
                await ray_runtime.wait_for_node_states()
                if self._slot.bundle.node not in ray_runtime.nodes():
                    raise
                on_failure(failure)

    async def introduce_to(self, replica: Replica) -> None:
        await self.loaded.wait()
        assert self.handle is not None
        await replica.call(RolloutActor.use_reward_models, {self._index: self.handle.actor})

    async def _introduce_to_all(self, replicas: Iterable[Replica]) -> None:
        await despite_failures(map(self.introduce_to, replicas))
        await asyncio.Future()
