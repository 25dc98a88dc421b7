"""Per-token losses and KL estimates, to be minimised. Every tensor is [tokens].

`old_logprobs` are the trainer's own, from before the step. `sequences` numbers each token's sequence from 0, and a
sequence is never split between calls. The caller weights the tokens by a normaliser, and sums them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_RATIO = 20  # keeps exponentials finite


def clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """PPO's clipped surrogate (Schulman et al. 2017, equation 7)."""
    ratio = (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    return -(ratio * advantages).minimum(ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def sequence_clipped(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, sequences: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """GSPO (Zheng et al. 2025) in its per-token form: every token's ratio is its sequence's geometric mean."""
    log_ratio = _totals(logprobs - old_logprobs, sequences) / sequences.bincount()[sequences]
    return clipped(logprobs, (logprobs - log_ratio).detach(), advantages, clip_low, clip_high)


def whole_clipped(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, sequences: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """RLOO (Ahmadian et al. 2024): a sequence is one action, whose ratio is the product of its tokens'."""
    log_ratio = _totals(logprobs - old_logprobs, sequences)
    loss = clipped(logprobs, (logprobs - log_ratio).detach(), advantages, clip_low, clip_high)
    # Each token has its own term of the sequence's gradient, and an equal part of its value.
    return loss - loss.detach() + loss.detach() / sequences.bincount()[sequences]


def clipped_weight(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """CISPO (MiniMax 2025): the ratio is a clipped, detached weight, so no token loses its gradient."""
    return -(logprobs - old_logprobs).detach().exp().clamp(1 - clip_low, 1 + clip_high) * advantages * logprobs


def cross_entropy(logprobs: Tensor) -> Tensor:
    """The negative log-likelihood, for supervised training."""
    return -logprobs


def k1(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """This, k2 and k3 estimate KL(policy || reference) from the policy's samples (Schulman 2020)."""
    return logprobs - reference_logprobs


def k2(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    return (logprobs - reference_logprobs).square() / 2


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    gap = (reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return gap.expm1() - gap


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Half the squared error. Moving further than `clip` from the step's first estimate gains nothing."""
    bounded = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    return (values - returns).square().maximum((bounded - returns).square()) / 2


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, on_policy: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, from the policy that sampled a token to the one that trains on it.

    An on-policy token's weight is exactly 1 where the gap is only float32 rounding. That rounding depends on how
    requests happened to be batched, and would otherwise make two runs of the same episodes drift apart.
    """
    gap = (old_logprobs - sampler_logprobs).detach()
    return gap.masked_fill(on_policy & (gap.abs() < 1e-3), 0).exp().clamp(max=cap)


def _totals(terms: Tensor, sequences: Tensor) -> Tensor:
    """For each token, the sum over its sequence."""
    return terms.new_zeros(len(terms)).index_add(0, sequences, terms)[sequences]
