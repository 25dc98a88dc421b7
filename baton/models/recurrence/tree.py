"""Recurrent layers along a packed prefix tree: each branch starts from its parent's state.

States are kept only at every 64th position, where the kernels end their chunks. A branch that leaves between two of
them scans the few tokens in between again. That costs less than a call for each fork, because a group's replies tend
to part one by one over their first tokens.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from baton.models.recurrence.scans import Scan

_CHUNK = 64


@dataclass(eq=False)
class _Piece:
    """Consecutive tokens of one sequence, which are scanned in one go."""

    tokens: np.ndarray  # their places in the pack
    parent: _Piece | None  # the piece whose last state it starts from
    is_leaf: bool = True

    @cached_property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0


@dataclass
class _Plan:
    calls: list[list[_Piece]]  # the pieces of one call are scanned side by side, and parents come in earlier calls
    shapes: list[tuple[int, int]]  # each call's pieces and tokens
    inputs: Tensor  # the pack's tokens as the calls read them
    outputs: Tensor  # for each token of the pack, a place among the calls' outputs


class TreeRecurrence:
    """A `Recur` for one pack, which lists its tree depth first. The tokens' positions give the tree's shape."""

    def __init__(self, positions: np.ndarray, device: torch.device) -> None:
        self._positions = positions
        self._device = device

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        plan = self._plan
        sizes = [rows * length for rows, length in plan.shapes]
        by_call = zip(*(tensor.index_select(0, plan.inputs).split(sizes) for tensor in inputs))
        states: dict[_Piece | None, Tensor] = {}
        outputs = []
        for pieces, shape, tensors in zip(plan.calls, plan.shapes, by_call):
            before = torch.stack([states[piece.parent] for piece in pieces]) if pieces[0].parent else None
            output, after = scan.run([tensor.unflatten(0, shape) for tensor in tensors], before)
            outputs.append(output.flatten(0, 1))
            if not pieces[0].is_leaf:
                states.update(zip(pieces, after))
        return torch.cat(outputs).index_select(0, plan.outputs)

    @cached_property
    def _plan(self) -> _Plan:
        calls = _side_by_side(_cut_into_pieces(self._positions))
        shapes = [(len(pieces), max(len(piece.tokens) for piece in pieces)) for pieces in calls]
        rows = [(piece.tokens, length) for pieces, (_, length) in zip(calls, shapes) for piece in pieces]
        # Padding repeats a piece's last token, so a token's first place among the inputs is never padding.
        inputs = np.concatenate([np.pad(tokens, (0, length - len(tokens)), "edge") for tokens, length in rows])
        _, outputs = np.unique(inputs, return_index=True)
        return _Plan(calls, shapes, *(torch.as_tensor(array, device=self._device) for array in (inputs, outputs)))


def _cut_into_pieces(positions: np.ndarray) -> list[_Piece]:
    starts = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1), len(positions)]
    branches = []  # the tokens to scan, and the token whose state they start from
    path = np.zeros(0, np.int64)
    for start, stop in pairwise(starts):
        path = np.concatenate([path[: positions[start]], np.arange(start, stop)])
        first = positions[start] // _CHUNK * _CHUNK
        branches.append((path[first:], path[first - 1] if first else -1))
    is_kept = np.isin(np.arange(len(positions)), [token for _, token in branches])
    ending_at: dict[int, _Piece] = {}
    pieces = []
    for tokens, before in branches:
        parent = ending_at.get(before)
        for part in np.split(tokens, np.flatnonzero(is_kept[tokens]) + 1):
            pieces.append(_Piece(part, parent, is_leaf=not is_kept[part[-1]]))
            parent = ending_at[part[-1]] = pieces[-1]
    return pieces


def _side_by_side(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Padding would spoil a state, so only leaves are padded. They go last, with others of about their length."""
    calls = defaultdict(list)
    for piece in pieces:
        length = len(piece.tokens)
        if piece.is_leaf:
            calls[math.inf, piece.parent is None, math.ceil(math.log(math.ceil(length / _CHUNK), 1.5))].append(piece)
        else:
            calls[piece.depth, piece.parent is None, length].append(piece)
    return [calls[key] for key in sorted(calls)]
