"""LoRA adapters, through peft. The engines get merged weights, so they need know nothing of adapters."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from baton.config.schema import Config
from baton.errors import ConfigError, nearest

_NAME = "default"


def add_adapters(model: Any, blocks: Sequence[torch.nn.Module], config: Config) -> None:
    """Freezes everything else. The adapters start the same on every rank."""
    import peft

    settings = peft.LoraConfig(
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,
        target_modules=target_names(model, blocks, config.lora.targets),
        task_type="CAUSAL_LM",
        base_model_name_or_path=config.model.name,
        revision=config.model.revision,
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer
        peft.inject_adapter_in_model(settings, model, _NAME)
        torch.default_generator.manual_seed(config.seed)
        for layer in adapted_layers(model):  # again, since peft rounds them to whatever dtype the model was loaded in
            layer.lora_A.float()
            layer.reset_lora_parameters(_NAME, True)


def target_names(model: Any, blocks: Sequence[torch.nn.Module], wanted: Sequence[str]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    inside = {module for block in blocks for module in block.modules()}
    linear = [name for name, m in model.named_modules() if m in inside and type(m) in (torch.nn.Linear, Conv1D)]
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in linear))
    for target in wanted:
        if not any(name.endswith(f".{target}") for name in linear):
            raise ConfigError(
                f"lora.targets: the model's blocks have no linear layer '{target}'.{nearest(target, kinds)} "
                f"They have: {', '.join(kinds)}."
            )
    return [name for name in linear if name.endswith(tuple(f".{target}" for target in wanted or kinds))]


def adapted_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]


def base_name(name: str) -> str | None:
    """A parameter's name in the plain model, or None for an adapter's."""
    return None if ".lora_" in name else name.replace(".base_layer.", ".")


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight


def merged(layer: Any, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return weight.addmm(*((a.T, b.T) if layer.fan_in_fan_out else (b, a)), alpha=layer.scaling[_NAME])


def saved_name(name: str) -> str:
    """An adapter parameter's name in peft's files."""
    return f"base_model.model.{name.replace(f'.{_NAME}.', '.')}"


@contextmanager
def switched_off(model: torch.nn.Module) -> Iterator[None]:
    """By scale, because peft's own switch changes `requires_grad`, which FSDP does not expect."""
    layers = adapted_layers(model)
    try:
        for layer in layers:
            layer.set_scale(_NAME, 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale(_NAME, 1)
