"""Continuous batching for a transformers model: one forward pass decodes every live sample and prefills new prompts.

A prompt's keys and values are stored once, as a prefix, however many samples follow it. Each sample's own tokens are
its tail. A decoding step reads each prefix once for all of its samples, and copies nothing. A recurrent layer has a
state for each prefix, and a copy of it for each tail.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.actors.rollout.engines.decoding.cache import Cached, CacheRows, PrefixCache, reusable_length
from baton.actors.rollout.engines.decoding.cached_pass import CachedPass, Prefill
from baton.actors.rollout.engines.decoding.fused_llama import FusedLlama
from baton.actors.rollout.engines.decoding.interface import Shortcut
from baton.actors.rollout.engines.decoding.tails import Shape, Tail, Tails, encode, least_shape
from baton.models.attention.packed import describe_pass, run_packed
from baton.models.experts import ExpertLayers

PREFILL_TOKENS = 2048  # in one pass
_SPARE = 1.25  # the most that the rows may hold with room to spare, against the cache's size
_TAIL_GROWTH = 4  # when the longest tail fills its row, the rows become this many times as long


@dataclass(eq=False)
class _Prefix:
    tokens: np.ndarray
    row: int
    filled: int = 0  # how many of its tokens have been prefilled
    logits: Tensor | None = None  # after its last token
    samples: int = 0
    is_current: bool = True  # the weights have not changed since it was added, so other samples may use it


@dataclass(eq=False)
class _Sample:
    prefix: _Prefix
    max_tokens: int
    tail: list[int] = field(default_factory=list)  # sampled tokens
    cached: int = 0  # how many of them have been through the model
    row: int | None = None


class BatchDecoder:
    """A `Decoder` that keeps up to `cache_bytes` for live samples, and as much again in its prefix cache."""

    def __init__(
        self,
        model: Any,
        cache_bytes: int,
        fuse: bool,
        experts: ExpertLayers | None = None,
        prefill_tokens: int = PREFILL_TOKENS,
    ) -> None:
        self._model = model
        self._cache_bytes = cache_bytes
        self._experts = experts
        self._prefill_tokens = prefill_tokens
        found = describe_pass(model)
        self.run = FusedLlama(model, found.layers) if fuse else partial(run_packed, model)
        record = [experts.record().transpose(0, 1)] if experts else []
        self._one_token = Cached(found.keys_and_values + record, found.states)
        self._token_bytes = sum(tensor.nbytes for tensor in self._one_token.by_token)
        self._state_bytes = sum(state.nbytes for state in found.states)
        self.prefilled = 0
        self.shortcut: Shortcut | None = None
        self.shortcut_note = ""  # for the user: whether there is one, or why not
        self.clear()

    def __str__(self) -> str:
        return ("batches, with a fused pass" if isinstance(self.run, FusedLlama) else "batches") + self.shortcut_note

    def clear(self) -> None:
        if self.shortcut:
            self.shortcut.clear()
        self._samples: dict[Hashable, _Sample] = {}
        self._prefixes: list[_Prefix] = []  # by row
        self._tails: list[_Sample] = []  # by row
        self._prefix_rows = CacheRows(self._one_token)
        self._tail_rows = CacheRows(self._one_token)
        self._prefix_cache = PrefixCache(self._cache_bytes)

    def weights_changed(self) -> None:
        self._prefix_cache = PrefixCache(self._cache_bytes)
        for prefix in self._prefixes:
            prefix.is_current = False

    def add(self, key: Hashable, prompt: list[int], max_tokens: int) -> bool:
        tokens = np.array(prompt)
        prefix = next((p for p in self._prefixes if p.is_current and np.array_equal(p.tokens, tokens)), None)
        prefix_lengths = [len(other.tokens) for other in self._prefixes] + ([] if prefix else [len(tokens)])
        tail_lengths = [sample.max_tokens for sample in self._samples.values()] + [max_tokens]
        needed = sum(self._bytes_for(len(lengths), max(lengths)) for lengths in (prefix_lengths, tail_lengths))
        if self._samples and needed > self._cache_bytes:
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
        if prefix.filled and prefix.is_current and (keep or not prefix.samples):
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
        self._make_room()
        self._start_tails()
        prefills = self._plan_prefills()
        decoded = self._forward(prefills) if self._tails or prefills else torch.empty(0)
        keys = {sample: key for key, sample in self._samples.items()}
        starting = {s: s.prefix.logits[None] for s in keys if not s.tail and s.prefix.logits is not None}
        logits = torch.cat([decoded.to(self._model.device), *starting.values()]) if starting else decoded
        return [keys[sample] for sample in [*self._tails, *starting]], logits

    def experts(self, key: Hashable, start: int) -> np.ndarray:
        sample = self._samples[key]
        length = len(sample.prefix.tokens)
        parts = [self._prefix_rows.by_token[-1][sample.prefix.row, :, start:length]]
        if sample.row is not None:
            parts.append(self._tail_rows.by_token[-1][sample.row, :, max(start - length, 0) : sample.cached])
        return torch.cat(parts, dim=1).transpose(0, 1).cpu().numpy()

    def _bytes_for(self, rows: int, tokens: int) -> int:
        return rows * (tokens * self._token_bytes + self._state_bytes)

    def _make_room(self) -> None:
        """Growing copies the cache, so it leaves room to spare, though no more than the samples may use.

        While memory allows, neither side shrinks, and under a graph each tail gets all its room at once. The cache
        then soon stops moving.
        """
        samples = self._samples.values()
        prompt = max(len(prefix.tokens) for prefix in self._prefixes)
        tail = max(len(sample.tail) for sample in samples)
        tails = len(samples) if tail else 0
        if self._prefix_rows.has_room(len(self._prefixes), prompt) and self._tail_rows.has_room(tails, tail):
            return
        if self.shortcut:
            self.shortcut.clear()
        limit = max(tail, *(sample.max_tokens for sample in samples))
        needed = {self._prefix_rows: (len(self._prefixes), prompt), self._tail_rows: (tails, tail)}
        least = {
            self._prefix_rows: (len(self._prefixes), prompt + prompt // 4),
            self._tail_rows: (tails, min(_TAIL_GROWTH * tail, limit)),
        }
        is_fixed = self.shortcut and self.shortcut.fixes_addresses
        wanted = least | ({self._tail_rows: (tails, limit)} if is_fixed else {})
        ample = {
            cache: (cache.rows, cache.tokens) if cache.has_room(*needed[cache]) else cache.grown_to(*wanted[cache])
            for cache in needed
        }
        fits = sum(self._bytes_for(*size) for size in ample.values()) <= _SPARE * self._cache_bytes
        sizes = ample if fits else least
        for cache in sorted(sizes, key=lambda cache: not cache.has_room(*sizes[cache])):  # one that shrinks goes first
            cache.resize(*sizes[cache])

    def _start_tails(self) -> None:
        """A sample gets a row once it has a token. It starts from its prefix's recurrent states."""
        new = [sample for sample in self._samples.values() if sample.tail and sample.row is None]
        for sample in new:
            sample.row = len(self._tails)
            self._tails.append(sample)
            if self._one_token.states:
                self._tail_rows.write(sample.row, self._prefix_rows.read(sample.prefix.row, 0))

    def _plan_prefills(self) -> list[Prefill]:
        """Oldest prompts first. A prompt copies what it shares with a cached sequence or with any earlier prompt."""
        prefills = []
        budget = self._prefill_tokens
        for prefix in dict.fromkeys(sample.prefix for sample in self._samples.values()):
            if prefix.filled == len(prefix.tokens) or budget == 0:
                continue
            start, source = (prefix.filled, None) if prefix.filled else self._longest_match(prefix.tokens[:-1])
            prefix.filled = min(len(prefix.tokens), start + budget)
            budget -= prefix.filled - start
            prefills.append(Prefill(prefix.row, start, prefix.filled, source))
        self.prefilled += self._prefill_tokens - budget
        return prefills

    def _longest_match(self, tokens: np.ndarray) -> tuple[int, Cached | None]:
        length, source = self._prefix_cache.longest_match(tokens)
        has_states = bool(self._one_token.states)
        current = [prefix for prefix in self._prefixes if prefix.is_current]
        matches = ((reusable_length(p.tokens[: p.filled], tokens, has_states), p.row) for p in current)
        live, row = max(matches, default=(0, 0))
        return (live, self._prefix_rows.read(row, live)) if live > length else (length, source)

    def _forward(self, prefills: list[Prefill]) -> Tensor:
        tails = [Tail(s.tail[-1], s.prefix.row, len(s.prefix.tokens), s.cached) for s in self._tails]
        if prefills:
            logits = self._prefill_and_decode(prefills, tails)
        elif self.shortcut:
            logits = self.shortcut.run(self._decode, tails, self._prefix_rows, self._tail_rows)
        else:
            logits = self._decode(*self._on_device(tails))
        for sample in self._tails:
            sample.cached += 1
        for prefill, row in zip(prefills, logits[len(tails) :]):
            prefix = self._prefixes[prefill.row]
            if prefill.stop == len(prefix.tokens):
                prefix.logits = row.clone()
        return logits[: len(tails)]

    def _on_device(self, tails: list[Tail]) -> tuple[Tensor, Shape]:
        shape = least_shape(tails)
        return encode(tails, shape).to(self._model.device), shape

    def _decode(self, encoded: Tensor, shape: Shape) -> Tensor:
        """A pass that a graph can hold: its arguments and the cache are all that it reads of the samples."""
        tails = Tails(encoded, shape)
        return self._pass(tails.tokens, tails.positions, torch.arange(shape.rows, device=encoded.device), tails, [])

    def _prefill_and_decode(self, prefills: list[Prefill], tails: list[Tail]) -> Tensor:
        ids = [tail.token for tail in tails]
        positions = [tail.prefix_length + tail.cached for tail in tails]
        keep = list(range(len(ids)))
        for prefill in prefills:
            ids += self._prefixes[prefill.row].tokens[prefill.start : prefill.stop].tolist()
            positions += range(prefill.start, prefill.stop)
            keep.append(len(ids) - 1)
        device = self._model.device
        inputs = torch.tensor([ids, positions], device=device)
        decoding = Tails(*self._on_device(tails)) if tails else None
        return self._pass(inputs[0], inputs[1], torch.tensor(keep, device=device), decoding, prefills)

    def _pass(
        self, ids: Tensor, positions: Tensor, keep: Tensor, tails: Tails | None, prefills: list[Prefill]
    ) -> Tensor:
        cache = CachedPass(self._prefix_rows, self._tail_rows, tails, prefills)
        logits = self.run(ids, positions, cache.attend, cache.recur, keep)
        if self._experts:
            cache.keep_experts(self._experts.record().transpose(0, 1))
        return logits

    def _add_to_prefix_cache(self, sample: _Sample, tail_length: int) -> None:
        prefix = sample.prefix
        parts = [self._prefix_rows.read(prefix.row, prefix.filled)]
        if sample.row is not None and tail_length:
            parts.append(self._tail_rows.read(sample.row, tail_length))
        tokens = np.array([*prefix.tokens[: prefix.filled], *sample.tail[:tail_length]])
        by_token = [torch.cat(pair, dim=1) for pair in zip(*(part.by_token for part in parts))]
        self._prefix_cache.add(tokens, Cached(by_token, [state.clone() for state in parts[-1].states]))
