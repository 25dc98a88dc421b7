"""Packs sequences as prefix trees, so that what they share goes through the model once.

A pack lists a tree's tokens depth first. The descendants of token j are then the tokens from j up to `ends[j]`, so
token i attends to j exactly when j <= i < ends[j]. Two sequences share a token only if they agree on everything up to
it: the ids, and for routing replay also the experts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from baton.models.tokens import shared_length
from baton.support.kept_sets import KeptSets
from baton.types import TokenSequence

if TYPE_CHECKING:
    from baton.models.attention.carried import CarriedPrefix

PASS_COST = 0.25  # a pass costs something whatever its size, and that counts as this share of a full one
Regime = Callable[[int], Hashable]  # what the model makes of a sequence's length, as LongRoPE does


@dataclass
class Pack:
    """Several sequences as one prefix tree, with no padding."""

    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    ends: np.ndarray  # [tokens]
    sources: np.ndarray  # [trained]: the token whose logits predict each trained token
    targets: np.ndarray  # [trained]: the trained ids, member after member
    members: list[int]  # the sequences in this pack, as indices into the caller's list
    experts: np.ndarray | None = None  # [tokens, layers with experts, k], to replay
    length: int = 1  # of its longest sequence, with the tokens after the last trained one
    kept: KeptSets | None = None  # for each trained token, the tokens that the sampler drew it from
    trunk: Trunk | None = None  # tokens that come before all of these, and that an earlier pass has computed

    @property
    def tokens_before(self) -> int:
        """Those of its trunk. The trunk's own pack has none."""
        return int(self.positions[0])


class Trunk:
    """A prefix that several packs share. See trunks.py."""

    def __init__(self, pack: Pack) -> None:
        self.pack = pack
        self.carried: CarriedPrefix | None = None  # while a model makes those packs' passes


def pack_sequences(sequences: Sequence[TokenSequence], budget: int, regime: Regime = lambda length: None) -> list[Pack]:
    """Packs of at most `budget` distinct tokens. A longer sequence gets a pack to itself.

    The sequences in a pack have the same `regime`. All of them have experts to replay or none does, and likewise for
    kept sets.
    """
    kinds: dict[Hashable, dict[int, np.ndarray]] = {}
    for i, sequence in enumerate(sequences):
        if len(trained := np.flatnonzero(sequence.loss_mask)):
            kind = regime(len(sequence.token_ids)), sequence.experts is None, sequence.kept is None
            kinds.setdefault(kind, {})[i] = trained
    return [pack for sampled in kinds.values() for pack in _pack(sequences, sampled, budget)]


def _pack(sequences: Sequence[TokenSequence], sampled: dict[int, np.ndarray], budget: int) -> list[Pack]:
    """`sampled` has the places of the trained tokens, for each sequence to pack."""
    inputs = {i: sequences[i].token_ids[: at[-1]].astype(np.int64) for i, at in sampled.items()}
    records = {i: record[: len(inputs[i])] for i in inputs if (record := sequences[i].experts) is not None}
    order, shares = _neighbours(inputs, records)
    cuts = _cuts([len(inputs[i]) for i in order], shares, budget)
    plans = [list(zip(order[start:stop], [0, *shares[start + 1 : stop]])) for start, stop in pairwise(cuts)]

    def build(plan: list[tuple[int, int]]) -> Pack:
        total = sum(len(inputs[i]) - shared for i, shared in plan)
        ids, positions, ends = (np.full(total, total) for _ in range(3))
        path = np.zeros(0, np.int64)  # where the tokens of the latest sequence are in the pack
        used = 0
        sources = []
        for i, shared in plan:
            ends[path[shared:]] = used
            new = used + np.arange(len(inputs[i]) - shared)
            used += len(new)
            ids[new] = inputs[i][shared:]
            positions[new] = np.arange(shared, len(inputs[i]))
            path = np.concatenate([path[:shared], new])
            sources.append(path[sampled[i] - 1])
        targets = np.concatenate([sequences[i].token_ids[sampled[i]] for i, _ in plan]).astype(np.int64)
        experts = np.concatenate([records[i][shared:] for i, shared in plan]) if records else None
        members = [i for i, _ in plan]
        length = max(len(sequences[i].token_ids) for i in members)
        sets = [own for i in members if (own := sequences[i].kept)]
        kept = KeptSets.joined(sets) if sets else None
        return Pack(ids, positions, ends, np.concatenate(sources), targets, members, experts, length, kept)

    return [build(plan) for plan in plans]


def _neighbours(inputs: dict[int, np.ndarray], records: dict[int, np.ndarray]) -> tuple[list[int], list[int]]:
    """An order in which neighbours share the most, and how many tokens each sequence shares with the one before it."""
    spelled = {}
    for i, ids in inputs.items():
        columns = [ids, records[i]] if records else [ids]
        spelled[i] = np.hstack([_bytes_by_token(column) for column in columns])
    order = sorted(spelled, key=lambda i: spelled[i].tobytes())
    width = spelled[order[0]].shape[1]
    shares = [shared_length(spelled[previous].ravel(), spelled[i].ravel()) // width for previous, i in pairwise(order)]
    return order, [0, *shares]


def _bytes_by_token(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(len(array), math.prod(array.shape[1:])).view(np.uint8)


def _cuts(lengths: list[int], shares: list[int], budget: int) -> list[int]:
    """Where packs start, and the end. A cut repeats the prefix shared across it, so this minimises the tokens."""
    distinct = np.cumsum([0, *(length - shared for length, shared in zip(lengths, shares))])
    before = distinct[:-1] - shares[: len(lengths)]  # sequences i up to j have distinct[j] - before[i] tokens
    costs = np.zeros(len(distinct))  # of the best packing of the first n sequences
    starts = [0]  # where the last pack of that packing starts
    for stop in range(1, len(distinct)):
        first = min(int(np.searchsorted(before, distinct[stop] - budget)), stop - 1)
        options = costs[first:stop] + distinct[stop] - before[first:stop] + PASS_COST * budget
        costs[stop] = options.min()
        starts.append(first + int(options.argmin()))
    cuts = [len(lengths)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1]])
    return cuts[::-1]


def filler_pack() -> Pack:
    """One token, for a rank that has no work left but must take part in a pass."""
    zero = np.zeros(1, np.int64)
    return Pack(zero, zero, zero + 1, zero, zero, members=[])


def assign_ranks(costs: Sequence[int], count: int) -> np.ndarray:
    """Each item's rank. A rank gets consecutive items, which keeps groups together, of about equal total cost."""
    sizes = np.asarray(costs, dtype=np.float64)
    middles = np.cumsum(sizes) - sizes / 2
    return np.minimum(middles * count // max(sizes.sum(), 1), count - 1).astype(np.int64)
