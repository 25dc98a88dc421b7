"""What a LoRA run sends in place of its weights: two factors for each adapted layer, whose product B @ A is its change.

An engine loads the frozen base from the model's files. It keeps the factors apart from the base, because adding them to
bfloat16 weights would round a small change away.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from baton.actors.train import lora
from baton.actors.train.adapter_layout import AdapterLayout

if TYPE_CHECKING:
    from baton.actors.train.backends.interface import Backend
    from baton.actors.weights.buckets import NamedWeight


def adapted_names(model: Any, targets: Sequence[str]) -> list[str]:
    """The layers of an engine's plain model that the trainer has adapters for."""
    return lora.trained_layers(AdapterLayout(model), targets)


def factor_names(layer: str) -> tuple[str, str]:
    """The names under which a layer's A and B travel."""
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def adapter_weights(backend: Backend) -> Iterator[NamedWeight]:
    """Collective. The policy's factors, whole and in the compute dtype. B has been multiplied by alpha / rank."""
    backend.trained()  # puts the master weights back, if a forward pass has left gathered copies in their place
    for name, layer in lora.named_adapted_layers(backend.policy.model).items():
        a, b = (backend.gather(factor, torch.float32) for factor in lora.factors(layer))
        for factor_name, factor in zip(factor_names(name), (a, b * lora.scale(layer))):
            yield [factor_name], factor.to(backend.device, backend.dtype)
