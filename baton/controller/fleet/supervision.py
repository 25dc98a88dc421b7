"""The actors of a run: starting them, keeping the replicas up to date, and replacing a replica that is lost.

Who waits for whom:
- A replica serves once it has confirmed the trainers' weights. The dispatcher sends it nothing until then.
- A weight transfer holds the trainers' lock, so no update can come in the middle of it.
- A lost replica or reward model is replaced by its own supervisor. A lost trainer or node comes out of `supervise`
  as WorkerLost, and the caller builds a new fleet from the last checkpoint.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from baton.actors.rollout.actor import RolloutActor
from baton.actors.train.actor import TrainActor
from baton.actors.worker import Worker
from baton.config.schema import Config
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import Placement, overlaps
from baton.controller.cluster.reservation import Reservation
from baton.controller.fleet.handles import Handle, despite_failures
from baton.controller.fleet.replicas import Replica, State
from baton.controller.fleet.reward_models import RewardModel
from baton.controller.fleet.trainers import Trainers
from baton.controller.fleet.turns import Turns
from baton.controller.fleet.weight_sync import WeightSync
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
        self._task_rollouts = [view.rollout for view in config.by_task().values()]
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
        self.trainers = Trainers(config.cluster, lambda: self._turns.of_the_trainers(self._is_sampling))
        samples_ahead = bool(config.algorithm.max_staleness)
        self._turns: Turns = Turns(self.trainers, lambda: self._replicas, placement, config.cluster, samples_ahead)
        self.overlaps = overlaps(config, placement)
        self._sync = WeightSync(self.trainers, placement, config.cluster.stuck_timeout)
        self.dispatcher = Dispatcher(lambda: self._replicas, config.rollout.max_concurrent_episodes)

    async def supervise(self) -> NoReturn:
        """Starts every actor, and watches over them until it is cancelled."""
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
        if self.overlaps and all(replica.version == self.trainers.version for replica in self._replicas):
            self.dispatcher.pump()  # publishing would wait for the trainers' early work
        else:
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

    async def peak_memory(self) -> dict[str, int]:
        """The most bytes that each trainer and replica has held, by its name."""
        handles: list[Handle[Any]] = [*self.trainers.ranks, *self._ready_replicas()]
        peaks = await asyncio.gather(*(handle.call(Worker.peak_memory) for handle in handles))
        return {handle.slot.name: peak for handle, peak in zip(handles, peaks)}

    async def compute_dtype(self) -> str:
        """What `model.dtype` comes to on the trainers' devices."""
        return await self.trainers.ranks[0].call(TrainActor.compute_dtype)

    async def replace_blocked(self) -> None:
        """Replaces each replica that has a thread stuck in the user's code.

        It is called between two steps, when the episode which caused that has been delivered and is not played again.
        """
        if not any(rollout.tools or rollout.environment or rollout.agent for rollout in self._task_rollouts):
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
                ranks = await self._load(replica)
                await first_of(replica.watch(self._limits.stuck_timeout), self._bring_in(index, ranks))
            except WorkerLost as failure:
                await self._sync.unlink(index)
                if self._replicas_wanted.is_set():
                    await self._account_for(replica, failure)
                await self._replicas_wanted.wait()
                self._replicas[index] = Replica(replica.slot, self._reservation.spawn(RolloutActor, replica.slot))

    async def _load(self, replica: Replica) -> int:
        """Returns how many ranks its engine has."""
        limit = self._limits.start_timeout
        if self._placement.colocated:  # the imports need no turn, and a reward model may share the GPU too
            await replica.within(limit, replica.call(RolloutActor.prepare))
            await asyncio.gather(*(model.loaded.wait() for model in self._models))
        async with self._turns.to_load(replica):
            ranks, whole_groups = await replica.within(limit, replica.call(RolloutActor.start))
        self.dispatcher.may_split = not whole_groups
        return ranks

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
        if self._rollout.http or any(rollout.agent for rollout in self._task_rollouts):
            replica.url = await replica.call(RolloutActor.open_endpoint)
        if self.trainers.ranks:
            await self.trainers.started.wait()
            await self._sync.link(index, replica, engine_ranks)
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
            async with self._turns.of_the_replicas():
                targets = {
                    index: replica
                    for index, replica in enumerate(self._replicas)
                    if is_target(replica) and not replica.failure and replica.version != self.trainers.version
                }
                if targets:
                    await self._sync.transfer(targets)
            self.dispatcher.pump()

        await asyncio.shield(send())  # a transfer that has begun must end before the trainers take another call

    def _is_sampling(self) -> bool:
        return self._replicas_wanted.is_set() and not self.dispatcher.is_idle
