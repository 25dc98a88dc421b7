"""One step's work: what it draws and samples, and its one update."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, get_args
from weakref import WeakSet

from baton.controller.data import conversations
from baton.controller.fleet.supervision import Fleet
from baton.controller.fleet.trainers import Model
from baton.controller.fleet_calls import FleetCalls
from baton.controller.outputs.metrics import Stopwatch, step_metrics
from baton.controller.preflight.inputs import Checked
from baton.controller.schedule.sampling import Group, Scheduler, Submission
from baton.controller.signals import Stopped
from baton.controller.step import batches
from baton.controller.step.checks import as_rows, check_count, check_fresh, check_scorable, lacks_baselines
from baton.controller.step.episodes import Bundle, EpisodeView
from baton.controller.step.losses import ChosenLoss, Losses
from baton.controller.step.overlap import Offer, Overlap
from baton.errors import StepRefused, nearest
from baton.models.text.messages import BadRow
from baton.rewards.weighting import RewardWeights
from baton.types import Batch, Code, Metrics, StepResult, TrainOptions, Transcript

SKIPPED = "skipped"  # why an episode is dropped whose batch was blamed for a collapse
_MOST_MISSES = 3


@dataclass
class Context:
    """What all the steps of a run share."""

    checked: Checked
    calls: FleetCalls
    losses: Losses
    warn_once: Callable[[str], None]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # marks the run's episodes
    origins: Iterator[int] = field(default_factory=itertools.count)  # a number for each group
    bundles: WeakSet[Bundle] = field(default_factory=WeakSet)  # those that someone can still read
    misses: int = 0  # the latest steps in a row whose early work was wasted


class Update(NamedTuple):
    batch: Batch
    result: StepResult
    metrics: Metrics


class Step:
    """It lasts from the step's first verb until the step is recorded. `Session` documents the verbs."""

    def __init__(self, context: Context, scheduler: Scheduler, number: int, last_step: float, is_skipped: bool) -> None:
        """A step that a rollback has skipped runs like any other, but all its episodes are dropped from the update."""
        self._is_skipped = is_skipped
        self._context = context
        self._config = context.checked.config
        self._calls = context.calls
        self._scheduler = scheduler
        self._steps_left = last_step - number
        self._watch = Stopwatch()
        self._idle_at_start = self._calls.fleet.dispatcher.idle_seconds()
        self._sampled: list[EpisodeView] = []
        self._uses_replicas = self._config.rollout.http
        self._overlap = Overlap(self._config, self._calls.fleet.trainers, number)
        self._overlaps = not is_skipped and self._calls.fleet.overlaps
        self._may_guess = self._overlaps and context.misses < _MOST_MISSES  # that its first samples are its batch
        self.number = number
        self.update: Update | None = None
        scheduler.begin_step(number)

    def sample(self, rows: Any, generations: int | None, task: str | None) -> list[list[EpisodeView]]:
        submission = self.submit(rows, generations, task, sample_ahead=True)
        try:
            return self.collect(submission)
        except (Stopped, KeyboardInterrupt):  # a notebook's next call should not wait behind these
            self._scheduler.cancel(submission)
            self._overlap.close()
            raise

    def submit(self, rows: Any, generations: int | None, task: str | None, sample_ahead: bool = False) -> Submission:
        rows = as_rows(rows)
        if generations is not None:
            check_count("generations", generations, most=65536)
        if not self._config.rollout.replicas:
            raise StepRefused("There is nothing to sample with: rollout.replicas is 0.")
        try:
            submission = self._scheduler.prepare(rows, generations, task)
        except BadRow as error:
            raise StepRefused(f"A row cannot be sampled: {error}") from None
        self._send(submission, sample_ahead)
        return submission

    def collect(self, submission: Submission) -> list[list[EpisodeView]]:
        guesses, self._may_guess = self._may_guess, False

        async def collect() -> dict[int, Group]:
            if guesses:
                await self._overlap.offer_as_they_finish(self._scheduler, submission)
            return dict(enumerate(await self._scheduler.collect(submission)))

        return list(self._wait_for(submission, collect).values())

    def finished(self, submission: Submission, known: Collection[int]) -> dict[int, list[EpisodeView]]:
        self._may_guess = False
        groups = self._wait_for(submission, lambda: self._scheduler.finished(submission, known))
        self._scheduler.count_as_collected(submission)  # since these may be trained before the rest are asked for
        return groups

    def _wait_for(
        self, submission: Submission, groups: Callable[[], Awaitable[dict[int, Group]]]
    ) -> dict[int, list[EpisodeView]]:
        if submission.scheduler is not self._scheduler:  # its fleet was lost
            self._send(submission, sample_ahead=False)

        async def wait(fleet: Fleet) -> dict[int, Group]:
            await fleet.prepare_to_sample()
            return await groups()

        with self._watch("wait_for_rollouts"):
            found = self._calls.run_unless_stopped(wait)
        new = self._views({number: group for number, group in found.items() if number not in submission.views})
        self._sampled += [view for group in new.values() for view in group]
        submission.views |= new
        return {number: submission.views[number] for number in found}

    def episode(self, source: Any, tools: Any, task: str | None) -> EpisodeView:
        is_row = isinstance(source, dict) and "role" not in source
        try:
            task = self._scheduler.task_of(source if is_row else {}, task)
            data = self._config.of_task(task).data
            if is_row:
                conversation = conversations.of_row(source if tools is None else source | {"tools": tools}, data)
            elif isinstance(source, list | tuple):
                conversation = conversations.of_messages(list(source), tools, data)
            else:
                raise BadRow(f"expected a list of messages or a row, and found {source!r:.60}.")
            row = self._scheduler.row_number(source, task)
            record, transcript = conversations.given_episode(self._context.checked.chat, conversation, self.number, row)
        except BadRow as error:
            raise StepRefused(f"No episode can be made of this conversation: {error}") from None
        record.task = task
        return EpisodeView(record, None, Bundle.of(self._context.id, transcript), 0, next(self._context.origins))

    def train_ahead(self, episodes: Any, advantages: Any, loss: Code | None, columns: Mapping[str, Any]) -> None:
        if self.update:
            raise StepRefused("train_ahead() was called after train(), which ends the step's training.")
        self._may_guess = False
        given = batches.Given(episodes, self._context.id)
        arranged = batches.for_training(self.number, given, sampled=[])
        chosen = self._context.losses.choose(loss, columns, has_advantages=advantages is not None)
        options = _options(given, arranged, chosen, advantages, columns)
        offer = Offer(arranged.batch.episodes, arranged.batch.transcripts, options)

        async def send(fleet: Fleet) -> None:
            self._overlap.offer(offer)

        if self._overlaps and all(view._bundle.reference for view in given.episodes):
            self._calls.run_unless_stopped(send)

    def train(self, episodes: Any, advantages: Any, loss: Code | None, columns: Mapping[str, Any]) -> Metrics:
        if self.update:
            raise StepRefused(
                "train() was called twice in one step. Pass all the episodes at once, and set algorithm.minibatches or "
                "algorithm.epochs for several updates."
            )
        given = batches.Given(episodes, self._context.id)
        arranged = batches.for_training(self.number, given, self._sampled)
        if not arranged.views:
            raise StepRefused("train() was given no episodes.")
        chosen = self._context.losses.choose(loss, columns, has_advantages=advantages is not None)
        if chosen.is_policy_gradient:
            check_fresh(given.episodes, self.number, self._config.algorithm.max_staleness)
        if chosen.needs_rewards:
            check_scorable(given.episodes, self._context.checked.can_score)
            if warning := lacks_baselines(given, self._config.algorithm.resolved().advantage):
                self._context.warn_once(warning)
        options = _options(given, arranged, chosen, advantages, columns)
        if self._is_skipped:
            for record in arranged.batch.episodes:
                record.dropped = record.dropped or SKIPPED

        self._overlap.close()
        with self._watch("train"):
            result = self._calls.run_model(lambda fleet: fleet.trainers.train(arranged.batch, options))
        self._calls.postpone_stop = True
        self._count_misses(result.metrics)
        for view, advantage in zip(arranged.views, result.advantages):
            view._advantage = advantage
        with self._calls.changing_weights():
            metrics = self._calls.run_to_completion(partial(self._after_update, arranged.batch, result))
            self.update = Update(arranged.batch, result, metrics)
        return dict(metrics)

    def _count_misses(self, metrics: Metrics) -> None:
        if "overlap/wasted" in metrics:
            self._context.misses = self._context.misses + 1 if metrics["overlap/wasted"] else 0
        if self._context.misses == _MOST_MISSES:
            self._context.warn_once(
                f"In {_MOST_MISSES} steps in a row, train() got other episodes or advantages than the trainers had "
                "started on, so that work was done again. From now on they start only on what train_ahead() is given."
            )

    async def _after_update(self, batch: Batch, result: StepResult, fleet: Fleet) -> Metrics:
        if self._uses_replicas:  # otherwise they get the weights when they are next asked to sample
            with self._watch("weight_sync"):
                await fleet.publish()
        times = self._watch.metrics()
        idle = fleet.dispatcher.idle_seconds() - self._idle_at_start
        metrics = step_metrics(batch, result, times, idle, self._context.checked.can_score, self._config.tasks)
        return metrics | await fleet.usage()

    def logprobs(self, episodes: Any, model: Any, temperature: float | None) -> list[Any]:
        if model not in get_args(Model):
            raise StepRefused(f"`model` is policy, reference or teacher.{nearest(str(model), get_args(Model))}")
        if model == "teacher" and not self._config.teacher.name:
            raise StepRefused("There is no teacher. Name one in the config, as in teacher: {name: ...}.")
        given = batches.Given(episodes, self._context.id)
        if temperature is None and all(view._record.is_given for view in given.episodes):
            temperature = 1.0
        if temperature is not None and not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
            raise StepRefused(f"`temperature` must be a positive number, not {temperature!r:.60}.")
        if not given.episodes:
            return given.shaped([])
        batch = batches.for_scoring(self.number, given.episodes)
        with self._watch("train"):
            return given.shaped(self._calls.run_model(lambda fleet: fleet.trainers.logprobs(batch, model, temperature)))

    def _send(self, submission: Submission, sample_ahead: bool) -> None:
        async def send(fleet: Fleet) -> None:
            await fleet.prepare_to_sample()
            self._scheduler.submit(submission, fleet.trainers.version)
            if sample_ahead:
                self._scheduler.send_ahead(submission, fleet.trainers.version, self._steps_left)

        self._uses_replicas = True
        self._calls.run_unless_stopped(send)

    def _views(self, groups: Mapping[int, Group]) -> dict[int, list[EpisodeView]]:
        records = [record for episodes, _ in groups.values() for record in episodes]
        rewards = iter(RewardWeights(self._config).rewards(records).tolist())
        references = {stored.bundle for _, transcripts in groups.values() for stored in transcripts}
        bundles = {ref: Bundle(self._context.id, ref, partial(_read, self._calls, ref)) for ref in references}
        self._context.bundles.update(bundles.values())
        views = {}
        for number, (episodes, transcripts) in groups.items():
            origin = next(self._context.origins)
            group = []
            for record, stored, reward in zip(episodes, transcripts, rewards):
                record.step = self.number
                record.group = number
                known_reward = None if math.isnan(reward) else reward
                group.append(EpisodeView(record, known_reward, bundles[stored.bundle], stored.place, origin))
            views[number] = group
        return views


def _options(
    given: batches.Given, arranged: batches.Arranged, loss: ChosenLoss, advantages: Any, columns: Mapping[str, Any]
) -> TrainOptions:
    options = TrainOptions(loss=loss.code)
    if advantages is not None:
        options.advantages = arranged.in_batch_order(given.column("advantages", advantages))
    options.columns = {name: arranged.in_batch_order(given.column(name, v)) for name, v in columns.items()}
    return options


def _read(calls: FleetCalls, reference: Any) -> list[Transcript]:
    return calls.run_unless_stopped(lambda _: reference)
