"""Hands a model's recurrences to the caller, as packed.py does with its attention.

transformers calls each recurrent kernel through a function of the model's module. Those functions are wrapped. In a
pass that has a `Recur`, a wrapper passes it a `Scan`. In any other pass it calls the kernel.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GradientCheckpointingLayer

from baton.models.recurrence.scans import Convolution, DeltaRule, Kernel, Scan, StateSpace

# A layer's scan and its inputs [tokens, ...] -> its outputs [tokens, ...]
Recur = Callable[[Scan, Sequence[Tensor]], Tensor]

_recur: ContextVar[Recur | None] = ContextVar("recur", default=None)


def wrap_kernels(model: torch.nn.Module) -> None:
    """Other kernels, and any in a repository's own code, are left alone. The probe then finds that they leak."""
    files = {type(part).__module__ for part in model.modules()}
    for module in (sys.modules[file] for file in files if file.startswith("transformers.models.")):
        for name, (step_name, hand_over) in _KERNELS.items():
            if hasattr(module, name) and not isinstance(getattr(module, name), _Wrapper):
                step = _Wrapper(getattr(module, step_name))
                setattr(module, step_name, step)
                setattr(module, name, _Wrapper(getattr(module, name), partial(hand_over, step=step)))
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(_forward_with_recur, layer.forward)


def _forward_with_recur(forward: Kernel, *args: Any, baton_recur: Recur | None = None, **kwargs: Any) -> Any:
    """The `Recur` comes as an argument, so that it is there again when activation checkpointing repeats the layer."""
    token = _recur.set(baton_recur)
    try:
        return forward(*args, **kwargs)
    finally:
        _recur.reset(token)


class _Wrapper:
    """Stands in for one of a module's functions."""

    def __init__(self, kernel: Kernel, hand_over: Kernel | None = None) -> None:
        self._kernel = kernel
        self._in_torch = _torch_version(kernel)
        self._hand_over = hand_over

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recur = _recur.get()
        if recur is None or self._hand_over is None:
            return self.compute(*args, **kwargs)
        return self._hand_over(recur, self.compute, *args, **kwargs)

    def compute(self, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        """transformers takes a package's GPU kernel wherever the package is installed, even for tensors on a CPU."""
        return (self._kernel if first.is_cuda else self._in_torch)(first, *args, **kwargs)


def _torch_version(kernel: Kernel) -> Kernel:
    if isinstance(kernel, torch.nn.Module):  # the `kernels` package has made a layer of the function
        kernel = inspect.getclosurevars(kernel.forward).nonlocals["func"]
    return inspect.unwrap(kernel)


def _convolution(
    recur: Recur,
    convolve: Kernel,
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    step: Kernel,
    **_: Any,
) -> Tensor:
    return recur(Convolution(convolve, step, weight, bias, activation), [values[0].mT])[None].mT


def _delta_rule(
    recur: Recur, chunked: Kernel, *query_key_value: Tensor, g: Tensor, beta: Tensor, step: Kernel, **options: Any
) -> tuple[Tensor, None]:
    scan = DeltaRule(chunked, step, options["use_qk_l2norm_in_kernel"])
    return recur(scan, [tensor[0] for tensor in (*query_key_value, g, beta)])[None], None


def _state_space(recur: Recur, chunked: Kernel, *tensors: Tensor, step: Kernel, **options: Any) -> Tensor:
    values, dt, a, b, c = tensors
    return recur(StateSpace(chunked, step, a, options), [values[0], dt[0], b[0], c[0]])[None]


# By the function for many tokens: the function for one token, and what turns a call into a `Scan`.
_KERNELS: dict[str, tuple[str, Kernel]] = {
    "causal_conv1d_fn": ("causal_conv1d_update", _convolution),
    "torch_chunk_gated_delta_rule": ("torch_recurrent_gated_delta_rule", _delta_rule),
    "chunk_kimi_delta_attention": ("recurrent_kimi_delta_attention", _delta_rule),
    "mamba2_chunk_scan": ("mamba2_selective_state_update", _state_space),
}
