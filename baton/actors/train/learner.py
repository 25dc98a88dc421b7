"""One training step on one rank: from the whole batch's scores to the updates from this rank's share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.actors.train import lora
from baton.actors.train.backends.interface import Backend
from baton.actors.train.batching.packing import Pack
from baton.actors.train.batching.rank_batch import Fetch, RankBatch
from baton.actors.train.critic import Critic
from baton.actors.train.objective import Objective
from baton.actors.train.parallel.sharding import all_reduce, load_policy, place
from baton.actors.train.policy import Policy
from baton.algorithms.advantages import overlong_penalty, scored_groups, weighted_rewards
from baton.algorithms.parts import Algorithm
from baton.config.schema import Config
from baton.errors import BatonError
from baton.rewards.calling import reward_weights
from baton.types import Episode, Metrics, StepResult


class Learner:
    def __init__(self, config: Config, backend: Backend) -> None:
        self._algorithm, self._backend, self._weights = Algorithm(config), backend, reward_weights(config.rewards)
        self._settings = self._algorithm.settings
        self._budget = config.train.max_tokens_per_microbatch if backend.policy.takes_trees else 0
        self._kl_factor = torch.ones((), dtype=torch.float64)  # by which kl_target has changed kl_coef
        self.updating = False  # the weights are partway between two steps
        self._reference: Policy | None = None
        if self._settings.needs_reference and not config.lora.rank:
            self._reference = place(load_policy(config).requires_grad_(False), backend.device, backend.dtype)
        self._critic = Critic(config, backend.device) if self._algorithm.needs_values else None
        if self._critic:
            self._critic.before_pass = lambda: backend.before_pass()

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a checkpoint holds. Loading one fills these in."""
        critic = {f"value/{name}": tensor for name, tensor in self._critic.tensors().items()} if self._critic else {}
        return self._backend.tensors() | critic | ({"kl_factor": self._kl_factor} if self._settings.kl_target else {})

    def step(self, step: int, episodes: Sequence[Episode], fetch: Fetch) -> StepResult:
        _check_order(episodes)
        algorithm, settings = self._algorithm, self._settings
        kl_coef = settings.kl_coef * self._kl_factor.item()
        lengths = np.array([episode.sampled_tokens for episode in episodes])
        rewards = weighted_rewards(episodes, self._weights)
        shaped = rewards + overlong_penalty(lengths, algorithm.max_tokens, settings.overlong_share)
        shaped[[episode.dropped is not None for episode in episodes]] = np.nan
        advantages = self._episode_advantages(episodes, shaped)

        counted = np.array([i for i, episode in enumerate(episodes) if self._counts(episode, shaped[i])], np.int64)
        weights, trained = self._plan_updates(counted, lengths, advantages)
        # With none left, one still goes through, so that sampler and trainer are compared on every step.
        shown = trained if any(trained) else [np.flatnonzero(lengths)[:1].tolist()]
        share = RankBatch(episodes, shown, fetch, self._budget, self._backend.device)

        # The first update finds its own old log-probs, unless they are needed before it.
        old = share.evaluate(self._logprobs, first=int(any(trained) and not algorithm.kl_in_reward))
        reference = share.evaluate(self._reference_logprobs) if settings.needs_reference else None
        values = _array(share.evaluate(self._critic.values) if self._critic else torch.zeros_like(old))
        costs = np.zeros(len(old))
        if algorithm.kl_in_reward:
            costs = kl_coef * _array(algorithm.kl(logprobs=old, reference_logprobs=reference))
        if algorithm.per_token:
            by_token = self._token_advantages(share, np.nan_to_num(shaped), costs, values)
        elif algorithm.kl_in_reward:
            known = np.isin(np.arange(len(episodes)), counted)  # a masked episode's KL is not, so it is no baseline
            penalised = np.where(known, shaped - share.sums(costs, len(episodes)), np.nan)
            by_token = share.spread(self._episode_advantages(episodes, penalised))
        else:
            by_token = share.spread(advantages)
        returns = by_token + values
        if settings.whiten:
            mean, variance = share.moments(by_token)
            by_token = (by_token - mean) / math.sqrt(variance + 1e-8)
        if algorithm.per_token or algorithm.kl_in_reward or settings.whiten:
            advantages = share.sums(by_token, len(episodes)) / np.maximum(lengths, 1) * any(trained)

        columns = share.tensor(share.spread(weights)), share.tensor(by_token), share.sampler_logprobs
        objective = Objective(algorithm, kl_coef, *columns, share.versions == step - 1, old, reference)
        metrics = self._update(objective, share, trained, step) | objective.comparison()
        if self._critic and any(trained):
            metrics |= self._critic.fit(share, values, returns, step)
        if settings.kl_target:
            metrics["kl_coef"] = kl_coef
            self._adapt_kl_coef(metrics["kl"] / settings.kl_target)
        if not all(model.weights_are_finite() for model in (self._backend, self._critic) if model):
            raise BatonError(
                f"Step {step} made weights that are not finite. They were not sent, saved or exported. Lower train.lr "
                "or train.weight_decay and run again, which goes on from the last checkpoint."
            )
        self.updating = False
        metrics |= self._sizes(share, episodes, rewards) | {"tokens/in_loss": int(lengths[counted].sum())}
        return StepResult(metrics, [None if math.isnan(r) else r for r in rewards.tolist()], advantages.tolist())

    def _plan_updates(
        self, counted: np.ndarray, lengths: np.ndarray, advantages: np.ndarray
    ) -> tuple[np.ndarray, list[list[int]]]:
        """Each episode's weight in the loss, and each update's episodes. One with no gradient skips the model."""
        weights, trained = np.zeros(len(lengths)), []
        for part in filter(len, np.array_split(counted, self._settings.minibatches)):
            weights[part] = self._algorithm.normalizer(lengths=lengths[part])
            trained.append([i for i in part.tolist() if advantages[i] or not self._algorithm.may_skip])
        return weights, trained

    def _adapt_kl_coef(self, kl_over_target: float) -> None:
        """Ziegler et al. 2019, section 2.2."""
        if math.isfinite(kl_over_target):
            self._kl_factor *= 1 + 0.1 * np.clip(kl_over_target - 1, -0.2, 0.2)

    def _counts(self, episode: Episode, reward: float) -> bool:
        masked = self._settings.mask_truncated and episode.finish_reason == "length"
        return episode.sampled_tokens > 0 and not math.isnan(reward) and not masked

    def _episode_advantages(self, episodes: Sequence[Episode], rewards: np.ndarray) -> np.ndarray:
        """An unscored episode gets 0, and is no part of any baseline."""
        advantages, scored = np.zeros(len(episodes)), ~np.isnan(rewards)
        if scored.any() and not self._algorithm.per_token:
            groups, lengths = np.array([(episode.group, episode.sampled_tokens) for episode in episodes])[scored].T
            advantages[scored] = self._algorithm.advantage(rewards=rewards[scored], groups=groups, lengths=lengths)
        return advantages

    def _token_advantages(
        self, share: RankBatch, rewards: np.ndarray, costs: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """An episode's reward comes with its last token."""
        token_rewards = -costs
        token_rewards[np.cumsum(share.lengths) - 1] += rewards[share.places]
        episodes = zip(share.split(token_rewards), share.split(values))
        return np.concatenate([[], *(self._algorithm.advantage(token_rewards=r, values=v) for r, v in episodes)])

    def _update(self, objective: Objective, share: RankBatch, trained: list[list[int]], step: int) -> Metrics:
        """The mean over the step's updates of what each reports.

        An update's passes show how far the earlier ones have moved the policy, so a single update has no `step_kl`.
        """
        updates: list[Metrics] = []
        tally: Metrics = {}
        limit = self._settings.max_step_kl or math.inf

        def near_enough() -> bool:
            tally.update(objective.take_tally())
            return not tally["step_kl"] > limit

        minibatches = share.minibatches if any(trained) else [[]] * len(trained)
        for number, pieces in enumerate(minibatches * self._settings.epochs):
            microbatches = [(piece.pack, partial(objective.loss, piece, number > 0)) for piece in pieces]
            reported = self._backend.update(microbatches, step, number, near_enough)
            if tally["step_kl"] > limit:
                break
            updates.append(reported | tally)
            self.updating = True
        metrics = {"loss": 0.0, "grad_norm": 0.0, "lr": 0.0, "clipped": 0.0}
        for name in dict.fromkeys(name for update in updates for name in update):
            metrics[name] = float(np.mean([update[name] for update in updates if name in update]))
        metrics.pop("step_kl", None)
        if any(trained) and len(minibatches) * self._settings.epochs > 1:
            metrics["step_kl"] = tally["step_kl"]
        skipped = not updates or not math.isfinite(metrics["grad_norm"])
        return metrics | {"updates": len(updates), "update/skipped": float(skipped)}

    def _logprobs(self, pack: Pack) -> Tensor:
        self._backend.before_pass()
        with self._backend.precision():
            return self._backend.policy(pack).logprobs

    def _reference_logprobs(self, pack: Pack) -> Tensor:
        if self._reference is None:  # with LoRA, it is the policy without its adapters
            with lora.switched_off(self._backend.policy):
                return self._logprobs(pack)
        self._backend.before_pass()
        return self._reference(pack).logprobs

    def _sizes(self, share: RankBatch, episodes: Sequence[Episode], rewards: np.ndarray) -> Metrics:
        flat = [np.ptp(rewards[members]) == 0 for members in scored_groups(rewards, [e.group for e in episodes])]
        packed, unpacked = all_reduce(
            torch.tensor([share.packed, share.unpacked], device=self._backend.device)
        ).tolist()
        return {
            "groups/flat": float(np.mean(flat)) if flat else 1.0,
            "groups/dropped": len({episode.group for episode in episodes if episode.dropped}),
            "tokens/packed": packed,
            "tokens/unpacked": unpacked,
            "microbatches": sum(map(len, share.minibatches)),
        }


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.double().cpu().numpy()


def _check_order(episodes: Sequence[Episode]) -> None:
    keys = [(episode.group, episode.index) for episode in episodes]
    if keys != sorted(set(keys)):
        raise ValueError("A batch must list each group whole and in order (AAAA BBBB), and no episode twice.")
