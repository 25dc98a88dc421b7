"""A set of rows that a run trains or evaluates on, and the requests that its rows become."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from baton.config.schema import Config
from baton.config.tasks import is_ever_drawn
from baton.controller.data.prompts import make_example, with_task
from baton.types import GroupRequest, Row

if TYPE_CHECKING:
    from baton.controller.data.rows import Rows

# Separate streams of seeds: for draws, for held-out rows, and for whatever else a user's step samples.
TRAIN_SEEDS, _EVAL_SEEDS, OWN_SEEDS = 0, 1, 2


@dataclass
class CheckedRows:
    """A set of rows that has passed the checks before a run."""

    rows: Rows
    usable: np.ndarray  # row numbers
    fingerprint: str
    longest: int  # the tokens in the longest prompt, judged by its bytes
    prompt_hashes: np.ndarray = field(default_factory=lambda: np.empty(0))  # comparable within this process only
    first_prompt: str = ""  # as the model will see it
    has_prompts: bool = True  # they were checked for sampling
    has_replies: bool = False  # they were checked for supervised training
    token_bound: int = 0  # no row has more tokens than this
    can_score: bool = True  # a reward, an environment or an agent scores its episodes
    task: str | None = None  # its task's name under `tasks`
    name: str | None = None  # a held-out set's name under `data.eval`

    @property
    def label(self) -> str:
        """Its task and its name as metrics have them, such as `math/aime`. It is empty if it has neither."""
        return "/".join(filter(None, (self.task, self.name)))

    def view(self, config: Config) -> Config:
        """The run's config as if it had only this task, and only this held-out set."""
        config = config.of_task(self.task)
        return config if self.name is None else replace(config, data=config.data.by_eval_set()[self.name])


def draws_in(passes: float, config: Config, sets: Sequence[CheckedRows]) -> int:
    drawn = [rows for rows in sets if rows.task is None or is_ever_drawn(config.tasks[rows.task])]
    return max(1, round(passes * sum(len(rows.usable) for rows in drawn)))


def eval_block(config: Config, sets: Sequence[CheckedRows], step: int) -> list[GroupRequest]:
    """Every evaluation uses the same seeds, so that a change in its score comes from the weights."""
    requests: list[GroupRequest] = []
    for rows in sets:
        view = rows.view(config)
        stream = [zlib.crc32(rows.label.encode())] if rows.label else []  # so that sets are sampled independently
        numbers = rows.usable.tolist()
        for number, row in zip(numbers, rows.rows.take(numbers)):
            request = make_request(view, rows.task, row, number, step, len(requests), (_EVAL_SEEDS, *stream, number))
            requests.append(_with_eval_settings(request, view))
    return requests


def make_request(
    view: Config,
    task: str | None,
    row: Row,
    number: int | None,
    step: int,
    group: int,
    seed: tuple[int, ...],
    size: int | None = None,
) -> GroupRequest:
    """`view` is the config of that task. With no `size`, the group has the task's own."""
    example = make_example(with_task(row, task), view.data)
    return GroupRequest(
        step=step,
        group=group,
        row=number,
        data=example.columns,
        prompt=example.prompt,
        indices=range(size or view.rollout.generations_per_prompt),
        seed=(*divmod(view.seed, 2**32), *seed),
        temperature=view.rollout.temperature,
        tools=example.tools,
        reference=example.reference,
        task=task,
        top_p=view.rollout.top_p,
        top_k=view.rollout.top_k,
        stop=tuple(view.rollout.stop),
    )


def _with_eval_settings(request: GroupRequest, view: Config) -> GroupRequest:
    settings = view.eval
    return replace(
        request,
        indices=range(settings.generations),
        temperature=request.temperature if settings.temperature is None else settings.temperature,
        top_p=request.top_p if settings.top_p is None else settings.top_p,
        top_k=request.top_k if settings.top_k is None else settings.top_k or None,
        stop=request.stop if settings.stop is None else tuple(settings.stop),
        record_kept=False,
    )
