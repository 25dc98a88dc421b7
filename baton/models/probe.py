"""Proving a fast path."""

from typing import Any

import torch


def agrees(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a fast path's log-probs are the plain path's, to the rounding of `dtype`."""
    error = (found.float() - expected.float()).abs().mean().item()
    return error < (1e-4 if dtype == torch.float32 else 0.2)


def probe_tokens(model: Any, count: int) -> list[int]:
    vocabulary = min(model.config.get_text_config().vocab_size, 2000)
    return torch.randint(vocabulary // 4, vocabulary, (count,), generator=torch.Generator().manual_seed(0)).tolist()
