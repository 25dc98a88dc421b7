"""The attention and recurrence of one pass of the batch decoder, which read and write its cache in place.

A pass holds one token for each tail, and then the prefills.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.actors.rollout.engines.decoding.cache import Cached, CacheRows
from baton.models.attention.packed import Layer, masked_attention
from baton.models.recurrence.scans import Scan


class Tail(NamedTuple):
    """A sample that decodes a token. Its row among the tails is its place in the pass."""

    prefix_row: int
    prefix_length: int
    cached: int  # how many of its own tokens have been through the model


class Prefill(NamedTuple):
    """Tokens `start` to `stop` of the prefix in `row`. The ones before `start` come from `source`, if there is one."""

    row: int
    start: int
    stop: int
    source: Cached | None


class CachedPass:
    """Each layer calls `attend` or `recur` in its turn, which is how they know its place in the cache."""

    def __init__(
        self,
        prefix_rows: CacheRows,
        tail_rows: CacheRows,
        tails: list[Tail],
        prefills: list[Prefill],
        device: torch.device,
    ) -> None:
        self._prefix_rows = prefix_rows
        self._tail_rows = tail_rows
        self._tails = tails
        self._device = device
        self._prefills: list[tuple[Prefill, slice]] = []  # each with its tokens in the pass
        end = len(tails)
        for prefill in prefills:
            start, end = end, end + prefill.stop - prefill.start
            self._prefills.append((prefill, slice(start, end)))
        self._attention_slot = 0
        self._state_slot = 0
        self._groupings: dict[tuple[int, int | None], _PrefixGroups] = {}  # by key heads and window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        slot = self._attention_slot  # of this layer's keys. Its values follow them.
        self._attention_slot += 2
        outputs = []
        if count := len(self._tails):
            outputs.append(self._decode(slot, query[:, :count], key[:, :count], value[:, :count], layer))
        for prefill, span in self._prefills:
            keys = self._extend_prefix(slot, prefill, key[:, span])
            values = self._extend_prefix(slot + 1, prefill, value[:, span])
            positions = torch.arange(prefill.stop, device=self._device)
            behind = positions[prefill.start :, None] - positions
            visible = (behind >= 0) & (behind < (layer.window or prefill.stop))
            outputs.append(masked_attention(query[:, span], keys, values, visible, layer))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def recur(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        slot = self._state_slot
        self._state_slot += 1
        outputs = []
        if count := len(self._tails):
            states = self._tail_rows.states[slot][:count]
            outputs.append(scan.step([tensor[:count, None] for tensor in inputs], states)[:, 0])
        for prefill, span in self._prefills:
            state = self._prefix_rows.states[slot][prefill.row]
            before = prefill.source.states[slot] if prefill.source else state
            output, after = scan.run([tensor[None, span] for tensor in inputs], before[None] if prefill.start else None)
            state.copy_(after[0])
            outputs.append(output[0])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def keep_experts(self, experts: Tensor) -> None:
        """Stores the pass's experts [layers, tokens, k] after the keys and values."""
        if count := len(self._tails):
            places = [tail.cached for tail in self._tails]
            self._tail_rows.by_token[-1][range(count), :, places] = experts[:, :count].transpose(0, 1)
        for prefill, span in self._prefills:
            self._extend_prefix(-1, prefill, experts[:, span])

    def _extend_prefix(self, slot: int, prefill: Prefill, new: Tensor) -> Tensor:
        cache = self._prefix_rows.by_token[slot][prefill.row, :, : prefill.stop]
        if prefill.source:
            cache[:, : prefill.start] = prefill.source.by_token[slot][:, : prefill.start]
        cache[:, prefill.start :] = new
        return cache

    def _decode(self, slot: int, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        heads, count, dim = key.shape
        if (heads, layer.window) not in self._groupings:
            self._groupings[heads, layer.window] = _PrefixGroups(self._tails, heads, layer.window, self._device)
        groups = self._groupings[heads, layer.window]
        prefix_count = groups.prefix_count
        widths = groups.widths
        prefix_keys, prefix_values = (
            t[:prefix_count, :, : widths[0]].flatten(0, 1) for t in self._prefix_rows.by_token[slot : slot + 2]
        )
        tail_keys, tail_values = (
            t[:count, :, : widths[1]].flatten(0, 1) for t in self._tail_rows.by_token[slot : slot + 2]
        )
        for cache, new in ((tail_keys, key), (tail_values, value)):
            new = new.transpose(0, 1).reshape(count * heads, 1, -1)
            cache.scatter_(1, groups.cached.expand_as(new), new)
        query = query.transpose(0, 1).reshape(count * heads, -1, dim)  # query heads of one key head become rows
        scores = torch.cat([groups.by_prefix(query, prefix_keys.mT), query.bmm(tail_keys.mT)], dim=-1)
        if layer.softcap:
            scores = layer.cap(scores.float() * layer.scale) + groups.mask
        else:
            scores = groups.mask.add(scores, alpha=layer.scale)
        if layer.sinks is None:
            shares = scores.softmax(-1)
        else:
            sinks = layer.sinks.view(heads, -1, 1).repeat(count, 1, 1)
            shares = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
        on_prefix, on_tail = shares.to(value.dtype).split_with_sizes(widths, -1)
        return groups.by_prefix(on_prefix, prefix_values).baddbmm_(on_tail, tail_values).view(count, -1, value.shape[2])


class _PrefixGroups:
    """Groups samples by their prefix, so that one product reads each prefix. Rows are samples times key heads."""

    def __init__(self, tails: list[Tail], heads: int, window: int | None, device: torch.device) -> None:
        members: dict[int, list[int]] = {}
        for row, tail in enumerate(tails):
            members.setdefault(tail.prefix_row, []).append(row)
        self.prefix_count = max(members) + 1
        rows = np.arange(len(tails) * heads).reshape(-1, heads)
        # `grouped_rows` lists the rows of each group, padded with row 0. `places` is where each row is in it.
        grouped_rows = np.zeros((self.prefix_count, heads, max(map(len, members.values()))), np.int64)
        places = np.zeros_like(rows)
        numbers = np.arange(grouped_rows.size).reshape(grouped_rows.shape)
        for prefix_row, own in members.items():
            grouped_rows[prefix_row, :, : len(own)] = rows[own].T
            places[own] = numbers[prefix_row, :, : len(own)].T
        self._grouped_rows, self._places = (
            torch.as_tensor(array.flatten(), device=device) for array in (grouped_rows, places)
        )

        lengths = np.array([(tail.prefix_length, tail.cached) for tail in tails]).repeat(heads, 0).T
        self.widths = [int(lengths[0].max()), int(lengths[1].max()) + 1]
        length, self.cached = torch.as_tensor(lengths, device=device)[:, :, None, None]
        in_prefix, in_tail = (torch.arange(width, device=device) for width in self.widths)
        hidden = torch.cat([in_prefix >= length, in_tail > self.cached], dim=-1)
        if window is not None:
            hidden |= torch.cat([length + self.cached - in_prefix, self.cached - in_tail], dim=-1) >= window
        self.mask = torch.where(hidden, -torch.inf, 0.0).float()

    def by_prefix(self, left: Tensor, right: Tensor) -> Tensor:
        """Each row of `left` [rows, n, k] times its prefix's `right` [prefix_count x heads, k, m]."""
        _, n, k = left.shape
        count, _, m = right.shape
        product = left.index_select(0, self._grouped_rows).view(count, -1, k).bmm(right)
        return product.view(-1, n, m).index_select(0, self._places)
