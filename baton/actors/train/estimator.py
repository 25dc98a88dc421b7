"""The passes that come before an update, and have no gradient: old log-probs, frozen models' log-probs and values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from baton.actors.train.backends.interface import Backend
from baton.actors.train.batching.rank_batch import Fetch, Microbatch, RankBatch
from baton.actors.train.credit import Estimates
from baton.actors.train.critic import Critic
from baton.actors.train.memory.retry import MicrobatchLimit
from baton.actors.train.models import LogprobModel, Models
from baton.actors.train.plan import StepPlan
from baton.actors.train.policy import Distribution
from baton.config.schema import Config
from baton.types import Episode


class Estimator:
    """Packs a rank's part of a batch for the models that will read it, and puts it through them. It is collective."""

    def __init__(
        self, config: Config, backend: Backend, models: Models, critic: Critic | None, limit: MicrobatchLimit
    ) -> None:
        self.as_sampled = Distribution(config.rollout.temperature, truncated=True)
        self._needs_reference = config.algorithm.resolved().needs_reference
        self._backend = backend
        self._models = models
        self._critic = critic
        self._limit = limit

    def distribution(self, plan: StepPlan) -> Distribution:
        return self.as_sampled if plan.loss.is_policy_gradient else Distribution()

    def frozen_models(self, plan: StepPlan) -> dict[str, LogprobModel]:
        """Those that the step needs."""
        models = {}
        if self._needs_reference or "reference_logprobs" in plan.loss.asks_for:
            models["reference"] = self._models.reference
        if plan.credit.teacher_coef or "teacher_logprobs" in plan.loss.asks_for:
            models["teacher"] = self._models.teacher
        return models

    def distribute(
        self,
        episodes: Sequence[Episode],
        minibatches: list[list[int]],
        fetch: Fetch,
        models: Sequence[LogprobModel],
        early: Sequence[list[int]] = (),
    ) -> RankBatch:
        """This rank's part of the batch, which is packed if all the `models` that will read it support that."""
        budget = self._limit.tokens if all(model.policy.supports_packing for model in models) else 0

        def regime(length: int) -> tuple[int, ...]:
            return tuple(model.policy.rope.regime(length) for model in models)

        data = self._backend.policy.mesh.data
        can_carry = self._backend.carries_trunks and all(model.policy.path.carries_prefixes for model in models)
        with_trunks = can_carry and self._limit.allows_trunks
        return RankBatch(episodes, minibatches, fetch, budget, self._backend.device, regime, data, early, with_trunks)

    def estimate(self, plan: StepPlan, batch: RankBatch, frozen: dict[str, LogprobModel]) -> Estimates:
        distribution = self.distribution(plan)
        first_minibatch = 1 if plan.first_update_gives_old_logprobs else 0
        count_experts = self._models.routing.counter()

        def before_updates() -> list[Microbatch]:
            microbatches = batch.remaining(first_minibatch)
            count_experts(each.pack for each in microbatches)
            return microbatches

        old_logprobs = self.logprobs(self._models.policy, batch, distribution, before_updates)
        found = {name: self.logprobs(model, batch, distribution, batch.remaining) for name, model in frozen.items()}
        values = None
        if self._critic and plan.credit.needs_values:
            values = self._limit.retrying(self._critic.policy, batch, partial(batch.evaluate, self._critic.values))
        return Estimates(old_logprobs, found.get("reference"), found.get("teacher"), values)

    def logprobs(
        self, model: LogprobModel, batch: RankBatch, distribution: Distribution, choose: Callable[[], list[Microbatch]]
    ) -> Tensor:
        """`choose` is called for each try, because running out of memory changes the batch's micro-batches."""
        with model.weights_in_place():
            return self._limit.retrying(model.policy, batch, lambda: model.logprobs(batch, distribution, choose()))

    def logprobs_to_compare(self, plan: StepPlan, batch: RankBatch, estimates: Estimates) -> tuple[Tensor, Tensor]:
        """The policy's log-probs as the sampler defines them, and a mask of the sampled tokens for which they hold.

        A step that trains under another distribution spends one more pass on them, over its first micro-batch.
        """
        if plan.loss.is_policy_gradient or not batch.total(batch.sampled.sum()):
            return estimates.old_logprobs, batch.sampled
        if self.as_sampled.temperature == 1 and not batch.total(batch.kept_sizes().sum().long()):
            return estimates.old_logprobs, batch.sampled
        logprobs = self.logprobs(self._models.policy, batch, self.as_sampled, lambda: batch.microbatches()[:1])
        tokens = batch.microbatches()[0].tokens
        return logprobs, batch.sampled & torch.zeros_like(batch.sampled).index_fill(0, tokens, True)
