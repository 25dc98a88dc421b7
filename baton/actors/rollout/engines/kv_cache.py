"""Where the built-in engine keeps keys and values."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from baton.models.tokens import shared_length

Shapes = list[tuple[int, int]]  # (heads, dim) of layer 0's keys, layer 0's values, layer 1's keys, ...


class KVBuffer:
    """Keys and values of one sequence per row, as tensors [rows, heads, tokens, dim] that attention reads in place."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        self.tensors = [torch.zeros(0, heads, 0, dim, dtype=dtype, device=device) for heads, dim in shapes]

    def reserve(self, rows: int, tokens: int) -> None:
        """Makes room, keeping what lies in the first `rows` and `tokens`."""
        old_rows, _, old_tokens, _ = self.tensors[0].shape
        if rows <= old_rows and tokens <= old_tokens:
            return
        rows = math.ceil(rows / 4) * 4  # rounded up, so that it seldom has to grow
        tokens = math.ceil(tokens / 32) * 32
        for i, old in enumerate(self.tensors):
            new = old.new_zeros(rows, old.shape[1], tokens, old.shape[3])
            new[:old_rows, :, :old_tokens] = old[:rows, :, :tokens]
            self.tensors[i] = new

    def read(self, row: int, length: int) -> list[Tensor]:
        return [tensor[row, :, :length] for tensor in self.tensors]

    def move(self, source: int, target: int, length: int) -> None:
        if source != target and length:
            torch._foreach_copy_(self.read(target, length), self.read(source, length))


class PrefixCache:
    """Keys and values of finished sequences that a later prompt may continue. Evicts the least recently used."""

    def __init__(self, max_tokens: int, max_entries: int = 1024) -> None:
        self._entries: list[tuple[np.ndarray, list[Tensor]]] = []
        self._max_tokens = max_tokens
        self._max_entries = max_entries

    def add(self, tokens: np.ndarray, tensors: list[Tensor]) -> None:
        self._entries = [entry for entry in self._entries if shared_length(entry[0], tokens) < len(entry[0])]
        self._entries.append((tokens, tensors))
        total = sum(len(entry[0]) for entry in self._entries)
        while total > self._max_tokens or len(self._entries) > self._max_entries:
            total -= len(self._entries.pop(0)[0])

    def longest_match(self, tokens: np.ndarray) -> tuple[int, list[Tensor]]:
        if not self._entries:
            return 0, []
        length, index = max((shared_length(entry[0], tokens), i) for i, entry in enumerate(self._entries))
        self._entries.append(self._entries.pop(index))
        return length, self._entries[-1][1]
