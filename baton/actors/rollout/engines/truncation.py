"""Top-k and then top-p for the built-in engine, as transformers defines them, without sorting the vocabulary."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.actors.rollout.engines.interface import Request
from baton.support.kept_sets import MAX_KEPT


class Truncation:
    """Truncates one step's logits, which have a row for each request, and holds what it kept."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self.kept: dict[int, np.ndarray] = {}  # by row, for the requests that record it

    def __call__(self, logits: Tensor) -> Tensor:
        """From float32 logits at each row's temperature, the same with minus infinity for the tokens that are cut."""
        rows = [row for row, request in enumerate(self._requests) if request.truncates]
        if not rows:
            return logits
        truncated = logits.clone()
        # Nearly every set is among the likeliest few tokens. Only one that is not recorded may be wider.
        if wider := self._cut(logits, rows, MAX_KEPT, truncated):
            self._cut(logits, wider, logits.shape[1], truncated)
        return truncated

    def _cut(self, logits: Tensor, rows: list[int], limit: int, truncated: Tensor) -> list[int]:
        """Writes these rows of `truncated`, with at most `limit` tokens in each. Returns the rows that need more."""
        requests = [self._requests[row] for row in rows]
        vocabulary = logits.shape[1]
        top_ks = [min(request.top_k or vocabulary, vocabulary) for request in requests]
        width = min(max(top_ks), limit)
        settings = [rows, top_ks, [request.top_p for request in requests]]
        places, top_k, top_p = torch.tensor(settings, dtype=torch.float64, device=logits.device)
        places = places.long()
        logits = logits[places]

        values, ids = logits.topk(width)
        is_cut = torch.arange(width, device=logits.device) >= top_k[:, None]
        log_total = values.masked_fill(is_cut, -torch.inf).logsumexp(-1)
        if max(top_ks) > width:
            log_total = torch.where(top_k > width, logits.logsumexp(-1), log_total)
        probabilities = (values.double() - log_total[:, None]).exp()
        likelier = probabilities.cumsum(-1) - probabilities  # the mass of the tokens that come before each
        is_cut |= (likelier >= top_p[:, None]) & (top_p[:, None] < 1)
        is_cut |= values == -torch.inf
        truncated[places] = logits.fill_(-torch.inf).scatter_(1, ids, values.masked_fill(is_cut, -torch.inf))

        candidates = ids.masked_fill(is_cut, -1).int().cpu().numpy()  # the one wait for the device
        sizes = (candidates >= 0).sum(-1).tolist()
        wider = []
        for row, request, k, size, own in zip(rows, requests, top_ks, sizes, candidates):
            if request.record_kept:
                self.kept[row] = own[:size].copy()
            elif k > width and (size == width or k < vocabulary):  # such a top_k changes the total too
                wider.append(row)
        return wider
