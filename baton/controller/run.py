"""One run from start to finish: where it resumes, and what follows each step: recording, evaluating and saving."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from baton.algorithms.parts import Algorithm
from baton.config.schema import INTERACTIVE
from baton.controller.checkpoints.export import export_model
from baton.controller.checkpoints.saving import Saver
from baton.controller.data.draws import PromptSource
from baton.controller.data.sets import draws_in
from baton.controller.evaluation import evaluate
from baton.controller.fleet.supervision import Fleet
from baton.controller.fleet_calls import FleetCalls
from baton.controller.outputs.recorder import Recorder
from baton.controller.preflight.inputs import Checked
from baton.controller.schedule.sampling import Scheduler
from baton.controller.signals import ControllerLoop, Stopped
from baton.controller.step.checks import check_count
from baton.controller.step.losses import Losses
from baton.controller.step.state import snapshot
from baton.controller.step.work import Context, Step, Update
from baton.errors import BatonError, RolledBack, StepFailed, StepRefused
from baton.types import Metrics, Row


class Run:
    """What a `Session` acts on. It outlasts its fleets: after a rollback, `resume` takes it back to the checkpoint."""

    def __init__(
        self, checked: Checked, recorder: Recorder, saver: Saver, calls: FleetCalls, loop: ControllerLoop
    ) -> None:
        self.config = checked.config
        self.loop = loop
        self.calls = calls
        self._checked = checked
        self._recorder = recorder
        self._saver = saver
        losses = Losses(Algorithm(self.config.algorithm, self.config.longest_rollout), bool(self.config.teacher.name))
        self._context = Context(checked, calls, losses, cache(lambda message: recorder.event("warning", message)))
        self.is_interactive = self.config.train.step == INTERACTIVE
        self.state: dict[str, Any] = {}
        self.step: Step | None = None  # the one in progress

    @property
    def version(self) -> int:
        """How many steps have ended."""
        return self._progress.step

    def resume(self) -> None:
        """Goes on from the checkpoint that a new fleet holds, and forgets everything after it."""
        start = self.calls.starting_checkpoint()
        self._progress = start  # as of the last step that ended
        self.step = None
        self.state.clear()
        self.state |= snapshot(start.state)
        self.logged: Metrics = {}  # for the next line of metrics.jsonl
        self._draws_cut = start.draws_cut
        self._considered_for_saving = start.step  # the last step that has had its turn to be saved
        self.wants_save = False
        self.wants_stop = False
        self._prompts = PromptSource(self.config, self._checked.train_sets, start.position, start.draws)
        self._scheduler = Scheduler(self.config, self._prompts, self.calls.fleet.dispatcher)
        self.loop.run(self._recorder.rewind(start.step))
        self.last_step = math.inf if self.is_interactive else self.config.train.steps
        self._end_early_if_due(self._recorder.final_metrics() if self.config.algorithm.kl_stop else {})

    def begin_step(self) -> Step:
        self.calls.check()
        if self.loop.signalled:
            raise Stopped
        number = self.version + 1
        self.step = Step(self._context, self._scheduler, number, self.last_step, number in self._progress.skipped_steps)
        return self.step

    def end_step(self) -> None:
        self.calls.check()
        assert self.step is not None
        update = self.step.update
        if update is None and not self.wants_stop:
            raise StepFailed(
                f"train.step returned at step {self.step.number} without calling session.train(). Each step makes one "
                "update. To end the run, call session.stop()."
            )
        state = snapshot(self.state) if update else self._progress.state
        self.step = None
        self.calls.postpone_stop = False
        if update:
            update.metrics.update(self._prompts.observe(update.batch.episodes, update.result.rewards))
            position, draws = self._prompts.progress(self._scheduler.position)
            self._progress = replace(
                self._progress,
                step=self.version + 1,
                position=position,
                draws=draws,
                state=state,
                draws_cut=self._draws_cut,
            )
            self.calls.run_to_completion(lambda fleet: self._record(update, fleet))
            if self.calls.run_to_completion(lambda _: self._saver.review(self.version, update.metrics["grad_norm"])):
                self.calls.roll_back("The run collapsed")
        self._progress = replace(self._progress, stopped_of=self.config.train.steps if self.wants_stop else None)
        self._end_early_if_due(update.metrics if update else {})
        self.evaluate_if_due()
        self._save_if_due()

    def draw(self, count: int | None) -> list[Row]:
        if not self._checked.train_sets:
            raise StepRefused("There are no rows to draw: the config has no data.train.")
        if count is None:
            count = self.config.train.prompts_per_step
            if 0 < (left := self._most_draws() - self._prompts.position) < count:  # the last batch of train.passes
                self._draws_cut += count - int(left)
                count = int(left)
        check_count("count", count, most=1_000_000)
        return self._scheduler.draw(count)

    def evaluate_if_due(self) -> None:
        every = self.config.eval.every
        is_at_an_end = self.version in (0, self.last_step) and not self.is_interactive
        if self._checked.eval_sets and (is_at_an_end or (every and self.version % every == 0)):
            self.evaluate()
            self.calls.run_unless_stopped(Fleet.usage)  # so that the next step counts only its own work

    def evaluate(self) -> Metrics:
        """Each version of the weights is evaluated once."""
        if not self._checked.eval_sets:
            raise StepRefused("There is nothing to evaluate: the config has no data.eval.")
        self.calls.check()
        if recorded := self._recorder.recorded_evaluation(self.calls.fleet.trainers.version):
            return recorded
        metrics, batch = evaluate(self._checked, self.calls)
        is_last = metrics["step"] == self.last_step
        self.calls.run_to_completion(lambda _: self._recorder.evaluation(metrics, batch, is_last))
        if metrics["step"] == self._considered_for_saving == self.version:
            self.calls.run_to_completion(lambda fleet: self._saver.note_late_evaluation(fleet.trainers, self._progress))
        return dict(metrics)

    @property
    def can_save(self) -> bool:
        """Whether the trainers hold sound weights, and those of the last step that ended."""
        is_that_step = self.calls.are_usable and self.calls.fleet.trainers.version == self.version
        return is_that_step and not self._saver.has_diverged

    def save_now(self) -> None:
        """For an interactive session. The rows of a step that has not trained yet are drawn again after a resume."""
        if not self.can_save:
            raise BatonError(f"Step {self.version} was not saved, because its weights are not sound.")
        progress = replace(self._progress, state=snapshot(self.state))
        if not self.calls.run_to_completion(lambda fleet: self._saver.save(fleet.trainers, progress)):
            raise BatonError(f"Step {self.version} could not be saved. The warning above says why.")
        self._progress = progress

    def drop_unsavable_state(self) -> StepRefused | None:
        """Goes back to the last state that could be saved, so that the weights are not lost with it."""
        try:
            snapshot(self.state)
        except StepRefused as error:
            self.state = snapshot(self._progress.state)
            return error
        return None

    def save_before_leaving(self) -> None:
        """Saves the last step that ended, unless the weights have moved on from it."""
        if self.can_save:
            with suppress(RolledBack):
                self.calls.run_to_completion(lambda fleet: fleet.trainers.stop_training_ahead())
                self.calls.run_to_completion(lambda fleet: self._saver.save_on_leaving(fleet.trainers, self._progress))
        self.wait_for_save()

    def wait_for_save(self) -> None:
        """Lets a save in the background end before the fleet does. It works whatever state the fleet is in."""
        with suppress(OSError):  # run.json could not be updated, which matters less than why the run is ending
            self.loop.run(self._saver.wait())

    def export(self, target: Path) -> None:
        chat = self._checked.chat
        self.calls.run_to_completion(
            lambda fleet: export_model(self.config, chat, fleet.trainers.export, target, fleet.trainers.version)
        )

    def finish(self) -> None:
        self._recorder.amend_last_step(self.logged)
        self.export(self._recorder.folder.model)
        self.calls.run_to_completion(lambda _: self._recorder.folder.episodes.flush())
        self.calls.run_to_completion(lambda _: self._saver.finish())
        self._recorder.folder.update_state(finished=self.version)

    def keep_episodes_readable(self) -> None:
        """Fetches the transcripts of the episodes that the user still holds, before Ray's object store goes."""
        self.step = None
        if self.calls.are_usable:
            with suppress(BatonError):
                for bundle in list(self._context.bundles):
                    bundle.transcripts()

    async def _record(self, update: Update, fleet: Fleet) -> None:
        logged, self.logged = self.logged, {}
        last_step = None if self.is_interactive else self.config.train.steps
        await self._recorder.step(update.batch, update.result, update.metrics, logged, last_step)
        await fleet.replace_blocked()

    def _most_draws(self) -> float:
        passes = self.config.train.passes
        if passes is None or self.is_interactive or not self._checked.train_sets:
            return math.inf
        return draws_in(passes, self.config, self._checked.train_sets)

    def _end_early_if_due(self, metrics: Metrics) -> None:
        if self.is_interactive or self.version >= self.last_step:
            return
        is_too_far = metrics.get("kl", 0) >= (self.config.algorithm.kl_stop or math.inf)
        was_stopped = self._progress.stopped_of == self.config.train.steps
        has_made_its_passes = self._progress.position >= self._most_draws()
        if is_too_far:
            self._recorder.event("kl_stop", f"The KL is {metrics['kl']:.3g}, past algorithm.kl_stop, so the run ends.")
        elif was_stopped:
            self._recorder.console.say(f"train.step stopped the run after step {self.version}.")
        if is_too_far or was_stopped or has_made_its_passes:
            self.last_step = self.version

    def _save_if_due(self) -> None:
        is_asked_for, self.wants_save = self.wants_save, False
        self._considered_for_saving = self.version
        if is_asked_for:
            self.calls.run_to_completion(lambda fleet: self._saver.save(fleet.trainers, self._progress))
        else:
            is_last = self.version == self.last_step
            self.calls.run_to_completion(lambda fleet: self._saver.save_if_due(fleet.trainers, self._progress, is_last))
