"""Reading the PEFT adapter that a run starts from, and checking that Baton's LoRA can hold it exactly."""

from __future__ import annotations

import hashlib
import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from baton.actors.train import lora
from baton.actors.train.adapter_layout import AdapterLayout
from baton.config.schema import LoraConfig
from baton.controller.preflight.model_checks import is_adapter
from baton.errors import ConfigError, one_line
from baton.models.pretrained import some_of

_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_(?P<factor>[AB])\.weight")
_Shapes = dict[str, dict[str, tuple[int, ...]]]  # by layer, then by factor
# Settings that Baton reads, or that do not change what the saved tensors compute. Any other must be off.
_HARMLESS = {
    *("peft_type", "task_type", "peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
}
# The other initialisations, such as PiSSA and LoftQ, also change the base model's weights.
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_MERGE = "Merge it into its base model with peft's merge_and_unload(), and start from that."


@dataclass
class Adapter:
    """A plain LoRA adapter on this machine. `key` is the config key that named it, for messages."""

    key: str
    folder: Path
    settings: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def open(cls, key: str, name: str, revision: str | None) -> Adapter:
        """Downloads an adapter that is on the hub. Refuses one that is more than plain LoRA."""
        if not is_adapter(name, revision):
            hint = " A LoRA run's adapter is its model/adapter, or `baton export --adapter` writes one."
            problem = f"{key}: '{name}' is neither a folder nor a hub repository with an adapter_config.json."
            raise ConfigError(f"{key}: {name} has no adapter_config.json.{hint}" if Path(name).is_dir() else problem)
        try:
            settings = dict(json.loads(Path(cached_file(name, "adapter_config.json", revision=revision)).read_bytes()))
            _check_settings(key, settings)
            weights = Path(cached_file(name, _WEIGHTS, revision=revision))
            with safetensors.safe_open(weights, "pt") as file:
                shapes = {tensor: tuple(file.get_slice(tensor).get_shape()) for tensor in file.offset_keys()}
        except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
            raise ConfigError(
                f"{key}: cannot read adapter_config.json and {_WEIGHTS} in {name}. {one_line(error)}"
            ) from None
        if others := [tensor for tensor in shapes if not _FACTOR.fullmatch(tensor)]:
            raise ConfigError(f"{key}: Baton's LoRA has no place for {some_of(others)}. {_MERGE}")
        if not shapes:
            raise ConfigError(f"{key}: {weights} holds no tensors.")
        return cls(key, weights.parent.absolute(), settings, shapes)

    def fingerprint(self) -> str:
        with (self.folder / _WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def tower_layers(self, layout: AdapterLayout) -> list[str]:
        layers = {_FACTOR.sub(r"\g<layer>", tensor) for tensor in self.shapes}
        return sorted(layer for layer in layers if layout.own_name(layer) is None)

    def lora_config(self, given: LoraConfig, layout: AdapterLayout) -> LoraConfig:
        """The settings that give the model, which needs no weights, exactly this adapter's layers and scale."""
        model = layout.host
        rank, alpha = self.settings["r"], float(self.settings["lora_alpha"])
        if self.settings.get("use_rslora"):
            alpha *= math.sqrt(rank)  # it divides by the square root of the rank, and Baton by the rank
        shapes = self._shapes_by_layer(layout)
        adapted = set(shapes)
        self._check_shapes(model, shapes, rank)
        conflicts = {
            "rank": given.rank not in (None, rank),
            "alpha": given.alpha not in (LoraConfig().alpha, alpha),
            "targets": bool(given.targets) and _layers_of(model, given.targets) != adapted,
        }
        found = replace(given, adapter=str(self.folder), rank=rank, alpha=alpha, targets=_targets_for(model, adapted))
        problems = [
            f"lora.{name}: the adapter has {getattr(found, name)}, which cannot be changed. Remove lora.{name}."
            for name, conflicting in conflicts.items()
            if conflicting
        ]
        if problems:
            raise ConfigError(*problems)
        return found

    def _shapes_by_layer(self, layout: AdapterLayout) -> _Shapes:
        """By the host's names. Of a tower's layers, it has those that `lora.targets` can name."""
        targetable = _layers_of(layout.host, [])
        shapes: _Shapes = {}
        for tensor, shape in self.shapes.items():
            layer, factor = _FACTOR.sub(r"\g<layer> \g<factor>", tensor).split()
            if own := layout.own_name(layer):
                shapes.setdefault(layout.host_name(own), {})[factor] = shape
            elif layer in targetable:
                shapes.setdefault(layer, {})[factor] = shape
        if not any(map(layout.own_name, shapes)):
            raise ConfigError(f"{self.key}: it adapts no layer of the base model's language model.")
        return shapes

    def _check_shapes(self, model: Any, shapes: _Shapes, rank: int) -> None:
        if outside := sorted(shapes.keys() - _layers_of(model, [])):
            if outside[0] in dict(model.named_modules()):
                raise ConfigError(
                    f"{self.key}: it adapts {outside[0]}, and Baton adapts only the blocks' linear layers. {_MERGE}"
                )
            raise ConfigError(f"{self.key}: it adapts {outside[0]}, which the base model does not have.")
        for name in sorted(shapes):
            layer = model.get_submodule(name)
            outputs, inputs = reversed(layer.weight.shape) if isinstance(layer, Conv1D) else layer.weight.shape
            for factor, expected in (("A", (rank, inputs)), ("B", (outputs, rank))):
                found = shapes[name].get(factor)
                if found != expected:
                    raise ConfigError(
                        f"{self.key}: it does not fit the base model. {name}.lora_{factor} should have the shape "
                        f"{expected}, but {f'has {found}' if found else 'is missing'}."
                    )


def _check_settings(key: str, settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise ConfigError(f"{key}: its peft_type is {settings.get('peft_type')}, and Baton trains only LORA adapters.")
    unsupported = [
        name
        for name, value in settings.items()
        if value and name not in _HARMLESS and value not in _PLAIN_VALUES.get(name, ())
    ]
    if unsupported:
        raise ConfigError(f"{key}: the adapter sets {', '.join(unsupported)}, which Baton's LoRA lacks. {_MERGE}")
    if not all(isinstance(settings.get(name), int | float) and settings[name] > 0 for name in ("r", "lora_alpha")):
        raise ConfigError(f"{key}: r and lora_alpha in its adapter_config.json must be positive numbers.")


def _layers_of(model: torch.nn.Module, targets: Any) -> set[str]:
    return set(lora.target_names(model, targets))


def _targets_for(model: torch.nn.Module, adapted: set[str]) -> list[str]:
    """Kinds of layer such as `q_proj`; or single layers, for an adapter that covers only some blocks."""
    kinds = sorted({name.rpartition(".")[2] for name in adapted})
    return kinds if _layers_of(model, kinds) == adapted else sorted(adapted)
