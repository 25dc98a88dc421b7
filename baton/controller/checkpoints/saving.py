"""When a run saves, what it goes on from, and what becomes of its checkpoints when its weights go bad."""

from __future__ import annotations

import asyncio
import math
import shlex
from dataclasses import replace

from baton.config.schema import INTERACTIVE, Config
from baton.controller.checkpoints.best import Ranking
from baton.controller.checkpoints.retention import Retention
from baton.controller.checkpoints.store import Checkpoint, Checkpoints, unreadable
from baton.controller.checkpoints.writing import Writer
from baton.controller.collapse.rollbacks import Rollbacks
from baton.controller.collapse.signs import MAX_STEPS_WITHOUT_FINITE_GRADIENT
from baton.controller.fleet.trainers import Trainers
from baton.controller.outputs.recorder import Recorder
from baton.errors import BatonError, DamagedCheckpoint, StorageError, one_line

_STEPS_TO_RESERVE_MEMORY = 3  # before the first save in the background


class Saver:
    """The checkpoints of one run, for as long as its process lasts. Only periodic saves are made in the background."""

    def __init__(self, config: Config, identity: dict[str, str], recorder: Recorder) -> None:
        self._config = config
        self._identity = identity
        self._recorder = recorder
        self._checkpoints = Checkpoints(config)
        self._ranking = Ranking.of(config.checkpoint)
        self._retention = Retention(config)
        self._writer = Writer(self._checkpoints, self._retention, recorder)
        self._rollbacks = Rollbacks(config, recorder, self._checkpoints)
        self._has_restored = False
        self._is_going_back = False  # the trainers hold collapsed weights, which must not be saved
        self._bad_steps = 0  # in a row, whose gradient was not finite
        self._postponed = False  # a save fell due during those

    @property
    def has_saved(self) -> bool:
        return self._writer.saved is not None

    @property
    def has_diverged(self) -> bool:
        return self._is_going_back or self._bad_steps >= MAX_STEPS_WITHOUT_FINITE_GRADIENT

    async def wait(self) -> None:
        """Until a save in the background is whole or has failed."""
        await self._writer.wait()

    async def restore(self, trainers: Trainers) -> Checkpoint:
        """Loads the newest checkpoint that is not damaged, or else leaves the trainers at step 0."""
        retention = self._retention
        self._writer.saved = await self._load_newest(trainers)
        start = self._writer.saved or Checkpoint(0, 0, self._identity)
        retention.whole = await asyncio.to_thread(self._checkpoints.readable_through, start.step)
        retention.good_through = min(retention.good_through, start.step) if self._has_restored else start.step
        self._has_restored = True
        self._is_going_back = False
        self._bad_steps = 0
        return self._rollbacks.restore(start)

    async def review(self, step: int, grad_norm: float) -> bool:
        """After each step. Returns whether the run must start again from its newest checkpoint, as that is now.

        Raises BatonError if the weights are ruined and it may not.
        """
        retention, watch = self._retention, self._recorder.watch
        if not math.isfinite(grad_norm):
            self._bad_steps += 1
        elif grad_norm:  # a step with nothing to learn has tested nothing
            self._bad_steps = 0
            retention.good_through = step - 1
        is_new_collapse = watch.collapse and not retention.has_collapsed
        retention.has_collapsed = watch.collapse is not None
        retention.healthy_through = watch.healthy_through
        if watch.collapse and retention.may_roll_back:
            self._is_going_back = True
            await self.wait()
            self._rollbacks.go_back(watch.collapse, await self._kept_steps(step))
            return True
        if self.has_diverged:
            await self._give_up(step)
        if watch.collapse and is_new_collapse:
            await self.wait()
            self._recorder.console.say(self._rollbacks.advice(watch.collapse, retention.steps))
        if retention.has_let_go and not self._writer.is_busy:
            await self._writer.prune_in_background()
        return False

    async def save_if_due(self, trainers: Trainers, progress: Checkpoint, last: bool) -> None:
        every = self._config.checkpoint.every
        if not every or not progress.step:
            return
        if last:
            await self.save(trainers, progress)
        elif self._postponed or progress.step % every == 0 or await self._is_best_held_out(progress):
            self._postponed = bool(self._bad_steps)
            if not self._postponed:
                await self._writer.save_in_background(trainers, self._completed(progress))
        elif self._will_soon_save_in_background(progress.step, every):
            await trainers.reserve_snapshot()

    async def note_late_evaluation(self, trainers: Trainers, progress: Checkpoint) -> None:
        """For one that came after its step's turn to be saved, as when a stop cut the first attempt short."""
        if not self._ranking or not self._ranking.is_held_out or not progress.step:
            return
        await self.wait()
        if (saved := self._writer.saved) and saved.step == progress.step:
            await self._writer.save(trainers, replace(saved, scores=saved.scores | self._scores(saved.step)))
            self._retention.whole = await asyncio.to_thread(self._checkpoints.readable_through, saved.step)
        elif not self._bad_steps and await self._is_best_held_out(progress):
            await self._writer.save_in_background(trainers, self._completed(progress))

    async def save_on_leaving(self, trainers: Trainers, progress: Checkpoint) -> None:
        saved_before = self._writer.saved
        await self.wait()
        is_new = progress.step > (saved_before.step if saved_before else 0)
        if self._config.checkpoint.every and is_new and not self._bad_steps and await self.save(trainers, progress):
            self._recorder.console.say(f"Saved step {progress.step}. Run the same command to go on.")

    async def save(self, trainers: Trainers, progress: Checkpoint) -> bool:
        """Waits until the checkpoint is whole, and returns whether that worked."""
        await self.wait()
        return await self._writer.save(trainers, self._completed(progress))

    async def finish(self) -> None:
        """For when the model has been exported. No later step will test the last checkpoint."""
        await self.wait()
        retention, collapse = self._retention, self._recorder.watch.collapse
        retention.may_roll_back = False
        retention.has_collapsed = collapse is not None
        retention.healthy_through = self._recorder.watch.healthy_through
        if self._writer.saved and not self._bad_steps:
            retention.good_through = self._writer.saved.step
            await self._writer.prune_in_background()
            await self.wait()
        if collapse:
            advice = self._rollbacks.advice(collapse, retention.steps)
            self._recorder.event(
                "collapsed", f"The run has ended with no sign of recovery. {collapse.message}\n{advice}"
            )
        if self._ranking and (best := retention.best):
            command = shlex.join(["baton", "export", self._config.output_dir, "--best", "-o", "best"])
            score = f"{self._ranking.metric} {best.scores[self._ranking.metric]:.4g}"
            self._recorder.console.say(f"Best checkpoint: step {best.step}, with {score}. For its model: {command}")

    def _completed(self, progress: Checkpoint) -> Checkpoint:
        saved = self._writer.saved
        return replace(
            progress,
            identity=progress.identity | self._identity,  # a session without data keeps what the run's data was
            output_dir=self._config.output_dir,
            mlflow_run_id=self._recorder.tracker.run_id,
            run_id=self._recorder.folder.state().get("run_id"),
            scores=(saved.scores if saved and saved.step == progress.step else {}) | self._scores(progress.step),
        )

    def _scores(self, step: int) -> dict[str, float]:
        """A held-out metric is that of these very weights. Any other is noisy, and is averaged between checkpoints."""
        if not self._ranking:
            return {}
        if self._ranking.is_held_out:
            return self._ranking.scores([self._recorder.recorded_evaluation(step) or {}])
        return self._ranking.scores(self._recorder.folder.records("metrics.jsonl", self._config.checkpoint.every))

    async def _is_best_held_out(self, progress: Checkpoint) -> bool:
        if not self._ranking or not self._ranking.is_held_out or not (scores := self._scores(progress.step)):
            return False
        await self.wait()  # the one being written may be better
        candidate = replace(progress, scores=scores)
        return self._ranking.best([*self._retention.whole, candidate]) is candidate

    def _will_soon_save_in_background(self, step: int, every: int) -> bool:
        next_due = step - step % every + every
        is_last = self._config.train.step != INTERACTIVE and next_due >= self._config.train.steps
        return next_due - step <= _STEPS_TO_RESERVE_MEMORY and not is_last

    async def _kept_steps(self, last: int) -> list[int]:
        """Raises BatonError if one cannot be read, since going back past it would remove it."""
        found = await asyncio.to_thread(list, self._checkpoints.newest_first())
        return [each.step for each in found if each.step <= last and each.step not in self._writer.damaged]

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
                self._writer.damaged.add(checkpoint.step)
                recorder.event("bad_checkpoint", f"Passing over the checkpoint of step {checkpoint.step}: {why}.")
            else:
                recorder.event("resume", f"Resuming after step {checkpoint.step}.", checkpoint.step)
                return checkpoint
        if any_damaged or recorder.folder.state().get("saved"):
            raise BatonError("No checkpoint could be loaded. To start again, choose another output_dir.")
        return None

    async def _give_up(self, step: int) -> None:
        """Removes the checkpoints of the ruined weights, so that the next run does not go on from them."""
        await self.wait()
        good, left = self._retention.good, ""
        self._recorder.folder.update_state(saved=good)
        try:
            await asyncio.to_thread(self._checkpoints.remove_after, self._retention.good_through)
        except Exception as error:  # each file system has its own
            left = f" First delete the later checkpoints, which could not be removed. {one_line(error)}"
        again = f"it goes on from the checkpoint of step {good}" if good else "it starts from the beginning"
        if good and good == step - self._bad_steps:  # as when a run was killed just after it was ruined
            left += " No step has trained from that checkpoint yet. If it fails again, delete it to use the one before."
        raise BatonError(
            f"Steps {step - self._bad_steps + 1} to {step} had no finite gradient, so the run has diverged. "
            f"Lower train.lr, or check your own loss if you have one, and run again: {again}.{left}"
        )
