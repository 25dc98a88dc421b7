"""The attention and recurrence of one pass of the batch decoder, which read and write its cache in place.

A pass holds one token for each tail, and then the prefills.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.actors.rollout.engines.decoding.cache import Cached, CacheRows
from baton.actors.rollout.engines.decoding.tails import PrefixGroups, Tails
from baton.models.attention.packed import Layer, masked_attention
from baton.models.recurrence.scans import Scan


class Prefill(NamedTuple):
    """Tokens `start` to `stop` of the prefix in `row`. The ones before `start` come from `source`, if there is one."""

    row: int
    start: int
    stop: int
    source: Cached | None


class CachedPass:
    """Each layer calls `attend` or `recur` in its turn, which is how they know its place in the cache."""

    def __init__(
        self, prefix_rows: CacheRows, tail_rows: CacheRows, tails: Tails | None, prefills: list[Prefill]
    ) -> None:
        self._prefix_rows = prefix_rows
        self._tail_rows = tail_rows
        self._tails = tails
        self._count = tails.shape.rows if tails else 0
        self._prefills: list[tuple[Prefill, slice]] = []  # each with its tokens in the pass
        end = self._count
        for prefill in prefills:
            start, end = end, end + prefill.stop - prefill.start
            self._prefills.append((prefill, slice(start, end)))
        self._attention_slot = 0
        self._state_slot = 0
        self._groupings: dict[tuple[int, int | None], PrefixGroups] = {}  # by key heads and window
        self._masks: dict[tuple[int, int | None], Tensor] = {}  # by the prefill's row and the window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        slot = self._attention_slot  # of this layer's keys. Its values follow them.
        self._attention_slot += 2
        outputs = []
        if self._tails:
            decoding = (tensor[:, : self._count] for tensor in (query, key, value))
            outputs.append(self._decode(self._tails, slot, layer, *decoding))
        for prefill, span in self._prefills:
            keys = self._extend_prefix(slot, prefill, key[:, span])
            values = self._extend_prefix(slot + 1, prefill, value[:, span])
            visible = self._visible(prefill, layer.window, key.device)
            outputs.append(masked_attention(query[:, span], keys, values, visible, layer))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def recur(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        slot = self._state_slot
        self._state_slot += 1
        outputs = []
        if count := self._count:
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
        if self._tails:
            new = experts[:, : self._count].transpose(0, 1)[:, :, None]
            self._tail_rows.by_token[-1].scatter_(2, self._tails.cached.view(-1, 1, 1, 1).expand_as(new), new)
        for prefill, span in self._prefills:
            self._extend_prefix(-1, prefill, experts[:, span])

    def _visible(self, prefill: Prefill, window: int | None, device: torch.device) -> Tensor:
        if (prefill.row, window) not in self._masks:
            positions = torch.arange(prefill.stop, device=device)
            behind = positions[prefill.start :, None] - positions
            self._masks[prefill.row, window] = (behind >= 0) & (behind < (window or prefill.stop))
        return self._masks[prefill.row, window]

    def _extend_prefix(self, slot: int, prefill: Prefill, new: Tensor) -> Tensor:
        cache = self._prefix_rows.by_token[slot][prefill.row, :, : prefill.stop]
        if prefill.source:
            cache[:, : prefill.start] = prefill.source.by_token[slot][:, : prefill.start]
        cache[:, prefill.start :] = new
        return cache

    def _decode(self, tails: Tails, slot: int, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads, count, dim = key.shape
        if (heads, layer.window) not in self._groupings:
            self._groupings[heads, layer.window] = PrefixGroups(tails, heads, layer.window)
        groups = self._groupings[heads, layer.window]
        prefix_count = tails.shape.prefixes
        widths = [tails.shape.prefix_tokens, tails.shape.tail_tokens]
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
        n = query.shape[1]
        for_prefix = groups.ungroup(_scores(groups.group(query, len(prefix_keys)), prefix_keys), n)
        scores = torch.cat([for_prefix, _scores(query, tail_keys)], dim=-1)
        if layer.softcap:
            scores = layer.cap(scores * layer.scale) + groups.mask
        else:
            scores = groups.mask.add(scores, alpha=layer.scale)
        if layer.sinks is None:
            shares = scores.softmax(-1)
        else:
            sinks = layer.sinks.view(heads, -1, 1).repeat(count, 1, 1)
            shares = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
        on_prefix, on_tail = shares.to(value.dtype).split_with_sizes(widths, -1)
        from_prefix = groups.ungroup(groups.group(on_prefix, len(prefix_values)).bmm(prefix_values), n)
        return from_prefix.baddbmm_(on_tail, tail_values).view(count, -1, value.shape[2])


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Their products in float32, as the trainer's fused kernels keep them. bfloat16 would round 100 by up to 0.25."""
    if queries.dtype == torch.float32:
        return queries.bmm(keys.mT)
    if queries.is_cpu:  # which has no product with a wider result
        return queries.float().bmm(keys.float().mT)
    return torch.bmm(queries, keys.mT, torch.float32)
