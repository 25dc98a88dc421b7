"""The fastest product for a linear layer on a CPU.

A compiled kernel wins on few rows. Otherwise oneDNN does, except on Intel's processors, where torch's default does.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.models.compiled.product import few_rows_product

_FEW_ROWS = 64
_CAPABILITY = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
_CPU_INFO = Path("/proc/cpuinfo")
_HAS_TUNED_MKL = torch.backends.mkl.is_available() and _CPU_INFO.exists() and "GenuineIntel" in _CPU_INFO.read_text()
_DTYPES = {torch.float32, torch.bfloat16}


def use_fast_linear(model: torch.nn.Module) -> None:
    """Does nothing without AVX-512. A layer that later moves to a GPU uses torch's own kernel."""
    if _CAPABILITY != "AVX512":
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def inference_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` for a matrix of rows, on any device and with no gradient."""
    few = rows.shape[0] <= _FEW_ROWS
    if not (rows.is_cpu and _onednn_is_faster(rows.dtype, few)):
        return torch.nn.functional.linear(rows, weight, bias)
    outputs: Tensor | None
    if not few:
        outputs = _product(rows, weight)
    elif (outputs := few_rows_product(rows, weight)) is None:
        outputs = _transposed(_product(weight, rows))  # oneDNN repacks its second argument, so that is the small one
    return outputs if bias is None else outputs.add_(bias)


def _onednn_is_faster(dtype: torch.dtype, few_rows: bool) -> bool:
    if _CAPABILITY == "AVX2":  # on many rows it would be a tenth slower, or more
        return few_rows and dtype == torch.float32
    return _CAPABILITY == "AVX512" and dtype in _DTYPES and (few_rows or not _HAS_TUNED_MKL)


def _forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    weight = layer.weight
    if not (inputs.is_cpu and inputs.dtype == weight.dtype and weight.dtype in _DTYPES and inputs.numel()):
        return torch.nn.functional.linear(inputs, weight, layer.bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    shape = (*inputs.shape[:-1], -1)
    if torch.is_inference_mode_enabled():  # not no_grad: the trainer must get the same bits with and without one
        return inference_linear(rows, weight, layer.bias).view(shape)
    if weight.dtype != torch.float32 or _HAS_TUNED_MKL:
        return torch.nn.functional.linear(inputs, weight, layer.bias)
    outputs = _Product.apply(rows, weight).view(shape)
    return outputs if layer.bias is None else outputs + layer.bias


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")


def _transposed(matrix: Tensor) -> Tensor:
    """matrix.T.contiguous(), several times faster: shuffling the channels of one channels-last pixel does just that."""
    size = matrix.numel()
    pixel = matrix.contiguous().as_strided((1, size, 1, 1), (size, 1, size, size))
    return torch.channel_shuffle(pixel, matrix.shape[0]).view(matrix.shape[::-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight = context.needs_input_grad
        return (
            _product(gradient, weight.T) if for_inputs else None,
            _product(_transposed(gradient), inputs.T) if for_weight else None,
        )
