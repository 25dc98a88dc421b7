"""The trained model as the files that `from_pretrained` reads, made without holding all of it at once."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from baton.actors.train import lora
from baton.actors.train.backends.interface import Backend

SHARD_BYTES = 1 << 30


def model_files(backend: Backend, leader: bool, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, bytes]]:
    """Collective. Yields each file's name and contents on the leader. Other ranks yield nothing, but must exhaust it.

    The default saves the float32 master weights, since rounding to bfloat16 would erase much of a small update.
    """
    model = backend.policy.model
    shard: dict[str, torch.Tensor] = {}
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    buffers = [([name], tensor) for name, tensor in model.state_dict().items() if name not in parameters]
    index: dict[str, str] = {}
    total = 0

    def flush(last: bool) -> tuple[str, bytes]:
        file = "model.safetensors" if last and not index else f"model-{len(set(index.values())) + 1:05d}.safetensors"
        index.update(dict.fromkeys(shard, file))
        return file, safetensors.torch.save(shard, metadata={"format": "pt"})

    for source in (backend.weights(dtype, file_layout=True), buffers):
        for names, tensor in source:
            if not leader:
                continue
            if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
                yield flush(last=False)
                shard = {}
            shard[names[0]] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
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
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        config.tie_word_embeddings = False  # transformers overlooks a wrong value here, and vLLM would drop the head
    yield from _own_code(model)
    yield "config.json", config.to_json_string().encode()


def adapter_files(backend: Backend, leader: bool, dtype: torch.dtype) -> Iterator[tuple[str, bytes]]:
    """Like `model_files`, for the PEFT adapter alone. A model without LoRA has no such files."""
    adapters = {
        lora.saved_name(name): backend.gather(parameter, dtype).cpu()
        for name, parameter in backend.trained().items()
        if lora.base_name(name) is None
    }
    if leader and adapters:
        (settings,) = backend.policy.model.peft_config.values()
        yield "adapter_model.safetensors", safetensors.torch.save(adapters, metadata={"format": "pt"})
        yield "adapter_config.json", json.dumps(settings.to_dict(), default=sorted, indent=1).encode()


def _own_code(model: Any) -> Iterator[tuple[str, bytes]]:
    """The Python files of a model that was loaded with `trust_remote_code`."""
    from transformers.dynamic_module_utils import get_relative_import_files

    own = [kind for kind in (type(model), type(model.config)) if kind.__module__.startswith("transformers_modules.")]
    files = {inspect.getfile(kind) for kind in own}
    files.update(imported for file in list(files) for imported in get_relative_import_files(file))
    for file in map(Path, sorted(files)):
        yield file.name, file.read_bytes()
