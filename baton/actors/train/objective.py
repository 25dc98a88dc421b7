"""What one step minimises on one rank, and the statistics that are gathered on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from baton.actors.train.batching.rank_batch import Microbatch, RankBatch
from baton.actors.train.credit import Advantages, Estimates
from baton.actors.train.parallel.agreement import is_out_of_memory
from baton.actors.train.parallel.collectives import all_reduce, first_failure, refusing_together
from baton.actors.train.plan import StepPlan
from baton.actors.train.policy import TokenOutputs
from baton.algorithms import losses
from baton.algorithms.parts import Algorithm, Part
from baton.errors import StepRefused, one_line
from baton.support.kept_sets import MAX_KEPT
from baton.types import Metrics


class Objective:
    """The loss of one step, a micro-batch at a time. Each tensor has an entry for every token of the RankBatch."""

    def __init__(
        self,
        algorithm: Algorithm,
        plan: StepPlan,
        batch: RankBatch,
        estimates: Estimates,
        advantages: Advantages,
        step: int,
    ) -> None:
        self._algorithm = algorithm
        self._plan = plan
        self._batch = batch
        self._estimates = estimates
        self._weights = batch.tensor(batch.per_token(plan.weights))
        self._advantages = batch.tensor(advantages.by_token)
        self._on_policy = batch.sampled & (batch.versions == step - 1)  # sampled by the weights that are being trained
        self._correction_cap = algorithm.settings.max_correction if plan.loss.is_policy_gradient else None
        self._columns = {name: batch.tensor(batch.per_token(entries)) for name, entries in plan.columns.items()}
        for name in ("reference_logprobs", "teacher_logprobs"):
            if name in plan.loss.asks_for:
                self._columns[name] = getattr(estimates, name)
        self._sums: dict[str, Tensor] = defaultdict(lambda: self._weights.new_zeros(()))
        self._failure: str | None = None

    def loss(self, microbatch: Microbatch, first_update: bool, outputs: TokenOutputs) -> Tensor:
        """A micro-batch's term of the loss.

        The other ranks wait for this one in the backward pass, so a failure of the user's function is not raised here.
        It makes the term 0, and `failure` reports it once the passes are over.
        """
        if len(microbatch.tokens) and self._failure is None:
            try:
                return self._loss(microbatch, first_update, outputs)
            except StepRefused as error:
                if is_out_of_memory(error):  # the function is not at fault, and the update will be made again
                    raise
                self._failure = str(error)
        return outputs.logprobs.sum() * 0

    def failure(self) -> str | None:
        """Collective. What went wrong in the user's function on any rank."""
        return first_failure(self._failure, self._weights.device)

    def has_the_inputs_of(self, earlier: Sequence[Objective]) -> bool:
        """Whether its first tokens have the advantages and the columns that those objectives were given."""
        inputs = [[each._advantages, *(each._columns[name] for name in self._columns)] for each in (self, *earlier)]
        pairs = ((whole, torch.cat(parts)) for whole, *parts in zip(*inputs))
        return all(torch.allclose(whole[: len(used)], used, rtol=1e-6, atol=0) for whole, used in pairs)

    def carry_on_from(self, earlier: Sequence[Objective], scale: float) -> None:
        """Counts their passes as its own. Their weights were short by the factor `scale`."""
        for objective in earlier:
            self._sums["loss"] += objective._sums["loss"] * scale
            self._sums["tokens"] += objective._sums["tokens"]

    def _loss(self, microbatch: Microbatch, first_update: bool, outputs: TokenOutputs) -> Tensor:
        settings = self._algorithm.settings
        tokens = microbatch.tokens
        old_logprobs = self._estimates.old_logprobs
        if first_update:
            old_logprobs[tokens] = outputs.logprobs.detach()
        advantages = self._advantages[tokens]
        if self._plan.credit.teacher_coef:
            advantages = advantages + self.teacher_advantages(tokens)

        loss, slope = _differentiate(
            self._plan.loss,
            outputs.logprobs,
            old_logprobs=old_logprobs[tokens],
            advantages=advantages,
            sequences=microbatch.sequences,
            **{name: column[tokens] for name, column in self._columns.items()},
        )
        if self._correction_cap is not None:
            loss = loss * self._importance_weights(tokens, self._correction_cap)
        if self._plan.kl_coef and settings.kl_in == "loss":
            assert self._estimates.reference_logprobs is not None
            reference_logprobs = self._estimates.reference_logprobs[tokens]
            kl, _ = _differentiate(self._algorithm.kl, outputs.logprobs, reference_logprobs=reference_logprobs)
            loss = loss + self._plan.kl_coef * kl
        if outputs.entropy is not None:
            loss = loss - settings.entropy_coef * outputs.entropy
        total = (loss * self._weights[tokens]).sum()

        self._sums["loss"] += total.detach()
        self._sums["tokens"] += len(tokens)
        if not first_update:
            self._sums["step_kl"] += losses.k3(old_logprobs[tokens], outputs.logprobs.detach()).sum()
            self._sums["clipped"] += ((slope == 0) & (advantages != 0)).sum()
        return total

    def teacher_advantages(self, tokens: Tensor | slice = slice(None)) -> Tensor:
        """Distillation's term of the advantage: minus `teacher_coef` times the per-token reverse KL to the teacher."""
        assert self._estimates.teacher_logprobs is not None
        reverse_kl = self._estimates.old_logprobs[tokens] - self._estimates.teacher_logprobs[tokens]
        return -self._plan.credit.teacher_coef * reverse_kl

    def take_update_metrics(self) -> Metrics:
        """Collective. Describes the passes since the last call."""
        sums = [self._sums.pop(name, self._weights.new_zeros(())) for name in ("loss", "tokens", "step_kl", "clipped")]
        loss, tokens, step_kl, clipped = self._batch.total(torch.stack(sums)).tolist()
        return {"loss": loss, "step_kl": step_kl / max(tokens, 1), "clipped": clipped / max(tokens, 1)}

    def divergence_metrics(self) -> Metrics:
        """Collective. How far the weights from before the step are from the sampler, the reference and the teacher."""
        estimates = self._estimates
        old_logprobs = estimates.old_logprobs
        metrics = {"correction/clipped": 0.0}
        sizes = self._batch.kept_sizes()
        sampled = self._batch.sampled.sum()
        any_sampled, any_truncated = self._batch.total(torch.stack([sampled, sampled.new_tensor(len(sizes))])).tolist()
        if any_sampled:
            metrics["entropy"] = self._mean(-old_logprobs[self._batch.sampled])
        if any_truncated:
            metrics["kept/mean"] = self._mean(sizes)
            metrics["kept/at_limit"] = self._mean(sizes == MAX_KEPT)
        if (cap := self._correction_cap) is not None:
            metrics["correction/clipped"] = self._mean(self._importance_weights(self._batch.sampled, cap) >= cap)
        if estimates.reference_logprobs is not None:
            with refusing_together(old_logprobs.device):
                kl = self._algorithm.kl(logprobs=old_logprobs, reference_logprobs=estimates.reference_logprobs)
            metrics["kl"] = self._mean(kl)
        if estimates.teacher_logprobs is not None:
            metrics["teacher_kl"] = self._mean(old_logprobs - estimates.teacher_logprobs)
        return metrics

    def sampler_error_metrics(self, logprobs: Tensor, compared: Tensor) -> Metrics:
        """Collective. The gap between the trainer's `logprobs` and the sampler's, on the tokens marked `compared`."""
        error = (logprobs - self._batch.sampler_logprobs).abs()
        metrics = {}
        for prefix, chosen in (("", compared & self._on_policy), ("stale_", compared & ~self._on_policy)):
            largest = torch.cat([error[chosen], error.new_zeros(1)]).max()
            metrics[f"logprob_error/{prefix}max"] = all_reduce(largest, "MAX").item()
            metrics[f"logprob_error/{prefix}mean"] = self._mean(error[chosen])
        return metrics

    def _mean(self, values: Tensor) -> float:
        """Collective. The mean over the whole batch, or 0 if there are no values."""
        values = values.double()
        total, count = self._batch.total(torch.stack([values.sum(), values.new_tensor(len(values))])).tolist()
        return total / max(count, 1)

    def _importance_weights(self, tokens: Tensor, cap: float) -> Tensor:
        """A token that was given, and not sampled, has weight 1."""
        weights = losses.importance_weights(
            self._estimates.old_logprobs[tokens], self._batch.sampler_logprobs[tokens], self._on_policy[tokens], cap
        )
        return weights.where(self._batch.sampled[tokens], 1.0)


def _differentiate(part: Part, logprobs: Tensor, **inputs: Tensor) -> tuple[Tensor, Tensor]:
    """`part`'s result and its gradient with respect to `logprobs`.

    Taking the gradient here finds a function that cannot be differentiated before the real backward pass does. It is
    taken on a copy, because a gradient that reached the model's output would set off FSDP's hooks.
    """
    logprobs = logprobs.clone()
    result = part(logprobs=logprobs, **inputs)
    if not isinstance(result, Tensor) or not result.requires_grad:
        raise StepRefused(
            f"{part.key} returned a result with no gradient. Compute it from `logprobs` with torch's operations, "
            "and without detaching it."
        )
    try:
        (slope,) = torch.autograd.grad(result.sum(), logprobs, retain_graph=True)
    except Exception as error:
        raise StepRefused(f"{part.key} cannot be differentiated. {one_line(error)}") from None
    return result, slope
