"""Loading a transformers model."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from baton.config.schema import ModelConfig
from baton.models.cpu_linear import use_fast_linear
from baton.models.pretrained import load_whole


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if fast else torch.float32


def load_model(config: ModelConfig, dtype: torch.dtype | str, key: str = "model.name") -> Any:
    """On the CPU, with dropout off. Tensors stored in `dtype` stay mapped from their file. Errors name `key`."""
    transformers.logging.disable_progress_bar()
    model, _ = load_whole(transformers.AutoModelForCausalLM, config.name, key, dtype=dtype, **config.hub_options)
    use_fast_linear(model)
    return model.eval()


def from_config(config: Any, **options: Any) -> Any:
    """A model of the class that `load_model` gives for this transformers config, with random weights."""
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()
