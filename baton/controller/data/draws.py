"""The order in which rows are drawn, and the seeds of their samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from baton.config.schema import Config
from baton.controller.data.prompts import make_example
from baton.types import GroupRequest, Row

if TYPE_CHECKING:
    from baton.controller.data.rows import Rows

# Separate streams of seeds: for draws, for held-out rows, and for whatever else a user's step samples.
_TRAIN_SEEDS, _EVAL_SEEDS, OWN_SEEDS = 0, 1, 2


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

    def draws_in(self, passes: float) -> int:
        return max(1, round(passes * len(self.usable)))


class Draw(NamedTuple):
    number: int  # its place in the endless order
    row: int  # its place in the data
    data: Row

    @property
    def seed(self) -> tuple[int, ...]:
        return _TRAIN_SEEDS, self.number


class PromptSource:
    """Draw d takes the d-th row of an endless seeded order, so the whole state is one number."""

    def __init__(self, config: Config, data: CheckedRows | None, position: int = 0) -> None:
        """With no `data` nothing can be drawn, and the position stays as it is."""
        self._config = config
        self._data = data
        self.position = position
        self._order: tuple[int, np.ndarray] | None = None

    def take(self, count: int) -> list[Draw]:
        self.position += count
        return self.peek(range(self.position - count, self.position))

    def peek(self, numbers: Sequence[int]) -> list[Draw]:
        assert self._data is not None
        rows = [self._row_of(number, self._data.usable) for number in numbers]
        return list(map(Draw, numbers, rows, self._data.rows.take(rows))) if rows else []

    def requests(self, draws: Sequence[Draw], step: int, size: int) -> list[GroupRequest]:
        temperature = self._config.rollout.temperature
        return [
            make_request(self._config, draw.data, draw.row, step, group, draw.seed, size, temperature)
            for group, draw in enumerate(draws)
        ]

    def block(self, step: int, count: int | None = None) -> list[GroupRequest]:
        """The requests for the next `count` draws, or for a batch's worth."""
        draws = self.take(count or self._config.train.prompts_per_step)
        return self.requests(draws, step, self._config.rollout.generations_per_prompt)

    def _row_of(self, draw: int, usable: np.ndarray) -> int:
        epoch, place = divmod(draw, len(usable))
        if not self._config.data.shuffle:
            return int(usable[place])
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self._config.seed, epoch]).permutation(usable)
        return int(self._order[1][place])


def eval_block(config: Config, data: CheckedRows, step: int) -> list[GroupRequest]:
    """Every evaluation uses the same seeds, so that a change in its score comes from the weights."""
    temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
    numbers = data.usable.tolist()
    return [
        make_request(config, row, number, step, group, (_EVAL_SEEDS, number), config.eval.generations, temperature)
        for group, (number, row) in enumerate(zip(numbers, data.rows.take(numbers)))
    ]


def make_request(
    config: Config,
    row: Row,
    number: int | None,
    step: int,
    group: int,
    seed: tuple[int, ...],
    size: int,
    temperature: float,
) -> GroupRequest:
    example = make_example(row, config.data)
    return GroupRequest(
        step=step,
        group=group,
        row=number,
        data=example.columns,
        prompt=example.prompt,
        indices=range(size),
        seed=(*divmod(config.seed, 2**32), *seed),
        temperature=temperature,
        tools=example.tools,
        reference=example.reference,
        top_p=config.rollout.top_p,
        top_k=config.rollout.top_k,
        stop=tuple(config.rollout.stop),
    )
