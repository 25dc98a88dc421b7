"""Turning a step's rows into requests, and sampling ahead when `max_staleness` allows it.

A step that samples exactly what it drew is expected to do so again. So the next `max_staleness` steps' draws are sent
to the replicas at once, and are sampled while this step trains. Any other step is sampled when it asks.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from baton.config.schema import Config
from baton.controller.data.draws import Draw, PromptSource
from baton.controller.data.prompts import TASK
from baton.controller.data.sets import OWN_SEEDS, make_request
from baton.controller.schedule.dispatch import Dispatcher
from baton.errors import nearest
from baton.models.text.messages import BadRow
from baton.types import Batch, Episode, GroupRequest, Row, Stored

Group = tuple[list[Episode], list[Stored]]


class _GroupPlace(NamedTuple):
    """Where one group's episodes will be."""

    done: asyncio.Future[Batch]
    size: int
    version: int  # of the weights when it was sent


@dataclass(eq=False)
class Submission:
    """Groups that a step has asked for."""

    requests: list[GroupRequest]
    draws: list[int | None]  # for each group whose row has come straight from the data: which draw it is
    step: int
    size: int | None  # of each group; None is its task's own
    may_reuse: bool = False  # the rows are the last draw, unchanged
    places: list[_GroupPlace] = field(default_factory=list)
    own: list[_GroupPlace] = field(default_factory=list)  # those of its groups that had not been sampled ahead
    scheduler: Scheduler | None = None  # the one that sent it
    views: dict[int, list[Any]] = field(default_factory=dict)  # the groups that the step has been given, by number


class Scheduler:
    """The draws and the sampling of one fleet. `submit` and `collect` run on the controller's loop."""

    def __init__(self, config: Config, prompts: PromptSource, dispatcher: Dispatcher) -> None:
        self._views = config.by_task()
        self._staleness = config.algorithm.max_staleness
        self._prompts = prompts
        self._dispatcher = dispatcher
        self._ahead: dict[int, _GroupPlace] = {}  # by draw
        self._uncollected: WeakSet[Submission] = WeakSet()  # one that the step has let go of does not count
        self.begin_step(0)

    def begin_step(self, step: int) -> None:
        """Seeds depend only on what happens within a step, so a step that is done again gets the same samples."""
        self._step = step
        self._drawn: dict[int, Draw] = {}  # by the id of its row
        self._seeded: set[int] = set()  # the draws whose own seed has been used
        self._own_seeds = 0
        self._last_draw = ""
        self._has_sent_ahead = False
        self._uncollected -= {s for s in self._uncollected if step - s.step > max(self._staleness, 1)}

    @property
    def position(self) -> int:
        """Where a resumed run goes on drawing. Draws that were submitted and not yet collected are drawn again."""
        waiting = [draw for submission in self._uncollected for draw in submission.draws if draw is not None]
        return min(waiting, default=self._prompts.position)

    def draw(self, count: int) -> list[Row]:
        draws = self._prompts.take(count, self._step)
        self._ahead = {number: place for number, place in self._ahead.items() if number >= draws[0].number}
        self._drawn |= {id(draw.data): draw for draw in draws}
        rows = [draw.data for draw in draws]
        self._last_draw = self._fingerprint(rows)
        return rows

    def row_number(self, row: Row, task: str | None) -> int | None:
        """Its place in the task's `data.train`, if this step drew it from there."""
        draw = self._draw_of(row, task)
        return draw.row if draw else None

    def _draw_of(self, row: Row, task: str | None) -> Draw | None:
        draw = self._drawn.get(id(row))
        return draw if draw and draw.task == task else None

    def task_of(self, row: Row, given: str | None = None) -> str | None:
        """The task that is `given`, or that it was drawn from, or that it names. Raises BadRow if that is no task."""
        if given is None and None in self._views:
            return None
        if given is None and (draw := self._drawn.get(id(row))):
            return draw.task
        name = row.get(TASK) if given is None else given
        if name is None or (isinstance(name, str) and name in self._views):
            return name
        names = list(filter(None, self._views))
        known = f"The tasks are: {', '.join(names)}." if names else "The config has no `tasks`."
        raise BadRow(f"there is no task {name!r:.60}.{nearest(str(name)[:60], names)} {known}")

    def prepare(self, rows: Sequence[Row], size: int | None, given_task: str | None) -> Submission:
        """Raises BadRow for a row that has no prompt or no task."""
        submission = Submission([], [], self._step, size)
        for group, row in enumerate(rows):
            task = self.task_of(row, given_task)
            if task not in self._views:
                first = next(iter(self._views))
                raise BadRow(f"it needs a task. Pass task={first!r}, or give the row a column '{TASK}'.")
            draw = self._draw_of(row, task)
            if draw and draw.number not in self._seeded:
                self._seeded.add(draw.number)
                submission.draws.append(draw.number)
                seed = draw.seed
            else:
                self._own_seeds += 1
                submission.draws.append(None)
                seed = OWN_SEEDS, self._step, self._own_seeds
            data = copy.deepcopy(row)  # the step may change its own dict before the request is dispatched
            number = draw.row if draw else None
            request = make_request(self._views[task], task, data, number, self._step, group, seed, size)
            submission.requests.append(request)
        if self._last_draw and None not in submission.draws:
            submission.may_reuse = self._fingerprint(rows) == self._last_draw
        return submission

    def submit(self, submission: Submission, version: int) -> None:
        """`version` is that of the trainers' weights."""
        found: list[_GroupPlace | None] = []
        for request, draw in zip(submission.requests, submission.draws):
            place = None if draw is None else self._ahead.pop(draw, None)
            fits = place and place.size == len(request.indices) and version - place.version <= self._staleness
            found.append(place if fits and submission.may_reuse else None)
        missing = [request for request, place in zip(submission.requests, found) if place is None]
        submission.own = self._send(missing, version)
        new = iter(submission.own)
        submission.places = [place or next(new) for place in found]
        submission.scheduler = self
        submission.views = {}
        self._uncollected.add(submission)

    def send_ahead(self, like: Submission, version: int, steps_left: float) -> None:
        """Once a step, starts on the draws of the steps that may still train on this version's samples."""
        if self._has_sent_ahead or not like.may_reuse:
            return
        self._has_sent_ahead = True
        count = len(like.requests)
        for ahead in range(int(min(self._staleness, steps_left))):
            first = self._prompts.position + ahead * count
            numbers = [number for number in range(first, first + count) if number not in self._ahead]
            requests = self._prompts.requests(self._prompts.peek(numbers), self._step + ahead + 1, like.size)
            self._ahead.update(zip(numbers, self._send(requests, version)))

    async def finished(self, submission: Submission, known: Collection[int]) -> dict[int, Group]:
        """Waits for a group whose number is not `known`, and returns all such that have finished, by number."""
        others = {number: place.done for number, place in enumerate(submission.places) if number not in known}
        if others:
            await asyncio.wait(others.values(), return_when=asyncio.FIRST_COMPLETED)
        return {number: _group_of(done.result()) for number, done in others.items() if done.done()}

    async def collect(self, submission: Submission) -> list[Group]:
        """The groups, in the order of their rows."""
        batches = await asyncio.gather(*(asyncio.shield(place.done) for place in submission.places))
        self.count_as_collected(submission)
        return list(map(_group_of, batches))

    def count_as_collected(self, submission: Submission) -> None:
        self._uncollected.discard(submission)

    def cancel(self, submission: Submission) -> None:
        self._uncollected.discard(submission)
        for place in submission.own:
            place.done.get_loop().call_soon_threadsafe(place.done.cancel)

    def _send(self, requests: list[GroupRequest], version: int) -> list[_GroupPlace]:
        futures = self._dispatcher.submit_each(requests, version)
        return [_GroupPlace(done, len(request.indices), version) for done, request in zip(futures, requests)]

    def _fingerprint(self, rows: Sequence[Row]) -> str:
        return repr(list(rows)) if self._staleness else ""


def _group_of(batch: Batch) -> Group:
    return batch.episodes, batch.transcripts
