"""The part of a run's metrics that shows a collapse, and the statistics that tell a change from noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

STRETCH = 20  # steps, in the longest window over which anything is averaged
_FIRST_STEPS = 5
_NEARLY_AS_GOOD = 0.96
_RECENT_STEPS = 4 * STRETCH


@dataclass(frozen=True)
class Reading:
    """One step. Its reward and entropy are those of the weights from before its update. What it lacks is NaN."""

    step: int
    reward: float
    reward_std: float
    pass_reward: float  # the mean reward if every episode had just passed
    groups: float
    flat_share: float
    entropy: float
    grad_norm: float
    lr: float
    logprob_error: float
    stale_logprob_error: float

    @property
    def is_scored(self) -> bool:
        return math.isfinite(self.reward)

    @classmethod
    def of(cls, line: dict[str, Any], group_size: int, pass_reward: float) -> Reading:
        """From a line of metrics.jsonl, in which null stands for a value that is not finite."""

        def value(name: str, default: float = math.nan) -> float:
            found = line.get(name, default)
            return math.nan if found is None else found

        scored = value("episodes/count", 0) - value("episodes/unscored", 0)
        groups = min(scored / group_size, value("groups/scored", math.inf))  # a user's step may sample larger ones
        return cls(
            step=int(line["step"]),
            reward=value("reward/mean"),
            reward_std=value("reward/std", 0),
            pass_reward=pass_reward,
            groups=max(groups, 1),
            flat_share=value("groups/flat"),
            entropy=value("entropy"),
            grad_norm=value("grad_norm", 0),
            lr=value("lr", 0),
            logprob_error=value("logprob_error/mean"),
            stale_logprob_error=value("logprob_error/stale_mean"),
        )


class History:
    """A run's first steps, its latest ones, and the stretch in which its reward was highest."""

    def __init__(self) -> None:
        self.first: list[Reading] = []
        self.recent: list[Reading] = []
        self.scored: list[Reading] = []  # the latest that have a reward
        self.best: list[Reading] = []

    def add(self, reading: Reading) -> None:
        self.first = [*self.first, reading][:_FIRST_STEPS]
        self.recent = [*self.recent, reading][-_RECENT_STEPS:]
        if reading.is_scored:
            self.scored = [*self.scored, reading][-_RECENT_STEPS:]
            stretch = self.scored[-STRETCH:]
            if len(self.best) < STRETCH or mean_reward(stretch) > mean_reward(self.best):
                self.best = stretch


def positive(readings: Sequence[Reading], name: str) -> list[float]:
    """The values that say something. A gradient or a log-prob error of 0 means that there was nothing to measure."""
    return [value for reading in readings if 0 < (value := getattr(reading, name)) < math.inf]


def mean_reward(readings: Sequence[Reading]) -> float:
    return fmean([reading.reward for reading in readings])


def reward_std(readings: Sequence[Reading]) -> float:
    """Over all the episodes of these steps."""
    mean = mean_reward(readings)
    return math.hypot(*(x for each in readings for x in (each.reward_std, each.reward - mean))) / len(readings) ** 0.5


def rise(before: Sequence[Reading], after: Sequence[Reading]) -> float:
    """By how many standard errors the mean reward has risen.

    The noise is the larger of two estimates: that of drawing this many groups, as if each were one sample, and how
    much the reward moved from one step to the next before.
    """
    both = [*before, *after]
    of_sampling = reward_std(both) / math.sqrt(fmean([reading.groups for reading in both]))
    moves = [later.reward - earlier.reward for earlier, later in pairwise(before)]
    between_steps = math.hypot(*moves) / math.sqrt(2 * max(len(moves), 1))
    error = max(of_sampling, between_steps) * math.sqrt(1 / len(before) + 1 / len(after))
    return (mean_reward(after) - mean_reward(before)) / error if error else 0.0


def starts_of_fall(readings: Sequence[Reading]) -> list[int]:
    """Where in the last stretch the lower rewards begin: the likeliest index, and any that fit nearly as well."""

    def contrast(index: int) -> float:
        fall = mean_reward(readings[:index]) - mean_reward(readings[index:])
        return fall * math.sqrt(index * (len(readings) - index))

    best, *others = sorted(range(max(1, len(readings) - STRETCH), len(readings)), key=contrast, reverse=True)
    return [best, *(index for index in others if contrast(index) > _NEARLY_AS_GOOD * contrast(best))]
