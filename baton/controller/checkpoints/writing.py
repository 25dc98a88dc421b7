"""Getting one checkpoint at a time from the trainers to its marker, in the background or while the run waits.

Who waits for whom:
- A background save holds the trainers only while each copies its shards to the host.
- The marker waits for every rank's file, the index, and the episode files up to its step. Pruning waits for the marker.
- A save or a pruning waits for the one before it, and so does whatever reads or removes checkpoints.
- A rank whose writing makes no progress is stuck, like one whose training makes none, so no wait for it is endless.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from typing import Any

from baton.controller.checkpoints.retention import Retention
from baton.controller.checkpoints.store import Checkpoint, Checkpoints
from baton.controller.fleet.trainers import Trainers
from baton.controller.outputs.recorder import Recorder
from baton.controller.schedule.dispatch import WorkerLost


class Writer:
    """It outlasts the fleets. A save that fails is reported, and the older checkpoints stand."""

    def __init__(self, checkpoints: Checkpoints, retention: Retention, recorder: Recorder) -> None:
        self._checkpoints = checkpoints
        self._retention = retention
        self._recorder = recorder
        self._background: asyncio.Task[None] | None = None
        self._has_said_no_room = False
        self.saved: Checkpoint | None = None  # the last one that was committed or loaded
        self.damaged: set[int] = set()  # the steps that did not load

    @property
    def is_busy(self) -> bool:
        return self._background is not None and not self._background.done()

    async def wait(self) -> None:
        """For the work in the background. That goes on if this is cancelled."""
        if task := self._background:
            await asyncio.wait([task])
            self._background = None
            task.result()

    async def save(self, trainers: Trainers, checkpoint: Checkpoint) -> bool:
        """Returns whether it worked. The trainers write straight from their tensors, with no snapshot."""

        async def write() -> None:
            await self._clear(checkpoint.step)
            await self._commit(checkpoint, trainers.save(self._checkpoints.folder(checkpoint.step)))

        await self.wait()
        await self._recorder.folder.episodes.flush()  # a resumed run will not write these steps' episodes again
        if not self.saved or self.saved.step != checkpoint.step:
            return await self._record(checkpoint, write())
        if checkpoint != self.saved:
            return await self._record(checkpoint, asyncio.to_thread(self._checkpoints.amend, checkpoint))
        return True

    async def save_in_background(self, trainers: Trainers, checkpoint: Checkpoint) -> None:
        """Returns once the trainers have their snapshots."""
        folder = self._checkpoints.folder(checkpoint.step)
        episode_files = self._recorder.folder.episodes.pending()

        async def all_files() -> None:
            await trainers.end_save(folder)
            await asyncio.gather(*episode_files)

        await self.wait()
        if not await self._attempt(checkpoint.step, self._clear(checkpoint.step)):
            return
        if not await trainers.begin_save(folder) and not self._has_said_no_room:
            self._has_said_no_room = True
            self._recorder.event("warning", "A node has too little free memory for a snapshot, so saves hold training.")
        self._start(self._record(checkpoint, self._commit(checkpoint, all_files())))

    async def prune_in_background(self) -> None:
        await self.wait()
        self._start(self._prune())

    def _start(self, work: Coroutine[Any, Any, object]) -> None:
        async def run() -> None:
            with suppress(WorkerLost):  # the fleet's supervisor reports it
                await work

        self._background = asyncio.create_task(run())

    async def _clear(self, step: int) -> None:
        await asyncio.to_thread(self._checkpoints.remove, step)  # what is there was passed over as damaged

    async def _commit(self, checkpoint: Checkpoint, all_files: Awaitable[None]) -> None:
        try:
            await all_files
            self.damaged.discard(checkpoint.step)
            self._warn_of(
                await asyncio.to_thread(self._checkpoints.commit, checkpoint, self._retention.spare, self.damaged)
            )
        except Exception:
            with suppress(Exception):
                await asyncio.to_thread(self._checkpoints.remove, checkpoint.step)
            raise

    async def _record(self, checkpoint: Checkpoint, saving: Awaitable[None]) -> bool:
        if has_worked := await self._attempt(checkpoint.step, saving):
            self.saved = checkpoint
            self._recorder.folder.update_state(saved=checkpoint.step)
        return has_worked

    async def _attempt(self, step: int, work: Awaitable[None]) -> bool:
        try:
            await work
        except WorkerLost:
            raise
        except Exception as error:  # each file system has its own
            self._recorder.event(
                "save_failed", f"Step {step} could not be saved; older checkpoints stand. {error}", step
            )
            return False
        return True

    async def _prune(self) -> None:
        if self.saved:
            prune = self._checkpoints.prune
            self._warn_of(await asyncio.to_thread(prune, self.saved.step, self._retention.spare, self.damaged))

    def _warn_of(self, unpruned: list[str]) -> None:
        if unpruned:
            self._recorder.event("prune_failed", f"Some checkpoints could not be pruned, and stay. {unpruned[0]}")
