"""The actors of a run: starting them, moving weights between them, and replacing a rollout replica that is lost.

Who waits for whom:
- `_turn` is held for every collective call on the train group, so all ranks see those calls in one order.
- A replica's `version` is None until it has confirmed its weights, and the dispatcher sends it nothing until then.
- A lost replica or reward model is replaced by its own supervisor. A lost trainer or node comes out of `supervise`
  as WorkerLost, and the caller builds a new fleet from the last checkpoint.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import ray

from baton.actors.rollout.actor import RolloutActor
from baton.actors.rollout.reward_actor import RewardActor
from baton.actors.train.actor import TrainActor
from baton.config.schema import Config
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import Placement
from baton.controller.fleet.handles import Handle
from baton.controller.schedule.dispatch import Dispatcher, WorkerLost
from baton.controller.signals import first_of
from baton.errors import WeightUpdateError
from baton.types import Batch, Metrics, StepResult

_CLOSE_SECONDS = 10


class Fleet:
    def __init__(
        self,
        config: Config,
        placement: Placement,
        on_loss: Callable[[WorkerLost], None],
        on_endpoints: Callable[[list[str]], None],
    ) -> None:
        """`on_loss` is told of each lost replica, and raises if the run should not go on."""
        self._config, self._placement, self._on_loss, self._on_endpoints = config, placement, on_loss, on_endpoints
        self._limits = config.cluster
        self._reservation = ray_runtime.Reservation(config, placement)
        self._trainers: list[Handle] = []
        self._replicas: list[Handle] = []
        self._linked: set[Handle] = set()  # the replicas that get every update
        self._dismissed = False
        self._turn = asyncio.Lock()
        self._loaded, self._restored = asyncio.Event(), asyncio.Event()
        self.version = 0  # of the trainers' weights
        self._models: dict[int, Handle] = {}  # reward models, by their place under `rewards`
        self._models_loaded = {index: asyncio.Event() for index in placement.reward}
        self.dispatcher = Dispatcher(lambda: self._replicas, config.rollout.max_concurrent_episodes)

    async def supervise(self) -> NoReturn:
        """Starts every actor, side by side, and watches over them until it is cancelled."""
        await self._reservation.wait()
        self._trainers = [Handle(s, self._reservation.spawn(TrainActor, s)) for s in self._placement.train]
        self._replicas = [Handle(s, self._reservation.spawn(RolloutActor, s)) for s in self._placement.rollout]
        replicas = map(self._keep_replica, range(len(self._replicas)))
        await first_of(self._keep_trainers(), *replicas, *map(self._keep_model, self._placement.reward))
        raise AssertionError("supervisors end only by raising")

    async def load(self, folder: str | None) -> None:
        """Waits for the trainers, and loads a checkpoint into them. May raise DamagedCheckpoint or StorageError."""
        await self._loaded.wait()
        if folder is not None:
            await self._collective("load", folder)

    async def open(self, version: int) -> None:
        """Lets the replicas take the trainers' weights as `version`, and waits until all can serve."""
        self.version = version
        self._restored.set()
        while not self._replicas or any(replica.version is None for replica in self._replicas):
            await asyncio.sleep(0.02)

    async def train(self, batch: Batch) -> StepResult | None:
        """None if the step was abandoned."""
        async with self._turn:
            if self._placement.colocated:
                await _despite_losses(
                    replica.call("sleep", limit=self._limits.stuck_timeout) for replica in self._linked
                )
            shared = ray.put(batch)  # or it would be serialised once for each trainer
            result = (await asyncio.gather(*(trainer.call("train", shared) for trainer in self._trainers)))[0]
            self.version += result is not None
        return result

    async def abandon_step(self) -> None:
        await _despite_losses(trainer.call("abandon") for trainer in self._trainers)

    def dismiss_replicas(self) -> None:
        self._dismissed = True
        for replica in self._replicas:
            replica.lose("was dismissed.")

    async def publish(self) -> None:
        await self._send_weights(lambda: [replica for replica in self._replicas if replica in self._linked])

    async def save(self, folder: str) -> str | None:
        return await self._collective("save", folder)

    async def export(self, folder: Path) -> None:
        if problem := await self._collective("export", folder.absolute(), ray_runtime.this_node()):
            raise OSError(problem)

    async def usage(self) -> Metrics:
        models = [model for index, model in self._models.items() if self._models_loaded[index].is_set()]
        handles = [*self._trainers, *self._linked, *models]
        found = await _despite_losses(handle.call("usage", limit=self._limits.stuck_timeout) for handle in handles)
        return {f"{h.slot.name}/{name}": value for h, of in zip(handles, found) for name, value in (of or {}).items()}

    async def replace_blocked(self) -> None:
        """Replaces each replica that has a thread stuck in the user's code. For between two steps, so that the
        episode which caused that has been delivered, and is not played again."""
        rollout = self._config.rollout
        if rollout.tools or rollout.environment or rollout.agent:
            replicas, limit = list(self._linked), self._limits.stuck_timeout
            causes = await _despite_losses(replica.call("blocked_by", limit=limit) for replica in replicas)
            for replica, cause in zip(replicas, causes):
                if cause:
                    replica.lose(f"is blocked: the async function `{cause}` ran past its time limit without awaiting.")

    async def root_cause(self, loss: WorkerLost) -> WorkerLost:
        """When a train rank dies, whoever was talking to it raises, and that news often comes first."""
        if loss.raised:
            others = [trainer for trainer in self._trainers if trainer.slot.name != loss.name]
            await _despite_losses(trainer.call("stalled_for", limit=self._limits.stuck_timeout) for trainer in others)
            return next((t.loss for t in others if t.loss and not t.loss.raised), loss)
        return loss

    async def close(self) -> None:
        self.dispatcher.close()
        await _despite_losses(replica.call("close", limit=_CLOSE_SECONDS) for replica in self._linked)
        for handle in [*self._trainers, *self._replicas, *self._models.values()]:
            handle.lose("was closed.")
        self._reservation.release()

    async def _collective(self, method: str, *arguments: Any) -> Any:
        async with self._turn:
            return (await asyncio.gather(*(trainer.call(method, *arguments) for trainer in self._trainers)))[0]

    async def _keep_trainers(self) -> None:
        if not self._trainers:
            await asyncio.Future()
        limit = self._limits.start_timeout
        await asyncio.gather(*(trainer.call("prepare", limit=limit) for trainer in self._trainers))
        address = await self._trainers[0].call("listen", None, limit=limit)
        await asyncio.gather(*(t.call("start", i, address, limit=limit) for i, t in enumerate(self._trainers)))
        self._loaded.set()
        await first_of(*(trainer.watch(self._limits.stuck_timeout) for trainer in self._trainers))

    async def _keep_replica(self, index: int) -> None:
        while True:
            replica = self._replicas[index]
            try:
                ranks, whole_groups = await replica.call("start", limit=self._limits.start_timeout)
                self.dispatcher.may_split = not whole_groups
                await first_of(replica.watch(self._limits.stuck_timeout), self._bring_in(index, ranks))
            except WorkerLost as loss:
                self._linked.discard(replica)
                await asyncio.gather(*(trainer.call("disconnect", index) for trainer in self._trainers))
                if self._dismissed:
                    await asyncio.Future()
                await ray_runtime.settle()
                cause = await self.root_cause(loss)
                if cause.name != replica.slot.name or replica.slot.bundle.node not in ray_runtime.nodes():
                    raise cause from None
                self._on_loss(loss)
                self._replicas[index] = Handle(replica.slot, self._reservation.spawn(RolloutActor, replica.slot))

    async def _keep_model(self, index: int) -> None:
        slot = self._placement.reward[index]
        while True:
            model = self._models[index] = Handle(slot, self._reservation.spawn(RewardActor, slot))
            try:
                await model.call("start", index, limit=self._limits.start_timeout)
                self._models_loaded[index].set()
                await first_of(model.watch(self._limits.stuck_timeout), self._announce(index))
            except WorkerLost as loss:
                self._models_loaded[index].clear()
                await ray_runtime.settle()
                if slot.bundle.node not in ray_runtime.nodes():
                    raise
                self._on_loss(loss)

    async def _announce(self, index: int) -> None:
        """A replica that is started later is told in `_bring_in`."""
        actors = {index: self._models[index].actor}
        await _despite_losses(replica.call("use_reward_models", actors) for replica in self._replicas)
        await asyncio.Future()

    async def _bring_in(self, index: int, ranks: int) -> None:
        replica, rollout = self._replicas[index], self._config.rollout
        for place, loaded in self._models_loaded.items():
            await loaded.wait()
            await replica.call("use_reward_models", {place: self._models[place].actor})
        if self._trainers:
            await self._loaded.wait()
            sender = self._trainers[index % len(self._trainers)]
            address = await sender.call("listen", index)
            joining = replica.call("connect", address, limit=self._limits.stuck_timeout)
            _, connected = await asyncio.gather(joining, sender.call("connect", index, ranks))
            if not connected:
                raise replica.lose("could not be linked to its trainer.", raised=True)
            await self._restored.wait()
            await self._send_weights(lambda: [replica])
        if rollout.http or rollout.agent:
            replica.url = await replica.call("open_endpoint")
            if rollout.http and all(urls := [other.url or "" for other in self._replicas]):
                self._on_endpoints(urls)
        self._linked.add(replica)
        replica.serving = True
        self.dispatcher.pump()
        await asyncio.Future()

    async def _send_weights(self, choose: Callable[[], list[Handle]]) -> None:
        """Shielded, because a transfer that has begun must end before the trainers take another call."""
        await asyncio.shield(self._transfer(choose))

    async def _transfer(self, choose: Callable[[], list[Handle]]) -> None:
        async with self._turn:
            targets = {self._replicas.index(replica): replica for replica in choose() if not replica.loss}
            count, limit = len(self._trainers), self._limits.stuck_timeout
            sending = [
                trainer.call("send_weights", self.version, [index for index in targets if index % count == rank])
                for rank, trainer in enumerate(self._trainers)
            ]
            loading = _despite_losses(replica.call("load_weights", limit=limit) for replica in targets.values())
            loaded, *sent = await asyncio.gather(loading, *sending)
            for (index, replica), receipts in zip(targets.items(), loaded):
                receipt, broken = sent[index % count]
                if receipts is None or index in broken:
                    replica.lose("was lost during a weight transfer.")
                elif set(receipts) != {receipt}:
                    raise WeightUpdateError(
                        f"The weight update did not take on {replica.slot.name}. It was sent {receipt}, and its ranks "
                        f"hold {receipts}."
                    )
                else:
                    replica.holds = self.version
                    self._linked.add(replica)
        self.dispatcher.pump()


async def _despite_losses(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """None for each worker that is lost, which its supervisor will deal with."""

    async def one(call: Awaitable[Any]) -> Any:
        with suppress(WorkerLost):
            return await call

    return await asyncio.gather(*map(one, calls))
