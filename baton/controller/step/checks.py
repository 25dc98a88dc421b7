"""Refuses the arguments of a step's verbs that cannot be what the user meant."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from baton.config.algorithm import COMPARING
from baton.controller.step.batches import Given
from baton.controller.step.episodes import EpisodeView
from baton.errors import StepRefused
from baton.types import Row


def check_count(name: str, count: Any, most: int) -> None:
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= most:
        raise StepRefused(f"`{name}` must be a whole number from 1 to {most:,}, not {count!r:.60}.")


def as_rows(rows: Any) -> list[Row]:
    found = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str | Mapping) else None
    if found is None or not all(isinstance(row, dict) for row in found):
        raise StepRefused(f"Expected a list of rows such as [{{'prompt': ...}}], and found {rows!r:.80}.")
    return found


def check_fresh(episodes: Iterable[EpisodeView], step: int, max_staleness: int) -> None:
    for episode in episodes:
        version = episode._record.oldest_version
        if episode.dropped or version is None or episode._record.is_given:
            continue
        if not 0 <= step - 1 - version <= max_staleness:
            raise StepRefused(
                f"Step {step} was given an episode that the weights of step {version} sampled, and "
                f"algorithm.max_staleness is {max_staleness}. Sample it again, raise max_staleness, or train on it "
                "with loss='cross_entropy'."
            )


def check_scorable(episodes: Sequence[EpisodeView], can_score: bool) -> None:
    may_have_reward = (e.reward is not None or (can_score and not e._record.is_given) for e in episodes)
    if episodes and not any(may_have_reward):
        raise StepRefused(
            "None of these episodes has a reward, so the algorithm would learn nothing. Add `rewards` to the "
            "config, set each episode's `reward`, pass `advantages`, or train with loss='cross_entropy'."
        )


def lacks_baselines(given: Given, advantage: Any) -> str | None:
    """A warning, since one step of a loop may rightly be like this."""
    if advantage not in COMPARING or set(map(len, given.groups())) != {1}:
        return None
    return (
        "train() got groups of one episode, which have no baseline, so their advantages are 0. Pass the "
        "episodes to compare as one group, as in [[a, b]], or pass `advantages`, or loss='cross_entropy'."
    )
