"""From rows to prompts, and the order in which they are drawn."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from baton.config.schema import Config, DataConfig
from baton.errors import nearest
from baton.types import GroupRequest, Message, Prompt

if TYPE_CHECKING:
    from baton.controller.data import Row, Rows

_FIELD = re.compile(r"\{\{([^{}]*)\}\}|\{([^\W\d][\w -]*)\}")
_TRAIN, _EVAL = 0, 1  # separate streams of seeds


class BadRow(ValueError):
    pass


def prompt_columns(config: DataConfig) -> list[str]:
    if config.prompt_template is None:
        return [config.prompt_column]
    return [match[2] for match in _FIELD.finditer(config.prompt_template) if match[2]]


def column(row: Row, name: str) -> Any:
    if name not in row:
        raise BadRow(f"there is no column '{name}'.{nearest(name, row)} The columns are: {', '.join(row)}.")
    if row[name] is None:
        raise BadRow(f"the column '{name}' is empty.")
    return row[name]


def make_prompt(row: Row, config: DataConfig) -> Prompt:
    """In a template `{name}` is a column and `{{name}}` is the text `{name}`. Other braces stay as they are."""
    if config.prompt_template is not None:
        return _FIELD.sub(lambda m: str(column(row, m[2])) if m[2] else m[0][1:-1], config.prompt_template)
    prompt = column(row, config.prompt_column)
    if isinstance(prompt, str) and re.match(r'\[\s*\{\s*"(role|content)"', prompt):  # messages in a CSV cell
        try:
            prompt = json.loads(prompt)
        except (ValueError, RecursionError):
            raise BadRow("the prompt looks like a list of messages, but is not valid JSON.") from None
    if isinstance(prompt, list):
        return [_message(message) for message in prompt]
    if not isinstance(prompt, str):
        raise BadRow(f"the column '{config.prompt_column}' must hold text or a list of messages.")
    return prompt


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRow("each message must be an object with a role and a content.")
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "\n".join(str(part.get("text")) for part in content)
    if not isinstance(content, str):
        raise BadRow("a message's content must be text.")
    # Arrow fills the keys that only other messages have with nulls, which templates take for present.
    return {name: value for name, value in message.items() if value is not None} | {"content": content}


@dataclass
class CheckedRows:
    rows: Rows
    usable: np.ndarray  # row numbers
    fingerprint: str
    longest: int  # the tokens in the longest prompt, judged by its bytes


class PromptSource:
    """Draw d takes the d-th row of an endless seeded order, and step s trains the s-th block of draws.

    So the whole state is one number. The groups in flight at a checkpoint are the draws from `position` on.
    """

    def __init__(self, config: Config, data: CheckedRows, step: int = 0, position: int = 0) -> None:
        self._config, self._data = config, data
        self._first_step, self._first_position = step, position
        self._order: tuple[int, np.ndarray] | None = None

    def position(self, step: int) -> int:
        """How many groups have been trained when `step` is done."""
        return self._first_position + (step - self._first_step) * self._config.train.prompts_per_step

    def block(self, step: int) -> list[GroupRequest]:
        rollout, draws = self._config.rollout, range(self.position(step - 1), self.position(step))
        rows = [(self._row_of(draw), (_TRAIN, draw)) for draw in draws]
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
    for group, (number, identity) in enumerate(rows):
        row, seed = data.rows[number], (*divmod(config.seed, 2**32), *identity)
        requests.append(GroupRequest(step, group, number, row, make_prompt(row, config.data), range(size), seed, heat))
    return requests
