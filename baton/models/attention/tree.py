"""Attention along a packed prefix tree. A dense mask costs the square of the pack's length, so long packs avoid it."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from baton.models.attention.branches import Branch, attend_by_branch, find_branches
from baton.models.attention.packed import Layer, masked_attention

_BLOCK = 192
_FLEX_FROM = 2048  # below this, the dense mask is about as fast on a GPU and needs no compiling
_FLEX_TILE = 128


class TreeAttention:
    """An `Attend` for one pack. Token i is visible to the tokens from i up to `ends[i]`, which are its subtree."""

    def __init__(self, positions: Tensor, ends: Tensor, block: int | None = None) -> None:
        self._positions = positions
        self._ends = ends
        self._block = block or (_FLEX_FROM if ends.is_cuda else _BLOCK)
        self._index = torch.arange(len(ends), device=ends.device)
        self._masks: dict[int | None, Any] = {}
        self._branches: list[Branch] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        length = len(self._index)
        if length <= self._block:
            if layer.window not in self._masks:
                self._masks[layer.window] = self._visible(self._index[:, None], self._index, layer.window)
            return masked_attention(query, key, value, self._masks[layer.window], layer)
        if query.is_cuda and 16 <= min(query.shape[-1], value.shape[-1]) <= query.shape[-1] <= 256:
            return self._flex(query, key, value, layer)
        if query.is_cpu and not (layer.window or layer.softcap) and key.shape == value.shape:
            self._branches = self._branches or find_branches(self._ends, query.dtype)
            return attend_by_branch(query, key, value, self._branches, layer.scale, layer.sinks)
        attend = partial(checkpoint, self._attend_block, use_reentrant=False)  # or it would keep each block's keys
        blocks = enumerate(query.split(self._block, dim=1))
        return torch.cat([attend(block, key, value, i * self._block, layer) for i, block in blocks])

    def _visible(self, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
        visible = (keys <= queries) & (queries < self._ends[keys])
        return visible if window is None else visible & (self._positions[queries] - self._positions[keys] < window)

    def _attend_block(self, query: Tensor, key: Tensor, value: Tensor, start: int, layer: Layer) -> Tensor:
        """A block of queries needs only its own keys and the ancestors of its first token."""
        stop = start + query.shape[1]
        keys = torch.nonzero(self._ends[:stop] > start)[:, 0]
        visible = self._visible(self._index[start:stop, None], keys, layer.window)
        return masked_attention(query, key.index_select(1, keys), value.index_select(1, keys), visible, layer)

    def _flex(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        from torch.nn.attention.flex_attention import AuxRequest

        if layer.window not in self._masks:
            self._masks[layer.window] = self._block_mask(layer.window)
        cap = layer.softcap
        output, extras = _compiled_flex()(
            query[None].contiguous(),
            key[None].contiguous(),
            value[None].contiguous(),
            score_mod=_soft_cap(cap) if cap else None,
            block_mask=self._masks[layer.window],
            scale=layer.scale,
            enable_gqa=True,
            return_aux=AuxRequest(lse=layer.sinks is not None),
        )
        if layer.sinks is not None:  # the keys keep the share of the softmax that the sink leaves them
            output = (output * (extras.lse - layer.sinks[:, None]).sigmoid()[..., None]).to(output.dtype)
        return output[0].transpose(0, 1)

    def _block_mask(self, window: int | None) -> Any:
        """Works out which tiles are empty, mixed or full from each tile's extremes, without building the dense mask."""
        from torch.nn.attention.flex_attention import BlockMask

        length = len(self._index)
        padding = -length % _FLEX_TILE
        ends, positions = (torch.nn.functional.pad(t.int(), (0, padding)) for t in (self._ends, self._positions))
        reach = torch.tensor(window or length, device=ends.device)
        tile_ends = ends.view(-1, _FLEX_TILE)
        tile_positions = positions.view(-1, _FLEX_TILE)
        first = self._index[::_FLEX_TILE]
        some = (first <= first[:, None]) & (first[:, None] < tile_ends.amax(1))
        some &= tile_positions.amin(1)[:, None] - tile_positions.amax(1) < reach
        full = (first < first[:, None]) & (first[:, None] + _FLEX_TILE <= tile_ends.amin(1))
        full &= tile_positions.amax(1)[:, None] - tile_positions.amin(1) < reach

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < reach)

        def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
            order = tiles.int().argsort(dim=1, descending=True, stable=True)
            return tiles.sum(1).int()[None, None], order.int()[None, None]

        return BlockMask.from_kv_blocks(
            *listed(some & ~full), *listed(full), _FLEX_TILE, visible, seq_lengths=(length, length)
        )


@cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)


@cache
def _soft_cap(cap: float) -> Any:
    return lambda score, *_: torch.tanh(score / cap) * cap
