"""Which task and which row each draw takes.

Draws are planned a batch at a time, and `max_staleness` batches ahead. A draw never changes once it is planned, and a
checkpoint has those that are planned and not yet trained. So a resumed run draws what the first would have drawn,
although the plan depends on the step and on rewards.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from baton.config.schema import Config
from baton.config.tasks import weight_at
from baton.controller.data.order import RowOrder
from baton.controller.data.prompts import with_task
from baton.controller.data.sets import TRAIN_SEEDS, CheckedRows, make_request
from baton.types import Episode, GroupRequest, Metrics, Row

_BATCH_ORDER = 1  # keeps the seeds that shuffle a batch apart from those that shuffle the rows


class Draw(NamedTuple):
    number: int  # its place in the endless order
    task: str | None
    row: int  # its place in the task's data
    data: Row

    @property
    def seed(self) -> tuple[int, ...]:
        return TRAIN_SEEDS, self.number


class PromptSource:
    """The draws of one run, from a checkpoint's `position` and `state` on. With no `sets`, nothing can be drawn."""

    def __init__(
        self, config: Config, sets: Sequence[CheckedRows], position: int = 0, state: dict[str, Any] | None = None
    ) -> None:
        state = state or {"tasks": {"": {"cursor": position}}}  # the first checkpoints had only a position
        self._config = config
        self._views = {rows.task: rows.view(config) for rows in sets}
        self._sets = {rows.task: rows for rows in sets}
        self.position = position
        self._restored = state
        self._orders = {
            task: RowOrder(view.data, self._sets[task].usable, config.seed, task, state["tasks"].get(task or "", {}))
            for task, view in self._views.items()
        }
        self._owed = {task: state.get("owed", {}).get(task, 0.0) for task in config.tasks if task in self._sets}
        self._first_planned = position
        self._planned = [(task, row) for task, row in state.get("planned", []) if task in self._sets]

    def take(self, count: int, step: int) -> list[Draw]:
        self.position += count
        for ahead in range(self._config.algorithm.max_staleness + 1):
            while self._first_planned + len(self._planned) < self.position + ahead * count:
                self._plan_batch(step + ahead)
        return self.peek(range(self.position - count, self.position))

    def peek(self, numbers: Sequence[int]) -> list[Draw]:
        """They must have been planned, as are those that may be sampled ahead of the last `take`."""
        planned = [self._planned[number - self._first_planned] for number in numbers]
        wanted = defaultdict(list)
        for task, row in planned:
            wanted[task].append(row)
        read = {task: iter(self._sets[task].rows.take(rows)) for task, rows in wanted.items()}
        return [Draw(n, task, row, with_task(next(read[task]), task)) for n, (task, row) in zip(numbers, planned)]

    def requests(self, draws: Sequence[Draw], step: int, size: int | None = None) -> list[GroupRequest]:
        return [
            make_request(self._views[draw.task], draw.task, draw.data, draw.row, step, group, draw.seed, size)
            for group, draw in enumerate(draws)
        ]

    def block(self, step: int, count: int | None = None) -> list[GroupRequest]:
        """The requests for the next `count` draws, or for a batch's worth."""
        return self.requests(self.take(count or self._config.train.prompts_per_step, step), step)

    def observe(self, episodes: Sequence[Episode], rewards: Sequence[float | None]) -> Metrics:
        """Tells each task's sampler how its rows did in a step, and returns the samplers' metrics."""
        passed = defaultdict(list)
        for episode, reward in zip(episodes, rewards):
            view = self._views.get(episode.task)
            if view and view.data.sampler.is_on and episode.row is not None and reward is not None:
                passed[episode.task, episode.row].append(view.eval.passes(reward))
        for (task, row), results in passed.items():
            self._orders[task].observe(row, sum(results) / len(results))
        return {
            name if task is None else f"tasks/{task}/{name}": value
            for task, order in self._orders.items()
            for name, value in order.metrics().items()
        }

    def progress(self, position: int) -> tuple[int, dict[str, Any]]:
        """For a checkpoint that goes on from `position`: that and the state. Earlier draws are then forgotten."""
        if not self._sets:
            return position, self._restored
        position = max(position, self._first_planned)
        del self._planned[: position - self._first_planned]
        self._first_planned = position
        tasks = self._restored["tasks"] | {task or "": order.state() for task, order in self._orders.items()}
        return position, {"tasks": tasks, "owed": dict(self._owed), "planned": list(map(list, self._planned))}

    def _plan_batch(self, step: int) -> None:
        size = self._config.train.prompts_per_step
        tasks = self._choose_tasks(size, step) if len(self._sets) > 1 else [*self._sets] * size
        self._planned += [(task, self._orders[task].next_row()) for task in tasks]

    def _choose_tasks(self, count: int, step: int) -> list[Any]:
        """Each draw goes to the task that is furthest behind its share, so that every batch is close to the weights."""
        weights = {task: weight_at(self._config.tasks[task], step) for task in sorted(self._owed)}
        total = sum(weights.values())
        shares = {task: weight / total for task, weight in weights.items() if weight} or dict.fromkeys(weights, 0.0)
        chosen = []
        for _ in range(count):
            for task, share in shares.items():
                self._owed[task] += share
            chosen.append(max(shares, key=self._owed.__getitem__))
            self._owed[chosen[-1]] -= 1
        first = self._first_planned + len(self._planned)
        np.random.default_rng([self._config.seed, first, _BATCH_ORDER]).shuffle(chosen)
        return chosen
