"""LoRA in the built-in engine. Each adapted layer adds its adapter's output to its own, as the trainer's does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from baton.actors.weights.adapters import adapted_names, factor_names
from baton.config.schema import LoraConfig


class _Adapter:
    """One layer's factors. Updates are copied into them, so they never move in memory."""

    def __init__(self, layer: Any, rank: int) -> None:
        weight = layer.weight
        outputs, inputs = weight.shape if isinstance(layer, torch.nn.Linear) else weight.T.shape  # GPT-2's Conv1D
        self.a = torch.nn.Parameter(weight.new_zeros(rank, inputs), requires_grad=False)
        self.b = torch.nn.Parameter(weight.new_zeros(outputs, rank), requires_grad=False)

    def after_forward(self, layer: torch.nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
        return outputs + inputs[0] @ self.a.T @ self.b.T


def attach_adapters(model: Any, lora: LoraConfig) -> dict[str, Tensor]:
    """Gives the target layers adapters that change nothing yet. Returns the factors, by their names in an update."""
    assert lora.rank
    factors: dict[str, Tensor] = {}
    for name in adapted_names(model, lora.targets):
        layer = model.get_submodule(name)
        layer.baton_adapter = adapter = _Adapter(layer, lora.rank)
        layer.register_forward_hook(adapter.after_forward)
        factors.update(zip(factor_names(name), (adapter.a, adapter.b)))
    return factors


def with_adapters(product: Callable[[Tensor], Tensor], layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    """Adds the layers' adapters to a `product` that bypasses their hooks, and gives their outputs side by side."""
    ends = accumulate(layer.out_features for layer in layers)
    adapters = [
        (layer.baton_adapter, slice(end - layer.out_features, end))
        for layer, end in zip(layers, ends)
        if hasattr(layer, "baton_adapter")
    ]

    def adapted(rows: Tensor) -> Tensor:
        outputs = product(rows)
        for adapter, columns in adapters:
            outputs[:, columns].addmm_(rows @ adapter.a.T, adapter.b.T)
        return outputs

    return adapted if adapters else product
