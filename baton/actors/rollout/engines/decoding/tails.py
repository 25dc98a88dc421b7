"""Describes the samples that decode a token to the device, as one vector of integers.

The vector's length and the shapes of all that is computed from it depend on a `Shape` alone. So a recorded pass can be
replayed on other samples, by overwriting the vector.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_COLUMNS = 5  # a Tail's fields, and its place among the samples of its prefix


class Tail(NamedTuple):
    """A sample that decodes a token. Its row among the tails is its place in the pass."""

    token: int
    prefix_row: int
    prefix_length: int
    cached: int  # how many of its own tokens have been through the model


class Shape(NamedTuple):
    """How much of the cache a pass reads. Whatever is beyond the samples' needs is padding."""

    rows: int
    prefixes: int
    group: int  # samples of one prefix
    prefix_tokens: int
    tail_tokens: int


def least_shape(tails: list[Tail]) -> Shape:
    groups = Counter(tail.prefix_row for tail in tails)
    return Shape(
        rows=len(tails),
        prefixes=max(groups) + 1,
        group=max(groups.values()),
        prefix_tokens=max(tail.prefix_length for tail in tails),
        tail_tokens=max(tail.cached for tail in tails) + 1,
    )


def encode(tails: list[Tail], shape: Shape) -> Tensor:
    """On the CPU. A padding row is all zeros: a first token with no prefix, which sees only itself."""
    columns = np.zeros((_COLUMNS, shape.rows), np.int64)
    members = np.zeros((shape.prefixes, shape.group), np.int64)  # the rows of each prefix, padded with row 0
    counts = [0] * shape.prefixes
    places = []
    for tail in tails:
        places.append(counts[tail.prefix_row])
        counts[tail.prefix_row] += 1
    columns[:, : len(tails)] = [*zip(*tails), places]
    members[[tail.prefix_row for tail in tails], places] = np.arange(len(tails))
    return torch.from_numpy(np.concatenate([columns.ravel(), members.ravel()]))


class Tails:
    """What `encode` gave, on the model's device, for one pass. Nothing here reads a value back from the device."""

    def __init__(self, encoded: Tensor, shape: Shape) -> None:
        self.shape = shape
        columns, members = encoded.split_with_sizes([_COLUMNS * shape.rows, shape.prefixes * shape.group])
        self.tokens, self.prefix_rows, self.prefix_lengths, self.cached, self.places = columns.view(_COLUMNS, -1)
        self.members = members.view(shape.prefixes, shape.group)
        self.positions = self.prefix_lengths + self.cached


class PrefixGroups:
    """Groups samples by their prefix, so that one product reads each prefix. Rows are samples times key heads."""

    def __init__(self, tails: Tails, heads: int, window: int | None) -> None:
        shape = tails.shape
        device = tails.tokens.device
        head = torch.arange(heads, device=device)
        # `_grouped_rows` lists the rows of each prefix and head. `_places` is where each row is in that list.
        self._grouped_rows = (tails.members[:, None] * heads + head[:, None]).flatten()
        self._places = ((tails.prefix_rows[:, None] * heads + head) * shape.group + tails.places[:, None]).flatten()

        length, self.cached = (
            column[:, None].expand(-1, heads).reshape(-1, 1, 1) for column in (tails.prefix_lengths, tails.cached)
        )
        in_prefix = torch.arange(shape.prefix_tokens, device=device)
        in_tail = torch.arange(shape.tail_tokens, device=device)
        hidden = torch.cat([in_prefix >= length, in_tail > self.cached], dim=-1)
        if window is not None:
            hidden |= torch.cat([length + self.cached - in_prefix, self.cached - in_tail], dim=-1) >= window
        self.mask = torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)

    def group(self, rows: Tensor, count: int) -> Tensor:
        """From [rows, n, k] to [count, group x n, k], where `count` is prefixes times key heads."""
        return rows.index_select(0, self._grouped_rows).view(count, -1, rows.shape[2])

    def ungroup(self, grouped: Tensor, n: int) -> Tensor:
        """From [count, group x n, m] back to [rows, n, m]."""
        return grouped.view(-1, n, grouped.shape[2]).index_select(0, self._places)
