"""The trained model as the files that `from_pretrained` reads, made without holding all of it at once."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from baton.actors.train import lora
from baton.actors.train.adapter_layout import AdapterLayout
from baton.actors.train.backends.interface import Backend
from baton.actors.weights.buckets import NamedWeight
from baton.models.loading import stays_in_float32

SHARD_BYTES = 1 << 30


def model_files(backend: Backend, leader: bool, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, bytes]]:
    """Collective. Yields each file's name and contents on the leader. Other ranks yield nothing, but must exhaust it.

    The default saves the float32 master weights, since rounding to bfloat16 would erase much of a small update.
    """
    model = backend.policy.model
    shard: dict[str, torch.Tensor] = {}
    index: dict[str, str] = {}
    total = 0

    def flush(last: bool) -> tuple[str, bytes]:
        file = "model.safetensors" if last and not index else f"model-{len(set(index.values())) + 1:05d}.safetensors"
        index.update(dict.fromkeys(shard, file))
        return file, safetensors.torch.save(shard, metadata={"format": "pt"})

    weights = backend.weights(dtype, file_layout=True)
    embedding = model.get_input_embeddings().weight
    base_is_rounded = not embedding.requires_grad and embedding.dtype == backend.dtype != torch.float32
    if leader and base_is_rounded and dtype == torch.float32:
        weights = _on_exact_base(model, weights, backend.dtype)
    for name, tensor in _as_published(model, weights):
        if not leader:
            continue
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield flush(last=False)
            shard = {}
        shard[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        total += tensor.nbytes
    yield from ((f"adapter/{name}", data) for name, data in adapter_files(backend, leader, dtype))
    if not leader:
        return
    yield flush(last=True)
    if len(set(index.values())) > 1:
        yield (
            "model.safetensors.index.json",
            json.dumps({"metadata": {"total_size": total}, "weight_map": index}).encode(),
        )
    yield from _own_code(model)
    yield from model.stored.processor_files.items()
    yield "config.json", json.dumps(_settings(model, dtype), indent=2, sort_keys=True).encode()


def _on_exact_base(model: Any, weights: Iterable[NamedWeight], held_in: torch.dtype) -> Iterator[NamedWeight]:
    """A LoRA run holds its frozen matrices in `held_in`. This puts back what that rounded off the files' values."""
    stored = model.stored
    prefix = f"{model.base_model_prefix}."
    for names, tensor in weights:
        spellings = (
            s for name in names for s in (stored.stored_names.get(name), name.removeprefix(prefix), prefix + name)
        )
        read = next((stored.held[name] for name in spellings if name in stored.held), None)
        exact = tensor if read is None or stays_in_float32(model, names[0]) else read()
        if exact.dtype != held_in and exact.shape == tensor.shape:
            exact = exact.to(tensor)
            if not torch.equal(exact, tensor):  # vectors and buffers were never rounded
                tensor = tensor + (exact - exact.to(held_in))
        yield names, tensor


def _as_published(model: Any, weights: Iterable[NamedWeight]) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights under the names that they came with, then the files' other tensors, such as a tower's, unchanged."""
    stored_names = model.stored.stored_names
    others = set(model.stored.held)
    prefix = f"{model.base_model_prefix}."
    for names, tensor in weights:
        first, *tied = names
        yield stored_names.get(first, first), tensor
        yield from ((stored_names[name], tensor) for name in tied if name in stored_names)
        # transformers adds or removes this prefix as it loads. GPT-2's files, for one, leave it out.
        for name in names:
            others -= {stored_names.get(name), name.removeprefix(prefix), prefix + name}
    yield from ((name, read()) for name, read in model.stored.held.items() if name in others)


def _settings(model: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The config.json that the model came with, corrected for what is different about the export."""
    stored = model.stored
    settings = copy.deepcopy(stored.settings)
    settings["dtype"] = None
    if not stored.has_tower:
        settings["architectures"] = [type(model).__name__]
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    sections = [(settings, stored.config)]
    if stored.has_tower and settings.get("text_config"):
        sections.append((settings["text_config"], stored.config.text_config))
    for section, config in sections:
        section.pop("quantization_config", None)
        section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, str(dtype).removeprefix("torch."))
        if not is_tied and getattr(config, "tie_word_embeddings", False):
            section["tie_word_embeddings"] = False  # transformers overlooks a wrong value, and vLLM would drop the head
    return settings


def adapter_files(backend: Backend, leader: bool, dtype: torch.dtype) -> Iterator[tuple[str, bytes]]:
    """Like `model_files`, for the PEFT adapter alone. A model without LoRA has no such files."""
    adapters = {
        name: backend.gather(parameter, dtype).cpu()
        for name, parameter in backend.trained().items()
        if lora.base_name(name) is None
    }
    if leader and adapters:
        layout = AdapterLayout(backend.policy.model)
        adapters = {lora.saved_name(name, layout): tensor for name, tensor in adapters.items()}
        (settings,) = backend.policy.model.peft_config.values()
        fields = settings.to_dict() | {"target_modules": lora.saved_targets(backend.policy.model, layout)}
        yield "adapter_model.safetensors", safetensors.torch.save(adapters, metadata={"format": "pt"})
        yield "adapter_config.json", json.dumps(fields, default=sorted, indent=1).encode()


def _own_code(model: Any) -> Iterator[tuple[str, bytes]]:
    """The Python files of a model that was loaded with `trust_remote_code`."""
    from transformers.dynamic_module_utils import get_relative_import_files

    own = [kind for kind in (type(model), type(model.config)) if kind.__module__.startswith("transformers_modules.")]
    files = {inspect.getfile(kind) for kind in own}
    files.update(imported for file in list(files) for imported in get_relative_import_files(file))
    for file in map(Path, sorted(files)):
        yield file.name, file.read_bytes()
