"""From a batch's scores to rewards and advantages, in float64.

An estimator takes either `rewards` and `groups`, with an entry for each scored episode of the batch, or one episode's
`token_rewards`. It returns an advantage for each entry.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from baton.types import Episode


def weighted_rewards(episodes: Sequence[Episode], weights: Mapping[str, float]) -> np.ndarray:
    """The weighted sum of an episode's scores, or NaN. An environment's or agent's own score has weight 1."""
    rewards = np.full(len(episodes), np.nan)
    for i, episode in enumerate(episodes):
        terms = [score * weights.get(name, 1.0) for name, score in episode.scores.items() if score is not None]
        if episode.given_reward is not None:
            rewards[i] = episode.given_reward
        elif terms and episode.error is None:
            rewards[i] = sum(terms)
        elif episode.error_reward is not None:
            rewards[i] = episode.error_reward
    return rewards


def overlong_penalty(used: np.ndarray, share: float) -> np.ndarray:
    """DAPO (Yu et al. 2025, equation 13): 0 until the last `share` of the budget is `used`, then falling to -1."""
    return np.clip((1 - share - used) / share, -1, 0) if share else np.zeros(len(used))


def scored_groups(rewards: np.ndarray, groups: Sequence[int] | np.ndarray) -> list[list[int]]:
    """The indices of each group's scored episodes. Only the group id decides who belongs together."""
    members = defaultdict(list)
    for i in np.flatnonzero(~np.isnan(rewards)).tolist():
        members[groups[i]].append(i)
    return list(members.values())


def group_normalized(rewards: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """GRPO (Shao et al. 2024, section 4.1.2)."""
    return _by_group(rewards, groups, lambda group: (group - group.mean()) / (group.std(ddof=1) + 1e-4))


def group_centered(rewards: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Dr. GRPO (Liu et al. 2025)."""
    return _by_group(rewards, groups, lambda group: group - group.mean())


def leave_one_out(rewards: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """RLOO (Ahmadian et al. 2024): the baseline is the mean of the group's other episodes."""
    return _by_group(rewards, groups, lambda group: group - (group.sum() - group) / (len(group) - 1))


def returns(token_rewards: np.ndarray, gamma: float) -> np.ndarray:
    """REINFORCE++ (Hu 2025): the reward still to come."""
    return _discounted(token_rewards, gamma)


def gae(token_rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Schulman et al. 2016, equation 16. A token's value is that of the state before it; after the last it is 0."""
    return _discounted(token_rewards + gamma * np.append(values[1:], 0) - values, gamma * lam)


def _by_group(rewards: np.ndarray, groups: np.ndarray, estimate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A group whose rewards are all equal gets exactly 0."""
    advantages = np.zeros(len(rewards))
    for members in scored_groups(rewards, groups):
        if np.ptp(group := rewards[members].astype(np.float64)):
            advantages[members] = estimate(group)
    return advantages


def _discounted(terms: np.ndarray, factor: float) -> np.ndarray:
    return np.array(list(accumulate(terms[::-1].tolist(), lambda later, term: term + factor * later))[::-1])
