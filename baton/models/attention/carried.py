"""Attention across passes: one pass computes a prefix, and later passes attend to its keys and values.

The later backward passes add up the gradient of those keys and values. The prefix's own backward pass comes last, and
takes the sum down through the model.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from baton.models.attention.packed import Attend, Layer


class CarriedPrefix:
    """One prefix's keys and values in every layer of one model."""

    def __init__(self) -> None:
        self._layers: dict[Hashable, tuple[_Carried, _Carried]] = {}

    def recording(self, attend: Attend) -> Attend:
        """For the pass over the prefix."""

        def record(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            if layer.name not in self._layers:  # activation checkpointing calls a layer again
                self._layers[layer.name] = _Carried(key), _Carried(value)
            return attend(query, key, value, layer)

        return record

    def extending(self, attend: Attend) -> Attend:
        """For a later pass. `attend` gets the prefix's keys and values before the pass's own."""

        def extend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            keys, values = self._layers[layer.name]
            return attend(query, _Prepend.apply(keys, key), _Prepend.apply(values, value), layer)

        return extend


class _Carried:
    """A layer's keys or its values, [heads, tokens, dim], with the gradient that later passes have given them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.gradient: Tensor | None = None
        if tensor.requires_grad:
            self.gradient = torch.zeros_like(tensor, dtype=torch.float32)
            tensor.register_hook(self._with_later_passes)

    def _with_later_passes(self, own: Tensor) -> Tensor:
        assert self.gradient is not None
        return (own + self.gradient).to(own.dtype)


class _Prepend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, carried: _Carried, own: Tensor) -> Tensor:
        context.carried = carried
        return torch.cat([carried.tensor, own], 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        length = context.carried.tensor.shape[1]
        context.carried.gradient += gradient[:, :length]
        return None, gradient[:, length:]
