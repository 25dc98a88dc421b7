"""The order in which rows are drawn, and the seeds of their samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from baton.config.schema import Config
from baton.controller.data.prompts import make_example
from baton.types import GroupRequest

if TYPE_CHECKING:
    from baton.controller.data.rows import Rows

_TRAIN, _EVAL = 0, 1  # separate streams of seeds


@dataclass
class CheckedRows:
    rows: Rows
    usable: np.ndarray  # row numbers
    fingerprint: str
    longest: int  # the tokens in the longest prompt, judged by its bytes
    prompt_hashes: np.ndarray = field(default_factory=lambda: np.empty(0))  # comparable within this process only
    first_prompt: str = ""  # as the model will see it


class PromptSource:
    """Draw d takes the d-th row of an endless seeded order, so the whole state is one number."""

    def __init__(self, config: Config, data: CheckedRows, position: int = 0) -> None:
        self._config, self._data, self.position = config, data, position
        self._order: tuple[int, np.ndarray] | None = None

    def block(self, step: int, count: int | None = None) -> list[GroupRequest]:
        """The next `count` draws, or a batch's worth."""
        start, rollout = self.position, self._config.rollout
        self.position += count or self._config.train.prompts_per_step
        rows = [(self._row_of(draw), (_TRAIN, draw)) for draw in range(start, self.position)]
        return _requests(self._config, self._data, step, rows, rollout.generations_per_prompt, rollout.temperature)

    def _row_of(self, draw: int) -> int:
        epoch, place = divmod(draw, len(self._data.usable))
        if not self._config.data.shuffle:
            return int(self._data.usable[place])
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self._config.seed, epoch]).permutation(self._data.usable)
        return int(self._order[1][place])


def eval_block(config: Config, data: CheckedRows, step: int) -> list[GroupRequest]:
    """Every evaluation uses the same seeds, so that a change in its score comes from the weights."""
    temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
    rows = [(row, (_EVAL, row)) for row in data.usable.tolist()]
    return _requests(config, data, step, rows, config.eval.generations, temperature)


def _requests(
    config: Config, data: CheckedRows, step: int, rows: Sequence[tuple[int, tuple[int, int]]], size: int, heat: float
) -> list[GroupRequest]:
    requests = []
    for group, ((number, identity), row) in enumerate(zip(rows, data.rows.take([number for number, _ in rows]))):
        seed = *divmod(config.seed, 2**32), *identity
        example = make_example(row, config.data)
        requests.append(
            GroupRequest(
                step,
                group,
                number,
                example.columns,
                example.prompt,
                range(size),
                seed,
                heat,
                example.tools,
                example.reference,
            )
        )
    return requests
