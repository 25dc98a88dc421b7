"""Where the built-in engine keeps what the model has computed for a sequence."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.models.tokens import shared_length

_MOST_ENTRIES = 1024


class Cached(NamedTuple):
    """What is kept of one sequence."""

    by_token: list[Tensor]  # [heads, tokens, dim]: each layer's keys and values in turn, then any record of experts
    states: list[Tensor]  # of each recurrence, after the last token

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in [*self.by_token, *self.states])


def reusable_length(cached: np.ndarray, wanted: np.ndarray, has_states: bool) -> int:
    """How many of the wanted tokens a cached sequence spares. A recurrent state cannot be wound back to a fork."""
    length = shared_length(cached, wanted)
    return 0 if has_states and length < len(cached) else length


def round_up(size: int, step: int) -> int:
    """To a multiple of `step`, a power of two. Large sizes take larger steps, four for each doubling."""
    step = max(step, (1 << size.bit_length()) // 8)
    return math.ceil(size / step) * step


def _rounded(rows: int, tokens: int) -> tuple[int, int]:
    return round_up(rows, 4), math.ceil(tokens / 32) * 32


class CacheRows:
    """One sequence per row, in tensors [rows, ...] that a pass reads and writes in place."""

    def __init__(self, example: Cached) -> None:
        self.by_token = [tensor.new_zeros(0, len(tensor), 0, tensor.shape[2]) for tensor in example.by_token]
        self.states = [state.new_zeros(0, *state.shape) for state in example.states]
        self.rows = 0
        self.tokens = 0

    def has_room(self, rows: int, tokens: int) -> bool:
        return rows <= self.rows and tokens <= self.tokens

    def grown_to(self, rows: int, tokens: int) -> tuple[int, int]:
        """The size that it would have with room for these too."""
        return _rounded(max(rows, self.rows), max(tokens, self.tokens))

    def resize(self, rows: int, tokens: int) -> None:
        """Moves to new tensors of at least this size, keeping what lies in the first `rows` and `tokens`."""
        rows, tokens = _rounded(rows, tokens)
        if (rows, tokens) == (self.rows, self.tokens):
            return
        for i, old in enumerate(self.by_token):
            self.by_token[i] = old.new_zeros(rows, old.shape[1], tokens, old.shape[3])
            self.by_token[i][: self.rows, :, : self.tokens] = old[:rows, :, :tokens]
        for i, old in enumerate(self.states if rows != self.rows else []):
            self.states[i] = old.new_zeros(rows, *old.shape[1:])
            self.states[i][: self.rows] = old[:rows]
        self.rows = rows
        self.tokens = tokens

    def read(self, row: int, length: int) -> Cached:
        return Cached([tensor[row, :, :length] for tensor in self.by_token], [state[row] for state in self.states])

    def write(self, row: int, source: Cached) -> None:
        targets = [tensor[row, :, : given.shape[1]] for tensor, given in zip(self.by_token, source.by_token)]
        torch._foreach_copy_(targets + [state[row] for state in self.states], source.by_token + source.states)

    def move(self, source: int, target: int, length: int) -> None:
        if source != target and length:
            self.write(target, self.read(source, length))


class PrefixCache:
    """Finished sequences that a later prompt may continue. Evicts the least recently used."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: list[tuple[np.ndarray, Cached, int]] = []  # with their sizes in bytes
        self._max_bytes = max_bytes

    def add(self, tokens: np.ndarray, cached: Cached) -> None:
        self._entries = [entry for entry in self._entries if shared_length(entry[0], tokens) < len(entry[0])]
        self._entries.append((tokens, cached, cached.bytes))
        total = sum(size for _, _, size in self._entries)
        while total > self._max_bytes or len(self._entries) > _MOST_ENTRIES:
            total -= self._entries.pop(0)[2]

    def longest_match(self, tokens: np.ndarray) -> tuple[int, Cached | None]:
        lengths = [reusable_length(own, tokens, bool(cached.states)) for own, cached, _ in self._entries]
        length, index = max(zip(lengths, range(len(lengths))), default=(0, 0))
        if not length:
            return 0, None
        self._entries.append(self._entries.pop(index))
        return length, self._entries[-1][1]
