"""Per-token losses. Every tensor is [tokens]. The caller sums them and divides by the whole batch's token count."""

import torch
from torch import Tensor


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's clipped surrogate (Schulman et al. 2017, equation 7), negated to be minimised."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def sampler_correction(old_logprobs: Tensor, sampler_logprobs: Tensor, fresh: Tensor, cap: float) -> Tensor:
    """The truncated importance weight from the policy that sampled a token to the one that trains on it.

    A fresh token's is exactly 1 where the gap is only float32 rounding. That rounding depends on how requests happened
    to be batched, and would otherwise make two runs of the same episodes drift apart.
    """
    gap = (old_logprobs - sampler_logprobs).detach()
    return gap.masked_fill(fresh & (gap.abs() < 1e-3), 0).exp().clamp(max=cap)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference) (Shao et al. 2024, equation 4), bounded to stay finite."""
    gap = (reference_logprobs - logprobs).clamp(max=20)
    return gap.expm1() - gap
