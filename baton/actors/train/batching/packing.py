"""Packs sequences as prefix trees, so that what they share goes through the model once.

A pack lists a tree's tokens depth first. The descendants of token j are then the tokens from j up to `ends[j]`, so
token i attends to j exactly when j <= i < ends[j].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from baton.models.tokens import shared_length
from baton.types import TokenSequence


@dataclass
class Pack:
    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    ends: np.ndarray  # [tokens]
    sources: np.ndarray  # [sampled]: the token whose logits predict each sampled token
    targets: np.ndarray  # [sampled]: the sampled ids, member after member
    members: list[int]  # the sequences in this pack, as indices into the caller's list


def pack_sequences(sequences: Sequence[TokenSequence], budget: int) -> list[Pack]:
    """Packs of at most `budget` distinct tokens. A longer sequence has one to itself, and so has every one at 0."""
    sampled = {i: at for i, sequence in enumerate(sequences) if len(at := np.flatnonzero(sequence.loss_mask))}
    inputs = {i: sequences[i].token_ids[: at[-1]].astype(np.int64) for i, at in sampled.items()}
    order = sorted(inputs, key=lambda i: inputs[i].tobytes())  # neighbours in this order share the most
    shares = [0, *(shared_length(inputs[previous], inputs[i]) for previous, i in pairwise(order))]
    cuts = _cuts([len(inputs[i]) for i in order], shares, budget)
    plans = [list(zip(order[start:stop], [0, *shares[start + 1 : stop]])) for start, stop in pairwise(cuts)]

    def build(plan: list[tuple[int, int]]) -> Pack:
        total = sum(len(inputs[i]) - shared for i, shared in plan)
        ids, positions, ends = (np.full(total, total) for _ in range(3))
        path, used, sources = np.zeros(0, np.int64), 0, []
        for i, shared in plan:
            ends[path[shared:]] = used
            new = np.arange(used, used := used + len(inputs[i]) - shared)
            ids[new], positions[new] = inputs[i][shared:], np.arange(shared, len(inputs[i]))
            path = np.concatenate([path[:shared], new])
            sources.append(path[sampled[i] - 1])
        targets = np.concatenate([sequences[i].token_ids[sampled[i]] for i, _ in plan]).astype(np.int64)
        return Pack(ids, positions, ends, np.concatenate(sources), targets, [i for i, _ in plan])

    return [build(plan) for plan in plans]


def _cuts(lengths: list[int], shares: list[int], budget: int) -> list[int]:
    """Where packs start, and the end. A cut repeats the prefix shared across it, so this minimises the tokens.

    A pass costs something whatever its size, so each pack also counts for a quarter of the budget.
    """
    distinct = np.cumsum([0, *(length - shared for length, shared in zip(lengths, shares))])
    before = distinct[:-1] - shares[: len(lengths)]  # sequences i up to j have distinct[j] - before[i] tokens
    costs, starts = np.zeros(len(distinct)), [0]  # of the best packing of the first n, and where its last pack starts
    for stop in range(1, len(distinct)):
        first = min(int(np.searchsorted(before, distinct[stop] - budget)), stop - 1)
        options = costs[first:stop] + distinct[stop] - before[first:stop] + budget / 4
        costs[stop] = options.min()
        starts.append(first + int(options.argmin()))
    cuts = [len(lengths)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1]])
    return cuts[::-1]


def filler_pack() -> Pack:
    zero = np.zeros(1, np.int64)
    return Pack(zero, zero, zero + 1, zero, zero, members=[])


def balanced_shares(costs: Sequence[int], count: int) -> np.ndarray:
    """Each item's share. Shares are consecutive, which keeps groups together, and near equal in cost."""
    sizes = np.asarray(costs, dtype=np.float64)
    middles = np.cumsum(sizes) - sizes / 2
    return np.minimum(middles * count // max(sizes.sum(), 1), count - 1).astype(np.int64)
