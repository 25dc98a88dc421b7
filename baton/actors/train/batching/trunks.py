"""Takes the prefix that consecutive packs share out of them, as a trunk that goes through the model once.

A trunk's activations last until its packs are done, so memory holds about as much as it would for one whole pack.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from baton.actors.train.batching.packing import PASS_COST, Pack, Regime, Trunk
from baton.actors.train.parallel.collectives import all_reduce
from baton.models.attention.carried import CarriedPrefix
from baton.models.tokens import shared_length

T = TypeVar("T")


def split_off_trunks(packs: list[Pack], budget: int, regime: Regime, device: torch.device) -> list[Pack]:
    """Collective. Sharded ranks must make the same passes, so each carries only as much as all of them can."""
    if len(packs) < 2:
        return packs
    own = [_shared(left, right, regime) for left, right in pairwise(packs)]
    shares = all_reduce(torch.tensor(own, device=device), "MIN").cpu().numpy()
    packs = list(packs)
    for start, stop in _runs(shares, PASS_COST * budget):
        trunk = Trunk(_first_tokens(packs[start], int(shares[start : stop - 1].min())))
        packs[start:stop] = [_after(pack, trunk) for pack in packs[start:stop]]
    return packs


def by_trunk(items: Iterable[T], pack_of: Callable[[T], Pack]) -> Iterator[tuple[Trunk | None, Iterator[T]]]:
    return groupby(items, lambda item: pack_of(item).trunk)


@contextmanager
def carrying(trunk: Trunk | None, forward: Callable[[Pack], Tensor]) -> Iterator[None]:
    """Puts the trunk through a model, for the passes of its packs in the block. Its backward pass follows theirs."""
    if trunk is None:
        yield
        return
    trunk.carried = CarriedPrefix()
    try:
        output = forward(replace(trunk.pack, trunk=trunk))
        yield
        if output.requires_grad:
            (output.sum() * 0).backward()  # all of its gradient comes from the carried keys and values
    finally:
        trunk.carried = None


def _shared(left: Pack, right: Pack, regime: Regime) -> int:
    """The tokens that every sequence of both packs starts with, up to the first one whose logits are needed."""
    if regime(left.length) != regime(right.length) or (left.experts is None) != (right.experts is None):
        return 0
    length = min(_before_any_fork(left), _before_any_fork(right), left.sources.min(), right.sources.min())
    length = shared_length(left.ids[:length], right.ids[:length])
    if length and left.experts is not None and right.experts is not None:
        return shared_length(left.experts[:length].ravel(), right.experts[:length].ravel()) // left.experts[0].size
    return length


def _before_any_fork(pack: Pack) -> int:
    return int(np.cumprod(pack.ends == len(pack.ids)).sum())


def _runs(shares: np.ndarray, pass_cost: float) -> list[tuple[int, int]]:
    """The runs of packs whose trunks save the most tokens. `shares` has what each pack shares with the next."""
    savings = np.zeros(len(shares) + 2)  # of the best runs among the first n packs
    best: list[list[tuple[int, int]]] = [[], []]
    for stop in range(2, len(savings)):
        lengths = np.minimum.accumulate(shares[: stop - 1][::-1])[::-1]  # of the trunk, by the run's start
        options = savings[: stop - 1] + lengths * np.arange(stop - 1, 0, -1) - pass_cost
        start = int(options.argmax())
        savings[stop] = max(options[start], savings[stop - 1])
        best.append([*best[start], (start, stop)] if savings[stop] > savings[stop - 1] else best[-1])
    return best[-1]


def _first_tokens(pack: Pack, length: int) -> Pack:
    """It has one log-prob, which nothing uses. So its backward pass visits every layer, as FSDP expects."""
    experts = None if pack.experts is None else pack.experts[:length]
    last = np.array([length - 1])
    ids = pack.ids[:length]
    return Pack(ids, pack.positions[:length], np.full(length, length), last, ids[last], [], experts, pack.length)


def _after(pack: Pack, trunk: Trunk) -> Pack:
    length = len(trunk.pack.ids)
    return replace(
        pack,
        ids=pack.ids[length:],
        positions=pack.positions[length:],
        ends=pack.ends[length:] - length,
        sources=pack.sources - length,
        experts=None if pack.experts is None else pack.experts[length:],
        trunk=trunk,
    )
