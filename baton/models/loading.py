"""Loading a transformers model, and the checks that both sides make on it."""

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


def agrees(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a fast path's log-probs are the plain path's, to the rounding of `dtype`."""
    error = (found.float() - expected.float()).abs().mean().item()
    return error < (1e-4 if dtype == torch.float32 else 0.2)


def probe_tokens(model: Any, count: int) -> list[int]:
    vocabulary = min(model.config.get_text_config().vocab_size, 2000)
    return torch.randint(vocabulary // 4, vocabulary, (count,), generator=torch.Generator().manual_seed(0)).tolist()
