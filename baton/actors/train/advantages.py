"""From a batch's scores to rewards and advantages, in float64. NaN stands for an unscored episode."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from baton.types import Episode


def weighted_rewards(episodes: Sequence[Episode], weights: Mapping[str, float]) -> np.ndarray:
    """The weighted sum of the scores that an episode has. An environment's or agent's own score has weight 1."""
    rewards = np.full(len(episodes), np.nan)
    for i, episode in enumerate(episodes):
        terms = [score * weights.get(name, 1.0) for name, score in episode.scores.items() if score is not None]
        if terms and episode.error is None:
            rewards[i] = sum(terms)
    return rewards


def scored_groups(rewards: np.ndarray, groups: Sequence[int]) -> list[list[int]]:
    """The indices of each group's scored episodes. Only the group id decides who belongs together."""
    members = defaultdict(list)
    for i in np.flatnonzero(~np.isnan(rewards)).tolist():
        members[groups[i]].append(i)
    return list(members.values())


def group_advantages(rewards: np.ndarray, groups: Sequence[int]) -> np.ndarray:
    """GRPO (Shao et al. 2024, section 4.1.2): (reward - group mean) / (group sample standard deviation + 1e-4).

    An unscored episode gets 0 and is no part of the baseline. A group whose rewards are all equal gets exactly 0.
    """
    advantages = np.zeros(len(rewards))
    for members in scored_groups(rewards, groups):
        group = rewards[members].astype(np.float64)
        if group.min() < group.max():
            advantages[members] = (group - group.mean()) / (group.std(ddof=1) + 1e-4)
    return advantages
