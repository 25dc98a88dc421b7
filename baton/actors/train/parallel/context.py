"""Context parallelism: several ranks share one pack, by all-to-all over heads (DeepSpeed Ulysses, Jacobs et al. 2023).

The probe has proved that a packed model's tokens meet only in attention and recurrence. Everywhere else each rank
computes its own tokens. For those two it trades them for all the tokens of a few heads, so they see the whole tree.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.actors.train.batching.packing import Pack
from baton.actors.train.parallel.collectives import all_to_all
from baton.actors.train.parallel.mesh import Group
from baton.models.attention.packed import Attend, Layer
from baton.models.recurrence.kernels import Recur
from baton.models.recurrence.scans import Convolution, Scan
from baton.support.kept_sets import KeptSets

_CHANNELS_AT_ONCE = 8  # the GPU kernel for convolutions takes multiples of this


class ContextSplit:
    """This rank's part of a pack. In a group of one it is the whole pack, and nothing is sent.

    Token i goes to rank i mod the group's size. Trained tokens come in runs, so that spreads the logits evenly too.
    """

    def __init__(self, pack: Pack, group: Group) -> None:
        self._group = group
        self._length = len(pack.ids)
        padded_length = math.ceil(self._length / group.size) * group.size
        # Padding repeats the last token. It has no loss, and attention and recurrence never see it.
        self.tokens = np.arange(group.rank, padded_length, group.size).clip(max=self._length - 1)
        self._is_mine = pack.sources % group.size == group.rank  # for each of the pack's trained tokens
        self.sources = pack.sources[self._is_mine] // group.size  # as places among `tokens`
        self.targets = pack.targets[self._is_mine]
        self._all_kept = pack.kept

    @cached_property
    def kept(self) -> KeptSets | None:
        """The kept sets of this rank's trained tokens."""
        return self._all_kept and self._all_kept.select(self._is_mine)

    def attention(self, whole: Attend) -> Attend:
        """An `Attend` for this rank's tokens, from one for the whole pack."""
        return whole if self._group.size == 1 else partial(self._attend, whole)

    def recurrence(self, whole: Recur) -> Recur:
        """A `Recur` for this rank's tokens, from one for the whole pack."""
        return whole if self._group.size == 1 else partial(self._recur, whole)

    def gather(self, mine: Tensor) -> Tensor:
        """From [results, this rank's trained tokens] to [results, the pack's], so that a loss sees whole sequences.

        Every rank of the group then computes the same loss, and takes its gradient through its own tokens alone.
        """
        if self._group.size == 1:
            return mine
        places = torch.as_tensor(np.flatnonzero(self._is_mine), device=mine.device)
        spread = mine.new_zeros(len(mine), len(self._is_mine)).index_copy_(1, places, mine.detach())
        (by_rank,) = all_to_all([spread.expand(self._group.size, -1, -1)], self._group.process_group())
        return by_rank.sum(0).index_copy(1, places, mine)

    def _attend(self, whole: Attend, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        heads = _HeadSplit(len(query), self._group)
        inputs = self._to_heads([tensor.transpose(0, 1) for tensor in (query, key, value)], heads)
        query, key, value = (tensor.transpose(0, 1) for tensor in inputs)
        if layer.sinks is not None:
            layer = replace(layer, sinks=heads.mine(layer.sinks))
        return self._to_tokens(whole(query, key, value, layer), heads)

    def _recur(self, whole: Recur, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        multiple = _CHANNELS_AT_ONCE if isinstance(scan, Convolution) else 1
        heads = _HeadSplit(max(tensor.shape[1] for tensor in inputs), self._group, multiple)
        return self._to_tokens(whole(scan.for_heads(heads.mine), self._to_heads(inputs, heads)), heads)

    def _to_heads(self, tensors: Sequence[Tensor], heads: _HeadSplit) -> list[Tensor]:
        """From [this rank's tokens, all heads, ...] to [all tokens, this rank's heads, ...]."""
        traded = _Trade.apply(self._group, *map(heads.by_rank, tensors))
        return [tensor.flatten(0, 1)[: self._length] for tensor in traded]

    def _to_tokens(self, tensor: Tensor, heads: _HeadSplit) -> Tensor:
        """The reverse of `_to_heads`."""
        if padding := -self._length % self._group.size:
            tensor = torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])])
        (traded,) = _Trade.apply(self._group, tensor.unflatten(0, (-1, self._group.size)))
        return traded.flatten(1, 2)[:, : heads.count].contiguous()


class _HeadSplit:
    """Gives each rank equally many consecutive heads of a layer. If they do not divide, the last one is repeated."""

    def __init__(self, count: int, group: Group, multiple: int = 1) -> None:
        self.count = count
        self._group = group
        self._per_rank = math.ceil(count / (group.size * multiple)) * multiple

    def mine(self, parameter: Tensor) -> Tensor:
        """This rank's part of a parameter [heads, ...]."""
        return self.by_rank(parameter[None])[0, self._group.rank]

    def by_rank(self, tensor: Tensor) -> Tensor:
        """From [tokens, heads, ...] to [tokens, ranks, heads of each, ...].

        Keys and values may have fewer heads than the layer. Each of those goes to every rank that needs it.
        """
        ranks = self._group.size
        own = tensor.shape[1]
        if self._per_rank * ranks != self.count:
            padded = torch.arange(self._per_rank * ranks, device=tensor.device).clamp(max=self.count - 1)
            tensor = tensor.index_select(1, padded * own // self.count)
        elif own % ranks:
            tensor = tensor.repeat_interleave(math.lcm(own, ranks) // own, dim=1)
        return tensor.unflatten(1, (ranks, -1))


class _Trade(torch.autograd.Function):
    """Sends `tensor[:, r]` to rank r, and puts what that rank sent in its place. Gradients go back the same way."""

    @staticmethod
    def forward(context: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.group = group
        return _trade(tensors, group)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_trade(gradients, context.group)


def _trade(tensors: Sequence[Tensor], group: Group) -> tuple[Tensor, ...]:
    received = all_to_all([tensor.transpose(0, 1) for tensor in tensors], group.process_group())
    return tuple(tensor.transpose(0, 1).contiguous() for tensor in received)
