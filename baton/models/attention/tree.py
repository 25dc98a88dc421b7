"""Attention along a packed prefix tree. A dense mask costs the square of the pack's length, so long packs avoid it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from baton.models.attention.branches import Branch, attend_by_branch, find_branches
from baton.models.attention.packed import Layer, masked_attention

_BLOCK = 192
_FLEX_FROM = 2048  # below this, the dense mask is about as fast on a GPU and needs no compiling
_FLEX_TILE = 128
_MOST_KERNELS = 128  # one for each padded length and kind of layer. torch's own limit is 8.

_noted: dict[Any, tuple[list[Tensor], Layer]] | None = None  # in `compiling_ahead`: a call of each kind


class TreeAttention:
    """An `Attend` for one pack. Token i is visible to the tokens from i up to `ends[i]`, which are its subtree.

    There may be fewer queries than keys. They are then the last tokens', and all must see every earlier token.
    """

    def __init__(self, positions: Tensor, ends: Tensor, block: int | None = None) -> None:
        self._positions = positions
        self._ends = ends
        self._block = block or (_FLEX_FROM if ends.is_cuda else _BLOCK)
        self._index = torch.arange(len(ends), device=ends.device)
        self._masks: dict[int | None, Any] = {}
        self._branches: list[Branch] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        length = len(self._index)
        first = length - query.shape[1]
        if _noted is not None and _flex_suits(query, value):
            _note(_noted, [query, key, value], layer)
        if length <= self._block:
            if layer.window not in self._masks:
                self._masks[layer.window] = self._visible(self._index[first:, None], self._index, layer.window)
            return masked_attention(query, key, value, self._masks[layer.window], layer)
        if _flex_suits(query, value):
            return self._flex(query, key, value, layer)
        if query.is_cpu and not (layer.window or layer.softcap) and key.shape == value.shape:
            self._branches = self._branches or find_branches(self._ends, query.dtype, first)
            return attend_by_branch(query, key, value, self._branches, layer.scale, layer.sinks)
        attend = partial(checkpoint, self._attend_block, use_reentrant=False)  # or it would keep each block's keys
        blocks = enumerate(query.split(self._block, dim=1))
        return torch.cat([attend(block, key, value, first + i * self._block, layer) for i, block in blocks])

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

        length = len(self._index)
        first = length - query.shape[1]
        if layer.window not in self._masks:
            self._masks[layer.window] = self._block_mask(layer.window, first)
        query = pad(query, (0, 0, first, 0)) if first else query  # so that the same compiled kernels serve
        padding = _padded_length(length) - length
        cap = layer.softcap
        output, extras = _compiled_flex()(
            *(pad(tensor, (0, 0, 0, padding)).contiguous()[None] for tensor in (query, key, value)),
            score_mod=_soft_cap(cap) if cap else None,
            block_mask=self._masks[layer.window],
            scale=layer.scale,
            enable_gqa=True,
            return_aux=AuxRequest(lse=layer.sinks is not None),
        )
        if layer.sinks is not None:  # the keys keep the share of the softmax that the sink leaves them
            output = (output * (extras.lse - layer.sinks[:, None]).sigmoid()[..., None]).to(output.dtype)
        return output[0, :, first:length].transpose(0, 1)

    def _block_mask(self, window: int | None, first_query: int = 0) -> Any:
        """Works out which tiles are empty, mixed or full from each tile's extremes, without building the dense mask."""
        from torch.nn.attention.flex_attention import BlockMask

        length = _padded_length(len(self._index))
        index = torch.arange(length, device=self._index.device)
        padding = index[len(self._index) :]  # each of its tokens sees only itself, so its tiles cost almost nothing
        ends = torch.cat([self._ends, padding + 1]).int()
        positions = torch.cat([self._positions, torch.zeros_like(padding)]).int()
        reach = torch.tensor(window or length, device=ends.device)
        tile_ends = ends.view(-1, _FLEX_TILE)
        tile_positions = positions.view(-1, _FLEX_TILE)
        first = index[::_FLEX_TILE]
        some = (first <= first[:, None]) & (first[:, None] < tile_ends.amax(1))
        some &= tile_positions.amin(1)[:, None] - tile_positions.amax(1) < reach
        full = (first < first[:, None]) & (first[:, None] + _FLEX_TILE <= tile_ends.amin(1))
        full &= tile_positions.amax(1)[:, None] - tile_positions.amin(1) < reach
        is_wanted = first[:, None] + _FLEX_TILE > first_query  # the queries of other tiles see only their own tile
        some &= is_wanted | (first == first[:, None])
        full &= is_wanted

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < reach)

        def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
            order = tiles.int().argsort(dim=1, descending=True, stable=True)
            return tiles.sum(1).int()[None, None], order.int()[None, None]

        return BlockMask.from_kv_blocks(
            *listed(some & ~full), *listed(full), _FLEX_TILE, visible, seq_lengths=(length, length)
        )


@contextmanager
def compiling_ahead(longest: int) -> Iterator[None]:
    """Compiles every kernel that packs of up to `longest` tokens need, for the layers that run in the block.

    One token is enough for the block's pass. The kernels are compiled when it ends, forward and backward.
    """
    global _noted
    noted = _noted = {}
    try:
        yield
    finally:
        _noted = None
    length = _FLEX_FROM
    while length < longest:
        length *= 2
        for examples, layer in noted.values():
            inputs = [tensor.new_zeros(len(tensor), length, tensor.shape[2]).requires_grad_() for tensor in examples]
            index = torch.arange(length, device=inputs[0].device)
            with torch.enable_grad():
                TreeAttention(index, index + 1)._flex(inputs[0], inputs[1], inputs[2], layer).sum().backward()


def length_on_gpu(length: int) -> int:
    """How many tokens attention holds on a GPU for a pack of this length, with its padding."""
    return _padded_length(length) if length > _FLEX_FROM else length


def _note(noted: dict[Any, tuple[list[Tensor], Layer]], inputs: list[Tensor], layer: Layer) -> None:
    """A window needs no kernel of its own, since the mask reads it from a tensor."""
    sizes = tuple((len(tensor), tensor.shape[2], tensor.dtype) for tensor in inputs)
    sinks = None if layer.sinks is None else torch.zeros_like(layer.sinks)
    noted[sizes, layer.scale, layer.softcap, sinks is None] = inputs, replace(layer, sinks=sinks)


def _flex_suits(query: Tensor, value: Tensor) -> bool:
    return query.is_cuda and 16 <= min(query.shape[-1], value.shape[-1]) <= query.shape[-1] <= 256


def _padded_length(length: int) -> int:
    """The next power of two. Each length has kernels of its own, which take seconds to compile."""
    return max(_FLEX_TILE, 1 << (length - 1).bit_length())


@cache
def _compiled_flex() -> Callable[..., Any]:
    """With `fullgraph`, what cannot be compiled is an error. Without it, torch would build the dense scores instead."""
    from torch.nn.attention.flex_attention import AuxOutput, flex_attention

    compiled: Any = torch.compile(flex_attention, fullgraph=True, dynamic=False)

    def attend(*inputs: Tensor, **options: Any) -> tuple[Tensor, Any]:
        """Every input asks for a gradient, so that frozen layers and passes with no gradient use the same kernel."""
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        asking = [
            tensor if needs_gradient and tensor.requires_grad else tensor.detach().requires_grad_() for tensor in inputs
        ]
        with torch.enable_grad(), torch._dynamo.config.patch(recompile_limit=_MOST_KERNELS):
            output, extras = compiled(*asking, **options)
        if needs_gradient:
            return output, extras
        return output.detach(), AuxOutput(lse=None if extras.lse is None else extras.lse.detach())

    return attend


@cache
def _soft_cap(cap: float) -> Any:
    return lambda score, *_: torch.tanh(score / cap) * cap
