"""When a run saves, what it goes on from, and which checkpoints it can let go of.

Weights can be finite and still ruined, which shows only when the next step gets no finite gradient from them. So a
checkpoint counts as good once a later step has had one, and the last good checkpoint is never pruned.
"""

from __future__ import annotations

import asyncio
import math
from contextlib import suppress
from dataclasses import replace

from baton.config.schema import Config
from baton.controller.checkpoints.store import Checkpoint, Checkpoints, unreadable
from baton.controller.fleet.trainers import Trainers
from baton.controller.outputs.recorder import Recorder
from baton.controller.schedule.dispatch import WorkerLost
from baton.errors import BatonError, DamagedCheckpoint, StorageError, one_line

MAX_STEPS_WITHOUT_FINITE_GRADIENT = 3


class Saver:
    """The checkpoints of one run, for as long as its process lasts."""

    def __init__(self, config: Config, identity: dict[str, str], recorder: Recorder) -> None:
        self._config = config
        self._identity = identity
        self._recorder = recorder
        self._checkpoints = Checkpoints(config)
        self._saved: Checkpoint | None = None  # the last one that was saved or loaded
        self._good = 0  # the step of the last good checkpoint
        self._untested: list[int] = []  # the steps saved since
        self._damaged: set[int] = set()  # the steps that did not load
        self._bad_steps = 0  # in a row, whose gradient was not finite
        self._postponed = False  # a save fell due during those

    @property
    def has_saved(self) -> bool:
        return self._saved is not None

    @property
    def has_diverged(self) -> bool:
        return self._bad_steps >= MAX_STEPS_WITHOUT_FINITE_GRADIENT

    async def restore(self, trainers: Trainers) -> Checkpoint:
        """Loads the newest checkpoint that is not damaged, or else leaves the trainers at step 0."""
        self._saved = await self._load_newest(trainers)
        start = self._saved or Checkpoint(0, 0, self._identity)
        self._untested = [step for step in self._untested if step <= start.step]
        if start.step not in self._untested:
            self._good = start.step
        self._bad_steps = 0
        return start

    async def note_gradient(self, step: int, norm: float) -> None:
        """Takes each step's gradient norm, and raises once the weights have proved ruined."""
        if not math.isfinite(norm):
            self._bad_steps += 1
            if self.has_diverged:
                await self._give_up(step)
        elif norm:  # a step with nothing to learn has tested nothing
            self._bad_steps = 0
            if self._untested:
                await self._accept_newest()

    async def save_if_due(self, trainers: Trainers, progress: Checkpoint, last: bool) -> None:
        every = self._config.checkpoint.every
        if every and progress.step and (last or self._postponed or progress.step % every == 0):
            self._postponed = bool(self._bad_steps) and not last
            if not self._postponed:
                await self.save(trainers, progress)

    async def save_on_leaving(self, trainers: Trainers, progress: Checkpoint) -> None:
        is_new = progress.step > (self._saved.step if self._saved else 0)
        if self._config.checkpoint.every and is_new and not self._bad_steps and await self.save(trainers, progress):
            self._recorder.console.say(f"Saved step {progress.step}. Run the same command to go on.")

    async def save(self, trainers: Trainers, progress: Checkpoint) -> bool:
        """Returns whether it worked. A failure is reported, and the older checkpoints stand."""
        recorder = self._recorder
        await recorder.folder.flush()  # a resumed run will not write these steps' episodes again
        identity = progress.identity | self._identity  # a session without data keeps what the run's data was
        checkpoint = replace(
            progress, identity=identity, output_dir=self._config.output_dir, mlflow_run_id=recorder.tracker.run_id
        )
        try:
            if not self._saved or self._saved.step != checkpoint.step:
                await self._write(trainers, checkpoint)
            elif checkpoint != self._saved:
                await asyncio.to_thread(self._checkpoints.amend, checkpoint)
        except WorkerLost:
            raise
        except Exception as error:  # each file system has its own
            recorder.event("save_failed", f"Step {progress.step} could not be saved; older checkpoints stand. {error}")
            return False
        self._saved = checkpoint
        recorder.folder.update_state(saved=checkpoint.step)
        return True

    async def finish(self) -> None:
        """For when the model has been exported. No later step will test the last checkpoint."""
        if self._untested and not self._bad_steps:
            await self._accept_newest()

    async def _load_newest(self, trainers: Trainers) -> Checkpoint | None:
        recorder = self._recorder
        any_damaged = False
        for checkpoint in self._checkpoints.newest_first(lambda why: recorder.event("bad_checkpoint", why)):
            folder = self._checkpoints.folder(checkpoint.step)
            try:
                await trainers.load(folder)
            except StorageError as error:
                raise unreadable(folder, str(error)) from None
            except DamagedCheckpoint as why:
                any_damaged = True
                self._damaged.add(checkpoint.step)
                recorder.event("bad_checkpoint", f"Passing over the checkpoint of step {checkpoint.step}: {why}.")
            else:
                recorder.event("resume", f"Resuming after step {checkpoint.step}.", checkpoint.step)
                return checkpoint
        if any_damaged or recorder.folder.state().get("saved"):
            raise BatonError("No checkpoint could be loaded. To start again, choose another output_dir.")
        return None

    async def _write(self, trainers: Trainers, checkpoint: Checkpoint) -> None:
        step = checkpoint.step
        try:
            await asyncio.to_thread(self._checkpoints.remove, step)  # what is there was passed over as damaged
            await trainers.save(self._checkpoints.folder(step))
            self._damaged.discard(step)
            unpruned = await asyncio.to_thread(self._checkpoints.commit, checkpoint, [self._good], self._damaged)
        except Exception:
            with suppress(Exception):
                await asyncio.to_thread(self._checkpoints.remove, step)
            raise
        self._untested.append(step)
        self._warn_of(unpruned)

    async def _accept_newest(self) -> None:
        self._good = max(self._untested)
        self._untested = []
        self._warn_of(await asyncio.to_thread(self._checkpoints.prune, self._good, [self._good], self._damaged))

    def _warn_of(self, unpruned: list[str]) -> None:
        if unpruned:
            self._recorder.event("prune_failed", f"Some checkpoints could not be pruned, and stay. {unpruned[0]}")

    async def _give_up(self, step: int) -> None:
        """Removes the checkpoints of the ruined weights, so that the next run does not go on from them."""
        left = ""
        self._recorder.folder.update_state(saved=self._good)
        try:
            for untested in self._untested:
                await asyncio.to_thread(self._checkpoints.remove, untested)
        except Exception as error:  # each file system has its own
            left = f" First delete the later checkpoints, which could not be removed. {one_line(error)}"
        again = f"it goes on from the checkpoint of step {self._good}" if self._good else "it starts from the beginning"
        if self._good and self._good == step - self._bad_steps:  # as when a run was killed just after it was ruined
            left += " No step has trained from that checkpoint yet. If it fails again, delete it to use the one before."
        raise BatonError(
            f"Steps {step - self._bad_steps + 1} to {step} had no finite gradient, so the run has diverged. "
            f"Lower train.lr, or check your own loss if you have one, and run again: {again}.{left}"
        )
