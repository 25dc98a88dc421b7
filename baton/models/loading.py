"""Loading a transformers model."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers

from baton.config.schema import ModelConfig
from baton.models.cpu_linear import use_fast_linear
from baton.models.pretrained import avoid_cudnn_attention, load_whole
from baton.models.stored.model import StoredModel
from baton.models.stored.towers import has_tower


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if fast else torch.float32


def load_model(config: ModelConfig, dtype: torch.dtype | str, key: str = "model.name") -> Any:
    """The language model alone and unquantised, on the CPU, with dropout off. Errors name `key`.

    Tensors stored in `dtype` stay mapped from their file. "auto" is the dtype of most of them.
    """
    stored = StoredModel(config)
    model, _ = load_language_model(stored, key, dtype=stored.dtype() if dtype == "auto" else dtype)
    stored.hold()
    use_fast_linear(model)
    avoid_cudnn_attention()
    return model.eval()


def load_language_model(stored: StoredModel, key: str, device: str = "cpu", **options: Any) -> tuple[Any, list[str]]:
    """Like `load_whole`, on "cpu" or "meta". The model's `stored` attribute leads an export to its other files."""
    transformers.logging.disable_progress_bar()
    source = stored.source
    config = stored.language_config()
    options |= source.hub_options | ({"device_map": device} if device == "meta" else {})
    if stored.is_plain:
        model, unused = load_whole(transformers.AutoModelForCausalLM, source.name, key, config=config, **options)
    else:
        tensors = {name: read() for name, read in stored.language_tensors(device).items()}
        kind = type(without_weights(stored))
        model, unused = load_whole(kind, source.name, key, config=config, state_dict=tensors, **options)
    model.stored = stored
    return model, unused


def restore_float32(model: Any) -> None:
    """Undoes the rounding of tensors that a bfloat16 checkpoint stores in float32, such as Qwen3.5's decay rates.

    It is for master weights. The model's dtypes may then be mixed, so that it cannot run until they are cast.
    """
    stored = model.stored.raw_tensors()
    for name, tensor in model.state_dict(keep_vars=True).items():
        exact = stored.get(model.stored.stored_names.get(name), tensor)
        if exact.dtype == torch.float32 != tensor.dtype and exact.shape == tensor.shape:
            tensor.data = exact
    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):  # Gemma's, which is computed in the dtype that the model loads in
            module.embed_scale = torch.tensor(module.scalar_embed_scale, dtype=torch.float32)


def stays_in_float32(model: Any, name: str) -> bool:
    """Whether transformers keeps this tensor in float32 when it loads the model in bfloat16."""
    return any(re.search(pattern, name) for pattern in model._keep_in_fp32_modules_strict or ())


def without_weights(stored: StoredModel) -> Any:
    """The model that `load_model` gives, on the meta device."""
    with torch.device("meta"):
        model = from_config(stored.language_config(), trust_remote_code=stored.source.trust_remote_code)
    model.stored = stored
    return model


def from_config(config: Any, **options: Any) -> Any:
    """A model of the class that `load_model` gives for this transformers config, with random weights."""
    language = config.text_config if has_tower(config) else config
    return transformers.AutoModelForCausalLM.from_config(language, **options).eval()
