"""How long a run's sequences can be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from baton.config.schema import Config
from baton.controller.data.sets import CheckedRows

_ROUND = 256


@dataclass(frozen=True)
class Lengths:
    """In tokens, with the prompt."""

    sampled: int  # the most that an engine can be asked for
    trained: int  # the most that a trainer can be given
    likely: int  # less than that, where only the model's own limit bounds what the user's code may do
    row: int = 0  # the longest row of the data, for which any context must have room

    def at_most(self, context: int) -> Lengths:
        return Lengths(min(self.sampled, context), min(self.trained, context), min(self.likely, context), self.row)


def run_lengths(
    config: Config, context: int, train_sets: Sequence[CheckedRows] = (), eval_sets: Sequence[CheckedRows] = ()
) -> Lengths:
    """Each is the most that any task needs."""
    by_task = []
    for task, view in config.by_task().items():
        train = next((rows for rows in train_sets if rows.task == task), None)
        held_out = [rows for rows in eval_sets if rows.task == task]
        by_task.append(astuple(_task_lengths(view, context, train, held_out)))
    return Lengths(*map(max, zip(*by_task)))


def _task_lengths(config: Config, context: int, train: CheckedRows | None, held_out: list[CheckedRows]) -> Lengths:
    """Tools, environments, agents, a user's step and HTTP clients can all fill the whole `context`."""
    rollout = config.rollout
    is_open = rollout.max_turns > 1 or bool(rollout.environment or rollout.agent) or config.train.step is not None
    prompts = [rows for rows in (train, *held_out) if rows and rows.has_prompts]

    sampled = context
    if prompts and not is_open and not rollout.http:
        most = max(rows.token_bound for rows in prompts) + rollout.max_new_tokens
        sampled = (most // _ROUND + 1) * _ROUND  # it is more than the most, so no reply ends with a full context

    longest_row = max((rows.longest for rows in (train, *held_out) if rows), default=0)
    if train and train.has_replies and config.train.step is None:
        return Lengths(sampled, train.longest, train.longest, longest_row).at_most(context)
    observation = rollout.max_observation_tokens or rollout.max_new_tokens
    expected = longest_row + rollout.max_turns * rollout.max_new_tokens + (rollout.max_turns - 1) * observation
    trained = context if is_open else expected
    likely = trained if config.model.max_context else expected
    return Lengths(sampled, trained, likely, longest_row).at_most(context)
