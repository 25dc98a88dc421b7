"""The trainer's LoRA adapters, through peft."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.actors.train.adapter_layout import AdapterLayout
from baton.config.schema import LoraConfig, ModelConfig
from baton.errors import ConfigError, nearest, one_line
from baton.models.pretrained import some_of

_NAME = "default"
_PREFIX = "base_model.model."


def add_adapters(model: Any, lora: LoraConfig, base: ModelConfig, seed: int) -> None:
    """Freezes everything else. The adapters start the same on every rank."""
    import peft

    layout = AdapterLayout(model)
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=trained_layers(layout, lora.targets),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base.name,
        revision=base.revision,
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer
        peft.inject_adapter_in_model(settings, model, _NAME)
        torch.default_generator.manual_seed(seed)
        # They are initialised again in float32, because peft rounds them to the dtype that the model was loaded in.
        for layer in adapted_layers(model):
            layer.lora_A.float()
            layer.reset_lora_parameters(_NAME, True)
    if lora.adapter:
        _load_adapters(model, layout, Path(lora.adapter))


def _load_adapters(model: Any, layout: AdapterLayout, folder: Path) -> None:
    """Sets the adapters to a PEFT folder's tensors. They must correspond one to one, so that none is lost or random."""
    import peft

    if not any((folder / name).is_file() for name in (peft.utils.SAFETENSORS_WEIGHTS_NAME, peft.utils.WEIGHTS_NAME)):
        raise ConfigError(f"lora.adapter: there is no {peft.utils.SAFETENSORS_WEIGHTS_NAME} in {folder.absolute()}.")
    try:
        tensors = peft.load_peft_weights(str(folder), device="cpu")
    except Exception as error:
        raise ConfigError(f"lora.adapter: the tensors in {folder} cannot be read. {one_line(error)}") from None
    saved = {name: tensor for key, tensor in tensors.items() if (name := _own_name(key, layout))}
    adapters = {name: parameter for name, parameter in model.named_parameters() if base_name(name) is None}
    if missing := adapters.keys() - saved.keys():
        raise ConfigError(f"lora.adapter: {folder} lacks {some_of(missing)}. Was it trained on another model?")
    if extra := saved.keys() - adapters.keys():
        raise ConfigError(f"lora.adapter: the layers in lora.targets have no place for {some_of(extra)} in {folder}.")
    if misshapen := [name for name, parameter in adapters.items() if saved[name].shape != parameter.shape]:
        raise ConfigError(f"lora.adapter: this model and lora.rank need other shapes for {some_of(misshapen)}.")
    for name, parameter in adapters.items():
        parameter.data = saved[name].to(torch.float32, copy=True)


def trained_layers(layout: AdapterLayout, wanted: Sequence[str]) -> list[str]:
    """The language model's names for the layers that get adapters. A tower's layers get none."""
    layers = [own for name in target_names(layout.host, wanted) if (own := layout.own_name(name))]
    if not layers:
        raise ConfigError("lora.targets: those layers are all in a tower, and only the language model is trained.")
    return layers


def target_names(model: Any, wanted: Sequence[str]) -> list[str]:
    """The full names of the layers that `lora.targets` stands for."""
    from transformers.pytorch_utils import Conv1D

    wanted = [] if wanted == "all-linear" else wanted
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    inside = {module for blocks in lists for module in blocks.modules()}
    linear = [name for name, m in model.named_modules() if m in inside and type(m) in (torch.nn.Linear, Conv1D)]
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in linear))
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise ConfigError(
                f"lora.targets: the model's blocks have no linear layer '{target}'.{nearest(target, kinds)} "
                f"They have: {', '.join(kinds)}."
            )
    return [name for name in linear if f".{name}".endswith(tuple(f".{target}" for target in wanted or kinds))]


def adapted_layers(model: torch.nn.Module) -> list[Any]:
    return list(named_adapted_layers(model).values())


def named_adapted_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def base_name(name: str) -> str | None:
    """A parameter's name in the plain model, or None for an adapter's."""
    return None if ".lora_" in name else name.replace(".base_layer.", ".")


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight


def scale(layer: Any) -> float:
    return layer.scaling[_NAME]


def merged(layer: Any, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The layer's weight with its adapter added in."""
    return weight.addmm(*((a.T, b.T) if layer.fan_in_fan_out else (b, a)), alpha=scale(layer))


def saved_name(name: str, layout: AdapterLayout) -> str:
    """An adapter parameter's name in peft's files."""
    layer, _, factor = name.partition(".lora_")
    return f"{_PREFIX}{layout.host_name(layer)}.lora_{factor.replace(f'.{_NAME}.', '.')}"


def _own_name(saved: str, layout: AdapterLayout) -> str | None:
    """The reverse of `saved_name`. None for a tensor that adapts a tower."""
    layer, _, factor = saved.removeprefix(_PREFIX).partition(".lora_")
    own = layout.own_name(layer)
    return own and f"{own}.lora_{factor.replace('.', f'.{_NAME}.', 1)}"


def saved_targets(model: Any, layout: AdapterLayout) -> list[str]:
    """`target_modules` in peft's files, in full. peft would keep only suffixes, which a tower or experts may share."""
    return [layout.host_name(name) for name in named_adapted_layers(model)]


@contextmanager
def switched_off(model: torch.nn.Module) -> Iterator[None]:
    """Scales the adapters to 0. peft's own switch changes `requires_grad`, which FSDP does not expect."""
    layers = adapted_layers(model)
    try:
        for layer in layers:
            layer.set_scale(_NAME, 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale(_NAME, 1)
