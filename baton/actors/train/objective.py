"""What one step minimises on one rank, and the statistics that are gathered on the way."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.actors.train.batching.rank_batch import Microbatch
from baton.actors.train.parallel.sharding import all_reduce
from baton.actors.train.policy import TokenOutputs
from baton.algorithms import losses
from baton.algorithms.parts import Algorithm
from baton.types import Metrics


@dataclass
class Objective:
    """Each tensor has an entry for every sampled token of the rank's share."""

    algorithm: Algorithm
    kl_coef: float
    weights: Tensor  # from the normaliser
    advantages: Tensor
    sampler_logprobs: Tensor
    fresh: Tensor  # sampled by the very weights that are being trained
    old_logprobs: Tensor
    reference_logprobs: Tensor | None

    def __post_init__(self) -> None:
        self._tally: dict[str, Tensor] = defaultdict(lambda: self.weights.new_zeros(()))

    def loss(self, piece: Microbatch, moved: bool, scores: TokenOutputs) -> Tensor:
        """A micro-batch's term of the loss. Until the weights have `moved`, its log-probs are the old ones too."""
        algorithm, settings, at, logprobs = self.algorithm, self.algorithm.settings, piece.at, scores.logprobs
        if not len(at):
            return logprobs.sum() * 0
        if not moved:
            self.old_logprobs[at] = logprobs.detach()
        old = self.old_logprobs[at]
        given = {"old_logprobs": old, "advantages": self.advantages[at], "sequences": piece.sequences}
        loss = algorithm.loss(logprobs=logprobs, **given)
        if settings.max_correction is not None:
            loss = loss * self._correction(at)
        if self.reference_logprobs is not None and self.kl_coef and settings.kl_in == "loss":
            loss = loss + self.kl_coef * algorithm.kl(logprobs=logprobs, reference_logprobs=self.reference_logprobs[at])
        if scores.entropy is not None:
            loss = loss - settings.entropy_coef * scores.entropy
        total = (loss * self.weights[at]).sum()

        self._tally["loss"] += total.detach()
        self._tally["tokens"] += len(at)
        if moved:
            self._tally["step_kl"] += losses.k3(old, logprobs.detach()).sum()
            probe = logprobs.detach().requires_grad_()
            (slope,) = torch.autograd.grad(algorithm.loss(logprobs=probe, **given).sum(), probe)
            self._tally["clipped"] += ((slope == 0) & (given["advantages"] != 0)).sum()
        return total

    def take_tally(self) -> Metrics:
        """Collective. For the update that has just been made."""
        sums = [self._tally.pop(name, self.weights.new_zeros(())) for name in ("loss", "tokens", "step_kl", "clipped")]
        loss, tokens, step_kl, clipped = all_reduce(torch.stack(sums)).tolist()
        return {"loss": loss, "step_kl": step_kl / max(tokens, 1), "clipped": clipped / max(tokens, 1)}

    def comparison(self) -> Metrics:
        """Collective. How the weights from before the step stand to the sampler and to the reference."""
        old, cap = self.old_logprobs, self.algorithm.settings.max_correction
        error = (old - self.sampler_logprobs).abs()
        metrics = {"entropy": _mean(-old)}
        for prefix, chosen in (("", self.fresh), ("stale_", ~self.fresh)):
            largest = torch.cat([error[chosen], error.new_zeros(1)]).max()
            metrics[f"logprob_error/{prefix}max"] = all_reduce(largest, "MAX").item()
            metrics[f"logprob_error/{prefix}mean"] = _mean(error[chosen])
        metrics["correction/clipped"] = 0.0 if cap is None else _mean(self._correction(slice(None)) >= cap)
        if self.reference_logprobs is not None:
            metrics["kl"] = _mean(self.algorithm.kl(logprobs=old, reference_logprobs=self.reference_logprobs))
        return metrics

    def _correction(self, at: Tensor | slice) -> Tensor:
        cap = self.algorithm.settings.max_correction
        return losses.sampler_correction(self.old_logprobs[at], self.sampler_logprobs[at], self.fresh[at], cap)


def _mean(values: Tensor) -> float:
    values = values.double()
    total, count = all_reduce(torch.stack([values.sum(), values.new_tensor(len(values))])).tolist()
    return total / max(count, 1)
