"""Starting a run's fleet from its newest checkpoint, and starting again when a trainer or a node is lost."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ray.exceptions import ObjectLostError

from baton.config.schema import Config
from baton.controller.checkpoints.saving import Saver
from baton.controller.checkpoints.store import Checkpoint
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import Placement
from baton.controller.fleet.supervision import Fleet
from baton.controller.outputs.recorder import Recorder
from baton.controller.preflight import paths
from baton.controller.schedule.dispatch import WorkerLost
from baton.controller.signals import first_of
from baton.errors import BatonError, ConfigError

T = TypeVar("T")


class Recovery:
    """Holds the current fleet. All work on that fleet goes through `watching`, so none waits for a dead actor."""

    fleet: Fleet

    def __init__(self, config: Config, place: Callable[[], Placement], recorder: Recorder, saver: Saver) -> None:
        self._config = config
        self._place = place
        self._recorder = recorder
        self._saver = saver
        self._supervisor: asyncio.Task[None] | None = None  # None while there is no fleet
        self._has_failed = False
        self._has_said_paths = False

    async def start(self) -> Checkpoint:
        """Ends any fleet that there is, and returns the checkpoint that the new one holds."""
        await self._saver.wait()  # if the trainers are alive, the save that they are writing is the one to go on from
        while True:
            await self.close()
            self._spawn(await self._placement())
            try:
                return await self.watching(self._bring_up)
            except WorkerLost as failure:
                await self.account_for(failure)

    async def watching(self, work: Callable[[Fleet], Awaitable[T]]) -> T:
        """Raises WorkerLost if the fleet fails first."""
        supervisor = self._supervisor

        async def failure() -> None:
            if supervisor:
                await asyncio.wait([supervisor])
            if not supervisor or supervisor.cancelled():
                raise WorkerLost("The fleet", "was closed.")
            supervisor.result()

        try:
            return await first_of(failure(), work(self.fleet))
        except ObjectLostError:
            raise WorkerLost("A node", "with episodes was lost.") from None

    async def account_for(self, failure: WorkerLost) -> None:
        """Reports the fleet's failure, or raises BatonError if the run cannot go on after it."""
        self._has_failed = True
        failure = await self.fleet.trainers.root_cause(failure)
        if self._config.checkpoint.every is None and self.fleet.trainers.version and not self._saver.has_saved:
            raise BatonError(f"{failure}\nNothing was saved to go back to: checkpoint.every is null.") from None
        self._recorder.health.worker_lost(failure, "Going back to the last checkpoint")

    async def close(self) -> None:
        if self._supervisor is None:
            return
        self._supervisor.cancel()
        await asyncio.gather(self._supervisor, return_exceptions=True)
        await self.fleet.close()
        self._supervisor = None
        self._recorder.folder.publish_endpoints(None)

    async def _placement(self) -> Placement:
        if not self._has_failed:
            return self._place()
        await ray_runtime.wait_for_node_states()
        try:
            return self._place()
        except ConfigError as error:
            raise BatonError(f"The nodes that are left have no room for the run. {error}") from None

    def _spawn(self, placement: Placement) -> None:
        self._recorder.show_placement(placement)
        placement = self._recorder.microbatch_size.apply(placement)
        self.fleet = Fleet(
            self._config, placement, self._recorder.health.replacing, self._recorder.folder.publish_endpoints
        )
        self._supervisor = asyncio.create_task(self.fleet.supervise())

    async def _bring_up(self, fleet: Fleet) -> Checkpoint:
        tracker = self._recorder.tracker
        if not tracker.is_local:  # a local store takes seconds to open, so the first step does not wait for it
            await asyncio.to_thread(tracker.check)
        start = await self._saver.restore(fleet.trainers)
        await fleet.open(start.step)
        if not self._has_said_paths:
            self._recorder.console.say(paths.describe(await fleet.paths()))
            self._has_said_paths = True
        tracker.raise_if_refused()
        return start
