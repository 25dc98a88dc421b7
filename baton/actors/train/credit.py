"""Credit assignment: which of a step's episodes can be trained, and the advantage of each of their tokens."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from baton.actors.train.batching.rank_batch import RankBatch, as_float64
from baton.actors.train.parallel.collectives import refusing_together
from baton.algorithms.parts import Algorithm
from baton.types import Episode


@dataclass
class Estimates:
    """What the models say about a RankBatch's tokens before the step's first update. None is not needed."""

    old_logprobs: Tensor  # the policy's. The first update fills in its own, unless the credit needs them earlier.
    reference_logprobs: Tensor | None
    teacher_logprobs: Tensor | None
    values: Tensor | None


@dataclass
class Advantages:
    by_token: np.ndarray  # for this rank's tokens
    by_episode: np.ndarray  # for the whole batch, as it is reported
    returns: np.ndarray | None = None  # the value model's targets


class Credit(ABC):
    """Where one step's advantages come from. The arrays have an entry for each episode of the whole batch."""

    trainable: np.ndarray  # whether it counts in the loss
    zero_advantage: np.ndarray  # whether its advantage is known to be 0 before any model has run
    teacher_coef = 0.0  # the weight of the reverse KL to the teacher, which the objective subtracts from the advantage
    needs_old_logprobs = False
    needs_values = False
    needs_whole_batch = False  # so that a group's advantages are not known when it finishes

    @abstractmethod
    def assign(self, batch: RankBatch, estimates: Estimates) -> Advantages:
        """Collective."""


class GivenCredit(Credit):
    """Advantages that the user's step gave, which are used as they are."""

    def __init__(self, advantages: list[np.ndarray], usable: np.ndarray) -> None:
        self._advantages = advantages
        self.trainable = usable
        self.zero_advantage = np.array([not entry.any() for entry in advantages], bool)

    def assign(self, batch: RankBatch, estimates: Estimates) -> Advantages:
        means = [entry.mean() if entry.size else 0.0 for entry in self._advantages]
        return Advantages(batch.per_token(self._advantages), np.where(self.trainable, means, 0.0))


class NoCredit(Credit):
    """For a supervised loss, which uses no advantages."""

    def __init__(self, usable: np.ndarray) -> None:
        self.trainable = usable
        self.zero_advantage = np.zeros(len(usable), bool)  # every episode has a gradient

    def assign(self, batch: RankBatch, estimates: Estimates) -> Advantages:
        zeros = np.zeros(len(self.trainable))
        return Advantages(batch.per_token(zeros), zeros)


class RewardCredit(Credit):
    """The config's estimator, applied after the KL penalty to rewards that already have the length penalty.

    An unscored episode is no part of any baseline. It is trained only if there is a teacher to learn from.
    """

    def __init__(
        self, algorithm: Algorithm, episodes: Sequence[Episode], rewards: np.ndarray, usable: np.ndarray, kl_coef: float
    ) -> None:
        settings = algorithm.settings
        self._algorithm = algorithm
        self._kl_coef = kl_coef
        self._groups = np.array([episode.group for episode in episodes])
        self._lengths = np.array([episode.sampled_tokens for episode in episodes])
        self._rewards = rewards.copy()
        self._rewards[[episode.dropped is not None for episode in episodes]] = np.nan
        self._rewarded = usable & ~np.isnan(self._rewards)
        self._by_episode = self._compare_episodes(self._rewards)
        self._final_without_models = not (algorithm.per_token or algorithm.kl_in_reward or settings.whiten)

        self.teacher_coef = settings.teacher_coef
        self.needs_old_logprobs = algorithm.kl_in_reward
        self.needs_values = algorithm.needs_values
        self.needs_whole_batch = settings.whiten or algorithm.needs_values
        self.trainable = usable if self.teacher_coef else self._rewarded
        self.zero_advantage = (self._by_episode == 0) & (self._final_without_models and not self.teacher_coef)

    def assign(self, batch: RankBatch, estimates: Estimates) -> Advantages:
        if self._final_without_models:
            return Advantages(batch.per_token(self._by_episode), self._by_episode)
        device = estimates.old_logprobs.device
        zeros = np.zeros(len(estimates.old_logprobs))
        values = zeros if estimates.values is None else as_float64(estimates.values)
        with refusing_together(device):
            penalties = self._kl_penalties(estimates) if self._algorithm.kl_in_reward else zeros
        if self._algorithm.per_token:
            with refusing_together(device):
                by_token = self._estimate_tokens(batch, penalties, values)
        elif self._algorithm.kl_in_reward:
            # The KL of an episode that is left out of the loss is not computed, so it cannot be part of a baseline.
            penalised = np.where(self._rewarded, self._rewards - batch.episode_sums(penalties), np.nan)
            with refusing_together(device):
                by_token = batch.per_token(self._compare_episodes(penalised))
        else:
            by_token = batch.per_token(self._by_episode)

        rewarded = batch.per_token(self._rewarded)
        by_token = np.where(rewarded, by_token, 0.0)
        returns = by_token + values
        if self._algorithm.settings.whiten:
            mean, variance = batch.moments(by_token[rewarded])
            by_token = np.where(rewarded, (by_token - mean) / math.sqrt(variance + 1e-8), 0.0)
        return Advantages(by_token, batch.episode_means(by_token), returns)

    def _kl_penalties(self, estimates: Estimates) -> np.ndarray:
        kl = self._algorithm.kl(logprobs=estimates.old_logprobs, reference_logprobs=estimates.reference_logprobs)
        return self._kl_coef * as_float64(kl)

    def _compare_episodes(self, rewards: np.ndarray) -> np.ndarray:
        """An advantage for each episode, from an estimator that compares whole episodes. An unscored one gets 0."""
        advantages = np.zeros(len(rewards))
        scored = ~np.isnan(rewards)
        if scored.any() and not self._algorithm.per_token:
            advantages[scored] = self._algorithm.advantage(
                rewards=rewards[scored], groups=self._groups[scored], lengths=self._lengths[scored]
            )
        return advantages

    def _estimate_tokens(self, batch: RankBatch, penalties: np.ndarray, values: np.ndarray) -> np.ndarray:
        """An advantage for each token, from a per-token estimator. An episode's reward comes with its last token."""
        token_rewards = -penalties
        token_rewards[np.cumsum(batch.lengths) - 1] += np.nan_to_num(self._rewards)[batch.indices]
        episodes = zip(batch.split(token_rewards), batch.split(values))
        return np.concatenate([[], *(self._algorithm.advantage(token_rewards=r, values=v) for r, v in episodes)])
