"""From an episode's scores to its reward, with the weights of its own task."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from baton.algorithms.advantages import weighted_rewards
from baton.config.schema import Config
from baton.rewards.calling import reward_weights
from baton.types import Episode


class RewardWeights:
    """Two tasks may weigh rewards of one name differently."""

    def __init__(self, config: Config) -> None:
        self._by_task = {name: reward_weights(view.rewards) for name, view in config.by_task().items()}

    def rewards(self, episodes: Sequence[Episode]) -> np.ndarray:
        """NaN for an episode that is unscored."""
        rewards = np.full(len(episodes), np.nan)
        for task in {episode.task for episode in episodes}:
            is_member = [episode.task == task for episode in episodes]
            rewards[is_member] = weighted_rewards(list(compress(episodes, is_member)), self._by_task.get(task, {}))
        return rewards
