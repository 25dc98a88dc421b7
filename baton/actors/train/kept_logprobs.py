"""Log-probs that are normalised over the tokens which the sampler kept."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from baton.support.kept_sets import KeptSets


def kept_logprobs(logits: Tensor, rows: Tensor, targets: Tensor, kept: KeptSets, with_entropy: bool) -> Tensor:
    """[1, tokens], or [2, tokens] with the entropy over each set.

    Token i has the id `targets[i]`, the logits `logits[rows[i]]` and the i-th set. Tokens that share a row may have
    different sets. A set of one token gives a log-prob of 0 with no gradient.
    """
    owners = kept.owners()
    columns = np.arange(len(owners)) - (np.cumsum(kept.sizes) - kept.sizes)[owners]
    owner, column, ids = torch.as_tensor(np.stack([owners, columns, kept.ids]), device=logits.device)
    # One look-up for both, since the gradient of each look-up is as large as the logits.
    found = _look_up(logits, torch.cat([rows, rows[owner]]), torch.cat([targets, ids]))
    chosen, members = found.split([len(rows), len(ids)])

    # Sums along the rows of a padded table have a fixed order on a GPU, which sums by `index_add` do not.
    table = logits.new_full((len(rows), int(kept.sizes.max(initial=1))), -torch.inf).index_put((owner, column), members)
    peak = table.detach().amax(-1)
    table = table - peak[:, None]  # or large logits would round away a log-prob that is close to 0
    log_total = table.logsumexp(-1)
    logprobs = chosen - peak - log_total
    if not with_entropy:
        return logprobs[None]
    every = table - log_total[:, None]
    entropy = -(every.exp() * every.masked_fill(every == -torch.inf, 0)).sum(-1)
    return torch.stack([logprobs, entropy])


def _look_up(logits: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """`logits[rows, ids]`, with a gradient that repeats bit for bit although siblings look up the same entries.

    Indexing adds the repeats in a fixed order only on a GPU, and `index_select` only on a CPU.
    """
    return logits[rows, ids] if logits.is_cuda else logits.flatten().index_select(0, rows * logits.shape[1] + ids)
