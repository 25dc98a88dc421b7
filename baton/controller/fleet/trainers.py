"""The train group: every call on it is made on all ranks, and in one order."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import ray
from ray import cloudpickle

from baton.actors.train.actor import TrainActor
from baton.actors.train.parallel.shard_index import write_index
from baton.config.schema import ClusterConfig
from baton.controller.cluster import ray_runtime
from baton.controller.fleet.handles import Handle, despite_failures
from baton.controller.schedule.dispatch import WorkerLost
from baton.controller.signals import first_of
from baton.types import Batch, StepResult, TrainOptions

T = TypeVar("T")
Trainer = Handle[TrainActor]
Model = Literal["policy", "reference", "teacher"]


class Trainers:
    """The ranks of one fleet. They cannot be replaced one by one, so the loss of any ends the fleet."""

    def __init__(
        self, limits: ClusterConfig, lock_with_devices: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        """`lock_with_devices` holds `lock`, and frees the memory of GPUs that are shared with the replicas."""
        self._limits = limits
        self._lock_with_devices = lock_with_devices
        self.ranks: list[Trainer] = []
        self.paths: dict[str, str] = {}  # how each of their models is computed
        self.version = 0  # of their weights: the number of steps trained
        self.lock = asyncio.Lock()  # held for each collective call
        self.started = asyncio.Event()
        self._has_reserved = False
        self._is_leaving = False

    async def supervise(self) -> None:
        """Starts the ranks, and raises WorkerLost once one of them is lost."""
        limit = self._limits.start_timeout
        await asyncio.gather(*(rank.within(limit, rank.call(TrainActor.prepare)) for rank in self.ranks))
        leader = self.ranks[0]
        address = await leader.within(limit, leader.call(TrainActor.listen, None))
        starts = (rank.within(limit, rank.call(TrainActor.start, i, address)) for i, rank in enumerate(self.ranks))
        self.paths, *_ = await asyncio.gather(*starts)
        self.started.set()
        await first_of(*(rank.watch(self._limits.stuck_timeout) for rank in self.ranks))

    async def train(self, batch: Batch, options: TrainOptions | None = None) -> StepResult | None:
        """None if the step was abandoned."""
        shared_batch = ray.put(batch)  # or it would be serialised once for each rank
        shared_options = _shared(options or TrainOptions())
        async with self._lock_with_devices():
            result = await self._on_all(lambda rank: rank.call(TrainActor.train, shared_batch, shared_options))
            if result is not None:
                self.version += 1
        return result

    async def train_ahead(self, batch: Batch, options: TrainOptions) -> None:
        shared_batch, shared_options = ray.put(batch), _shared(options)
        async with self.lock:
            if not self._is_leaving:
                await self._on_all(lambda rank: rank.call(TrainActor.train_ahead, shared_batch, shared_options))

    async def stop_training_ahead(self) -> None:
        """For good, and at the next pass, so that the last save need not wait."""
        self._is_leaving = True
        await self.abandon()

    async def logprobs(self, batch: Batch, model: Model, temperature: float | None) -> list[np.ndarray] | None:
        """None if the work was abandoned."""
        shared = ray.put(batch)
        async with self._lock_with_devices():
            return await self._on_all(lambda rank: rank.call(TrainActor.logprobs, shared, model, temperature))

    async def abandon(self) -> None:
        """Gives up the work in progress at its next pass, unless it has already changed the weights."""
        await despite_failures(rank.call(TrainActor.abandon) for rank in self.ranks)

    async def load(self, folder: str) -> None:
        """May raise DamagedCheckpoint or StorageError."""
        await self.started.wait()
        async with self.lock:
            await self._on_all(lambda rank: rank.call(TrainActor.load, folder))

    async def save(self, folder: str) -> None:
        """Waits until the files are whole. Raises OSError if they could not be written."""
        async with self.lock:
            if problem := await self._on_all(lambda rank: rank.call(TrainActor.save, folder)):
                raise OSError(problem)

    async def reserve_snapshot(self) -> None:
        """Has the ranks get their memory ready for `begin_save`, in the background."""
        if not self._has_reserved:
            self._has_reserved = True
            async with self.lock:
                await self._on_all(lambda rank: rank.call(TrainActor.reserve_snapshot, self._ranks_beside(rank)))

    async def begin_save(self, folder: str) -> bool:
        """Returns once training may go on, with whether every rank had room for a snapshot. `end_save` must follow."""
        async with self.lock:
            calls = (rank.call(TrainActor.begin_save, folder, self._ranks_beside(rank)) for rank in self.ranks)
            return all(await asyncio.gather(*calls))

    async def end_save(self, folder: str) -> None:
        """Waits until the files are whole, and holds no lock. Raises OSError if they could not be written.

        It watches the ranks itself, because a run that is failing still waits for its save.
        """
        written = asyncio.gather(*(rank.call(TrainActor.end_save) for rank in self.ranks))
        parts = await first_of(written, *(rank.watch(self._limits.stuck_timeout) for rank in self.ranks))
        if problem := await asyncio.to_thread(write_index, folder, parts):
            raise OSError(problem)

    async def export(self, folder: Path) -> None:
        node = ray_runtime.this_node()
        async with self.lock:
            if problem := await self._on_all(lambda rank: rank.call(TrainActor.export, folder.absolute(), node)):
                raise OSError(problem)

    async def root_cause(self, failure: WorkerLost) -> WorkerLost:
        """When a rank dies, whoever was talking to it raises, and that error often arrives first."""
        if not failure.raised:
            return failure
        others = [rank for rank in self.ranks if rank.slot.name != failure.name]
        await despite_failures(rank.stalled_for(self._limits.stuck_timeout) for rank in others)
        return next((rank.failure for rank in others if rank.failure and not rank.failure.raised), failure)

    def _ranks_beside(self, rank: Trainer) -> int:
        """On its node, itself included."""
        return sum(other.slot.bundle.node == rank.slot.bundle.node for other in self.ranks)

    async def _on_all(self, call: Callable[[Trainer], Awaitable[T]]) -> T:
        """Returns rank 0's answer."""
        answers = await asyncio.gather(*map(call, self.ranks))
        return answers[0]


def _shared(options: TrainOptions) -> Any:
    """The digest is taken here, because a rank's copy of a tensor in the loss would pickle differently each time."""
    return ray.put(replace(options, loss_digest=hashlib.sha256(cloudpickle.dumps(options.loss)).hexdigest()))
