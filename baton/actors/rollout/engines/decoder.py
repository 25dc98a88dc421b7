"""Continuous batching for a transformers model: one forward pass decodes every live sample and prefills new prompts.

A prompt's keys and values are stored once, as a prefix, however many samples follow it. Each sample's own tokens are
its tail. A decoding step reads each prefix once for all of its samples, and copies nothing.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.actors.rollout.engines.fused_llama import FusedLlama
from baton.actors.rollout.engines.kv_cache import KVBuffer, PrefixCache
from baton.models.attention.packed import Layer, describe_attention, masked_attention, run_packed
from baton.models.tokens import shared_length


@dataclass(eq=False)
class _Prefix:
    tokens: np.ndarray
    row: int
    filled: int = 0  # how many of its tokens have been prefilled
    logits: Tensor | None = None  # after its last token
    samples: int = 0


@dataclass(eq=False)
class _Sample:
    prefix: _Prefix
    max_tokens: int
    tail: list[int] = field(default_factory=list)  # sampled tokens
    cached: int = 0  # how many of them have been through the model
    row: int | None = None


@dataclass
class _Prefill:
    """Tokens `start` to `stop` of a prefix. The ones before `start` are copied from `source`, if there is one."""

    prefix: _Prefix
    start: int
    stop: int
    source: list[Tensor]


class BatchDecoder:
    """Keeps up to `cache_bytes` of keys and values for live samples, and as much again in its prefix cache."""

    def __init__(self, model: Any, cache_bytes: int, fuse: bool, prefill_tokens: int = 2048) -> None:
        self._model = model
        self._prefill_tokens = prefill_tokens
        calls = describe_attention(model)
        self.run = FusedLlama(model, [call.layer for call in calls]) if fuse else partial(run_packed, model)
        self._shapes = [shape for call in calls for shape in call.shapes]
        token_bytes = sum(heads * dim for heads, dim in self._shapes) * model.dtype.itemsize
        self._max_tokens = cache_bytes // token_bytes
        self.prefilled = 0
        self.clear()

    def clear(self) -> None:
        self._samples: dict[Hashable, _Sample] = {}
        self._prefixes: list[_Prefix] = []  # by row
        self._tails: list[_Sample] = []  # by row
        self._prefix_rows = KVBuffer(self._shapes, self._model.dtype, self._model.device)
        self._tail_rows = KVBuffer(self._shapes, self._model.dtype, self._model.device)
        self._prefix_cache = PrefixCache(self._max_tokens)

    def add(self, key: Hashable, prompt: list[int], max_tokens: int) -> bool:
        """Starts a sample, unless the cache is too full for it. A lone sample always starts."""
        tokens = np.array(prompt)
        prefix = next((other for other in self._prefixes if np.array_equal(other.tokens, tokens)), None)
        prefix_lengths = [len(other.tokens) for other in self._prefixes] + ([] if prefix else [len(tokens)])
        tail_lengths = [sample.max_tokens for sample in self._samples.values()] + [max_tokens]
        needed = len(prefix_lengths) * max(prefix_lengths) + len(tail_lengths) * max(tail_lengths)
        if self._samples and needed > self._max_tokens:
            return False
        if prefix is None:
            prefix = _Prefix(tokens, row=len(self._prefixes))
            self._prefixes.append(prefix)
        prefix.samples += 1
        self._samples[key] = _Sample(prefix, max_tokens)
        return True

    def append(self, key: Hashable, token: int) -> None:
        self._samples[key].tail.append(token)

    def remove(self, key: Hashable, keep: bool = False) -> None:
        """With `keep`, the sample's own tokens go into the prefix cache too, for its next turn."""
        sample = self._samples.pop(key)
        prefix = sample.prefix
        prefix.samples -= 1
        if prefix.filled and (keep or not prefix.samples):
            self._add_to_prefix_cache(sample, sample.cached if keep else 0)
        if sample.row is not None:
            last = self._tails.pop()
            if last is not sample:
                self._tail_rows.move(len(self._tails), sample.row, last.cached)
                self._tails[sample.row] = last
                last.row = sample.row
        if not prefix.samples:
            moved = self._prefixes.pop()
            if moved is not prefix:
                self._prefix_rows.move(moved.row, prefix.row, moved.filled)
                self._prefixes[prefix.row] = moved
                moved.row = prefix.row

    def step(self) -> tuple[list[Any], Tensor]:
        """The samples that are ready for a token, and their logits. Each must then be appended to or removed."""
        for sample in self._samples.values():
            if sample.tail and sample.row is None:
                sample.row = len(self._tails)
                self._tails.append(sample)
        self._tail_rows.reserve(len(self._tails), max((len(sample.tail) for sample in self._tails), default=0))
        self._prefix_rows.reserve(len(self._prefixes), max(len(prefix.tokens) for prefix in self._prefixes))
        prefills = self._plan_prefills()
        decoded = self._forward(prefills) if self._tails or prefills else torch.empty(0)
        keys = {sample: key for key, sample in self._samples.items()}
        starting = {s: s.prefix.logits[None] for s in keys if not s.tail and s.prefix.logits is not None}
        logits = torch.cat([decoded.to(self._model.device), *starting.values()]) if starting else decoded
        return [keys[sample] for sample in [*self._tails, *starting]], logits

    def _plan_prefills(self) -> list[_Prefill]:
        """Oldest prompts first. A prompt copies what it shares with a cached sequence or with any earlier prompt."""
        prefills = []
        budget = self._prefill_tokens
        for prefix in dict.fromkeys(sample.prefix for sample in self._samples.values()):
            if prefix.filled == len(prefix.tokens) or budget == 0:
                continue
            start, source = (prefix.filled, []) if prefix.filled else self._longest_match(prefix.tokens[:-1])
            prefix.filled = min(len(prefix.tokens), start + budget)
            budget -= prefix.filled - start
            prefills.append(_Prefill(prefix, start, prefix.filled, source))
        self.prefilled += self._prefill_tokens - budget
        return prefills

    def _longest_match(self, tokens: np.ndarray) -> tuple[int, list[Tensor]]:
        length, source = self._prefix_cache.longest_match(tokens)
        live, row = max((shared_length(other.tokens[: other.filled], tokens), other.row) for other in self._prefixes)
        return (live, self._prefix_rows.read(row, live)) if live > length else (length, source)

    def _forward(self, prefills: list[_Prefill]) -> Tensor:
        ids = [sample.tail[-1] for sample in self._tails]
        positions = [len(sample.prefix.tokens) + sample.cached for sample in self._tails]
        keep = list(range(len(ids)))
        for prefill in prefills:
            ids += prefill.prefix.tokens[prefill.start : prefill.stop].tolist()
            positions += range(prefill.start, prefill.stop)
            keep.append(len(ids) - 1)
        device = self._model.device
        attend = _CachedAttention(self._prefix_rows, self._tail_rows, self._tails, prefills, device)
        inputs = torch.tensor([ids, positions], device=device)
        logits = self.run(inputs[0], inputs[1], attend, torch.tensor(keep, device=device))
        for sample in self._tails:
            sample.cached += 1
        for prefill, row in zip(prefills, logits[len(self._tails) :]):
            if prefill.stop == len(prefill.prefix.tokens):
                prefill.prefix.logits = row.clone()
        return logits[: len(self._tails)]

    def _add_to_prefix_cache(self, sample: _Sample, tail_length: int) -> None:
        prefix = sample.prefix
        parts = [self._prefix_rows.read(prefix.row, prefix.filled)]
        if sample.row is not None:
            parts.append(self._tail_rows.read(sample.row, tail_length))
        tokens = np.array([*prefix.tokens[: prefix.filled], *sample.tail[:tail_length]])
        self._prefix_cache.add(tokens, [torch.cat(pair, dim=1) for pair in zip(*parts)])


class _CachedAttention:
    """One pass's attention, called once per layer. The pass holds one token per tail, and then the prefills."""

    def __init__(
        self,
        prefixes: KVBuffer,
        tails: KVBuffer,
        samples: list[_Sample],
        prefills: list[_Prefill],
        device: torch.device,
    ) -> None:
        self._prefixes = prefixes.tensors
        self._tails = tails.tensors
        self._prefills = prefills
        self._samples = samples
        self._slot = 0
        self._device = device
        self._groupings: dict[tuple[int, int | None], _PrefixGroups] = {}  # by key heads and window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        slot = self._slot  # the index of this layer's keys in the buffers. Its values follow them.
        self._slot += 2
        outputs = []
        start = len(self._samples)
        if start:
            outputs.append(self._decode(slot, query[:, :start], key[:, :start], value[:, :start], layer))
        for prefill in self._prefills:
            span = slice(start, start + prefill.stop - prefill.start)
            start = span.stop
            outputs.append(self._prefill(slot, prefill, query[:, span], key[:, span], value[:, span], layer))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _prefill(self, slot: int, prefill: _Prefill, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys, values = (self._prefixes[slot + i][prefill.prefix.row, :, : prefill.stop] for i in (0, 1))
        for i, (cache, new) in enumerate([(keys, key), (values, value)]):
            if prefill.source:
                cache[:, : prefill.start] = prefill.source[slot + i][:, : prefill.start]
            cache[:, prefill.start :] = new
        positions = torch.arange(prefill.stop, device=self._device)
        behind = positions[prefill.start :, None] - positions
        return masked_attention(query, keys, values, (behind >= 0) & (behind < (layer.window or prefill.stop)), layer)

    def _decode(self, slot: int, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        heads, count, dim = key.shape
        if (heads, layer.window) not in self._groupings:
            self._groupings[heads, layer.window] = _PrefixGroups(self._samples, heads, layer.window, self._device)
        groups = self._groupings[heads, layer.window]
        prefix_count = groups.prefix_count
        widths = groups.widths
        prefix_keys, prefix_values = (
            t[:prefix_count, :, : widths[0]].flatten(0, 1) for t in self._prefixes[slot : slot + 2]
        )
        tail_keys, tail_values = (t[:count, :, : widths[1]].flatten(0, 1) for t in self._tails[slot : slot + 2])
        for cache, new in ((tail_keys, key), (tail_values, value)):
            new = new.transpose(0, 1).reshape(count * heads, 1, -1)
            cache.scatter_(1, groups.cached.expand_as(new), new)
        query = query.transpose(0, 1).reshape(count * heads, -1, dim)  # query heads of one key head become rows
        scores = torch.cat([groups.by_prefix(query, prefix_keys.mT), query.bmm(tail_keys.mT)], dim=-1)
        if layer.softcap:
            scores = layer.cap(scores.float() * layer.scale) + groups.mask
        else:
            scores = groups.mask.add(scores, alpha=layer.scale)
        on_prefix, on_tail = scores.softmax(-1).to(value.dtype).split_with_sizes(widths, -1)
        return groups.by_prefix(on_prefix, prefix_values).baddbmm_(on_tail, tail_values).view(count, -1, value.shape[2])


class _PrefixGroups:
    """Groups samples by their prefix, so that one product reads each prefix. Rows are samples times key heads."""

    def __init__(self, samples: list[_Sample], heads: int, window: int | None, device: torch.device) -> None:
        members: dict[int, list[int]] = {}
        for row, sample in enumerate(samples):
            members.setdefault(sample.prefix.row, []).append(row)
        self.prefix_count = max(members) + 1
        rows = np.arange(len(samples) * heads).reshape(-1, heads)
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

        lengths = np.array([(len(sample.prefix.tokens), sample.cached) for sample in samples]).repeat(heads, 0).T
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
