"""The actors of a run: starting them, keeping the replicas up to date, and replacing a replica that is lost.

Who waits for whom:
- A replica serves once it has confirmed the trainers' weights. The dispatcher sends it nothing until then.
- A weight transfer holds the trainers' lock, so no update can come in the middle of it.
- A lost replica or reward model is replaced by its own supervisor. A lost trainer or node comes out of `supervise`
  as WorkerLost, and the caller builds a new fleet from the last checkpoint.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, NoReturn

from baton.actors.rollout.actor import RolloutActor
from baton.actors.train.actor import TrainActor
from baton.actors.worker import Worker
from baton.config.schema import Config
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import Placement
from baton.controller.cluster.reservation import Reservation
from baton.controller.fleet import weight_sync
from baton.controller.fleet.handles import Handle, despite_failures
from baton.controller.fleet.replicas import Replica, State
from baton.controller.fleet.reward_models import RewardModel
from baton.controller.fleet.trainers import Trainers
from baton.controller.schedule.dispatch import Dispatcher, WorkerLost
from baton.controller.signals import first_of
from baton.types import Metrics

_CLOSE_SECONDS = 10


class Fleet:
    """One placement's actors, from their start until a trainer or a node is lost, or the run ends."""

    def __init__(
        self,
        config: Config,
        placement: Placement,
        on_failure: Callable[[WorkerLost], None],
        on_endpoints: Callable[[list[str]], None],
    ) -> None:
        """`on_failure` is told of each actor that is about to be replaced, and raises if the run should not go on."""
        self._rollout = config.rollout
        self._limits = config.cluster
        self._placement = placement
        self._on_failure = on_failure
        self._on_endpoints = on_endpoints
        for_actors = replace(config, train=replace(config.train, step=None))  # a user's step need not be picklable
        self._reservation = Reservation(for_actors, placement)
        self._replicas: list[Replica] = []
        self._models = [RewardModel(index, slot, config.cluster) for index, slot in placement.reward.items()]
        self._opened = asyncio.Event()
        self._replicas_wanted = asyncio.Event()  # a lost one is replaced only while this is set
        self._replicas_wanted.set()
        self.trainers = Trainers(config.cluster, self._devices_for_trainers)
        self.dispatcher = Dispatcher(lambda: self._replicas, config.rollout.max_concurrent_episodes)

    async def supervise(self) -> NoReturn:
        """Starts every actor, side by side, and watches over them until it is cancelled."""
        await self._reservation.wait()
        spawn = self._reservation.spawn
        self.trainers.ranks = [Handle(slot, spawn(TrainActor, slot)) for slot in self._placement.train]
        self._replicas = [Replica(slot, spawn(RolloutActor, slot)) for slot in self._placement.rollout]
        await first_of(
            *([self.trainers.supervise()] if self.trainers.ranks else []),
            *map(self._supervise_replica, range(len(self._replicas))),
            *(model.supervise(self._reservation, lambda: self._replicas, self._on_failure) for model in self._models),
        )
        raise AssertionError("supervisors end only by raising")

    async def open(self, version: int) -> None:
        """Lets the replicas take the trainers' weights as `version`, and waits until all can serve."""
        self.trainers.version = version
        self._opened.set()
        if self._placement.train:
            await self.trainers.started.wait()
        while len(self._ready_replicas()) < len(self._placement.rollout):
            await asyncio.sleep(0.02)

    async def paths(self) -> dict[str, str]:
        """How the trainers' models and the engine are computed."""
        limit = self._limits.stuck_timeout
        answers = await despite_failures(r.within(limit, r.call(RolloutActor.describe)) for r in self._replicas[:1])
        return self.trainers.paths | ({"engine": answers[0]} if answers and answers[0] else {})

    async def publish(self) -> None:
        """Sends the trainers' weights to each replica that is asleep or holds older ones."""
        await self._send_weights(lambda replica: replica.state is not State.STARTING)

    async def prepare_to_sample(self) -> None:
        self._replicas_wanted.set()  # a step that has made its update runs to its end, even after a signal
        await self.publish()

    async def usage(self) -> Metrics:
        models = [model.handle for model in self._models if model.handle and model.loaded.is_set()]
        handles: list[Handle[Any]] = [*self.trainers.ranks, *self._ready_replicas(), *models]
        found = await despite_failures(h.within(self._limits.stuck_timeout, h.call(Worker.usage)) for h in handles)
        return {
            f"{handle.slot.name}/{name}": value
            for handle, usage in zip(handles, found)
            for name, value in (usage or {}).items()
        }

    async def replace_blocked(self) -> None:
        """Replaces each replica that has a thread stuck in the user's code.

        It is called between two steps, when the episode which caused that has been delivered and is not played again.
        """
        if not (self._rollout.tools or self._rollout.environment or self._rollout.agent):
            return
        replicas = self._ready_replicas()
        limit = self._limits.stuck_timeout
        causes = await despite_failures(r.within(limit, r.call(RolloutActor.blocked_by)) for r in replicas)
        for replica, cause in zip(replicas, causes):
            if cause:
                replica.lose(f"is blocked: the async function `{cause}` ran past its time limit without awaiting.")

    def kill_replicas(self) -> None:
        """Ends every wait on them. They are not replaced until something is to be sampled again."""
        self._replicas_wanted.clear()
        for replica in self._replicas:
            replica.lose("was ended, because the run is stopping.")

    async def close(self) -> None:
        self.dispatcher.close()
        await despite_failures(r.within(_CLOSE_SECONDS, r.call(RolloutActor.close)) for r in self._ready_replicas())
        models = [model.handle for model in self._models if model.handle]
        handles: list[Handle[Any]] = [*self.trainers.ranks, *self._replicas, *models]
        for handle in handles:
            handle.lose("was closed.")
        self._reservation.release()

    def _ready_replicas(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.state in (State.SERVING, State.ASLEEP)]

    async def _supervise_replica(self, index: int) -> None:
        while True:
            replica = self._replicas[index]
            try:
                ranks, whole_groups = await replica.within(self._limits.start_timeout, replica.call(RolloutActor.start))
                self.dispatcher.may_split = not whole_groups
                await first_of(replica.watch(self._limits.stuck_timeout), self._bring_in(index, ranks))
            except WorkerLost as failure:
                await weight_sync.unlink(self.trainers, index)
                if self._replicas_wanted.is_set():
                    await self._account_for(replica, failure)
                await self._replicas_wanted.wait()
                self._replicas[index] = Replica(replica.slot, self._reservation.spawn(RolloutActor, replica.slot))

    async def _account_for(self, replica: Replica, failure: WorkerLost) -> None:
        """Raises WorkerLost if the real cause is the loss of a trainer or a node."""
        await ray_runtime.wait_for_node_states()
        cause = await self.trainers.root_cause(failure)
        if cause.name != replica.slot.name or replica.slot.bundle.node not in ray_runtime.nodes():
            raise cause from None
        self._on_failure(failure)

    async def _bring_in(self, index: int, engine_ranks: int) -> NoReturn:
        """Takes a replica that has loaded its model to the point where it serves."""
        replica = self._replicas[index]
        for model in self._models:
            await model.introduce_to(replica)
        if self._rollout.http or self._rollout.agent:
            replica.url = await replica.call(RolloutActor.open_endpoint)
        if self.trainers.ranks:
            await self.trainers.started.wait()
            await weight_sync.link(self.trainers, index, replica, engine_ranks, self._limits.stuck_timeout)
            await self._opened.wait()
            await self._send_weights(lambda other: other is replica)
        else:
            replica.serve(0)
            self.dispatcher.pump()
        if self._rollout.http and len(self._ready_replicas()) == len(self._replicas):
            self._on_endpoints([other.url for other in self._replicas if other.url])
        await asyncio.Future()
        raise AssertionError("the wait ends only by being cancelled")

    async def _send_weights(self, is_target: Callable[[Replica], bool]) -> None:
        async def send() -> None:
            async with self.trainers.lock:
                targets = {
                    index: replica
                    for index, replica in enumerate(self._replicas)
                    if is_target(replica) and not replica.failure and replica.version != self.trainers.version
                }
                if targets:
                    await weight_sync.transfer(self.trainers, targets, self._limits.stuck_timeout)
            self.dispatcher.pump()

        await asyncio.shield(send())  # a transfer that has begun must end before the trainers take another call

    @asynccontextmanager
    async def _devices_for_trainers(self) -> AsyncIterator[None]:
        """Holds the trainers' lock, once replicas on the same GPUs have freed their memory.

        The built-in engine drops its cache and goes on. vLLM gives up its weights too, so its episodes must end first.
        That wait is outside the lock, which a replacement replica would need to get its weights.
        """
        must_sleep = self._placement.colocated and self._placement.engine == "vllm"
        while must_sleep and self._replicas_wanted.is_set() and not self.dispatcher.is_idle:
            await asyncio.sleep(0.005)
        async with self.trainers.lock:
            if self._placement.colocated:
                await despite_failures(r.free_memory(self._limits.stuck_timeout, must_sleep) for r in self._replicas)
            yield
