"""Draws tokens so that a sample depends on its own seed alone, not on its batch or its device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor


def sample(
    logits: Tensor,
    temperatures: Sequence[float],
    rngs: Sequence[np.random.Generator],
    truncate: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> tuple[Tensor, Tensor]:
    """From logits [rows, vocabulary], the drawn ids [rows] and all log-probs [rows, vocabulary].

    This is the Gumbel-max trick, as argmax(probability / exponential noise). Unlike an inverse CDF, it seldom changes
    its pick when rounding changes the logits. It runs twice: to pick a block of the vocabulary, and then a token in
    that block. The distribution is the same, and a row needs only 2 sqrt(vocabulary) random numbers.
    """
    rows, vocabulary = logits.shape
    side = math.isqrt(vocabulary - 1) + 1
    drawn = np.stack([rng.standard_exponential((2, side)) for rng in rngs])  # first, while a GPU is busy with the pass
    logits = logits.float()
    if any(temperature not in (0, 1) for temperature in temperatures):
        logits = logits / logits.new_tensor([temperature or 1.0 for temperature in temperatures])[:, None]
    logprobs = truncate(logits).log_softmax(-1)
    blocks = (
        torch.nn.functional.pad(logprobs, (0, side * side - vocabulary), value=-torch.inf).exp_().view(-1, side, side)
    )
    noise = torch.from_numpy(drawn).to(blocks.device)
    block = (blocks.sum(-1) / noise[:, 0]).argmax(-1)
    ids = block * side + (blocks[torch.arange(rows, device=blocks.device), block] / noise[:, 1]).argmax(-1)
    if 0 in temperatures:
        ids = torch.where(logits.new_tensor(temperatures) == 0, logprobs.argmax(-1), ids)
    return ids.clamp_max(vocabulary - 1), logprobs
