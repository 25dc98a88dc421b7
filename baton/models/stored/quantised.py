"""Expanding a quantised checkpoint's tensors to bfloat16, so that they can be trained."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

EXPANDABLE = ("mxfp4", "fp8")  # values of `quant_method`
_FP8_SCALES = ("_scale_inv", "_scale")  # after the name of the weight

Reader = Callable[[], Tensor]


def expanded(tensors: Mapping[str, Tensor], settings: dict[str, Any] | None) -> dict[str, Reader]:
    """A function for each tensor of the unquantised model. `settings` is the config's `quantization_config`."""
    readers: dict[str, Reader] = {name: tensor.detach for name, tensor in tensors.items()}
    if not settings:
        if codes := [name for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.itemsize == 1]:
            raise ValueError(f"{codes[0]} is stored in FP8, but config.json has no quantization_config.")
        return readers
    for name, tensor in tensors.items():
        if name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            readers[weight] = partial(_from_mxfp4, tensor, tensors[f"{weight}_scales"])
            del readers[name], readers[f"{weight}_scales"]
        elif name.endswith(("_scale_inv", ".weight_scale")):
            weight = name.rpartition("_scale")[0]
            readers[weight] = partial(_from_fp8, tensors[weight], tensor, settings.get("weight_block_size"))
            del readers[name]
        elif name.endswith(("activation_scale", ".input_scale")):
            del readers[name]
    for name in readers.keys() & tensors.keys():
        scales = (tensors.get(name + suffix) for suffix in _FP8_SCALES)
        is_scaled = any(scale is not None and scale.is_floating_point() for scale in scales)
        if tensors[name].element_size() == 1 and not (is_scaled and tensors[name].is_floating_point()):
            raise ValueError(f"{name} is quantised in a form that Baton cannot expand. Use the model's float version.")
    return readers


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)


def _from_fp8(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """There is a scale for each block, for each row, or for the whole matrix.

    transformers' own function refuses a matrix whose last block is cut short, and DeepSeek V3 has those.
    """
    scales = scales.float()
    if block:
        rows, columns = weight.shape[-2:]
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    elif scales.ndim == weight.ndim - 1:
        scales = scales[..., None]
    return (weight.float() * scales).bfloat16()
