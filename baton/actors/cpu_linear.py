"""float32 linear layers through oneDNN, which on AMD's AVX-512 processors is much faster than torch's default."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

_FEW_ROWS = 64


def use_fast_linear(model: torch.nn.Module) -> None:
    """Does nothing on other processors. A layer that later moves to a GPU or another dtype uses torch's own kernel."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in model.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    weight = layer.weight
    if not (inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and inputs.numel()):
        return torch.nn.functional.linear(inputs, weight, layer.bias)
    rows, shape = inputs.reshape(-1, inputs.shape[-1]), (*inputs.shape[:-1], -1)
    if not torch.is_inference_mode_enabled():  # the trainer must get the same bits with and without a gradient
        outputs = _Product.apply(rows, weight).view(shape)
    elif rows.shape[0] <= _FEW_ROWS:  # oneDNN repacks its second argument on each call, so that should be the small one
        outputs = _product(weight, rows).T.view(shape).contiguous()
    else:
        outputs = _product(rows, weight).view(shape)
    return outputs if layer.bias is None else outputs + layer.bias


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), (for_inputs, for_weight) = context.saved_tensors, context.needs_input_grad
        return (
            _product(gradient, weight.T) if for_inputs else None,
            _product(gradient.T, inputs.T) if for_weight else None,
        )
