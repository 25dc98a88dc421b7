"""Calls llama.c, which decodes one token of each sample through all blocks of a Llama-like model."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from baton.models.attention.packed import Layer
from baton.models.compiled.library import call, suits

_HEAD_DIMS = range(16, 257, 16)


class _Linear(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("words", c_int64), ("outputs", c_int64))


class _Block(ctypes.Structure):
    _fields_ = (
        *((name, _Linear) for name in ("qkv", "out", "gate_up", "down")),
        *((name, c_void_p) for name in ("before_attention", "before_mlp", "query_norm", "key_norm")),
        *((name, c_int64) for name in ("heads", "key_heads", "dim", "window")),
        *((name, c_double) for name in ("scale", "epsilon")),
    )


class _Cache(ctypes.Structure):
    _fields_ = (("tensors", ctypes.POINTER(c_void_p)), ("tokens", c_int64))


class CompiledBlocks:
    """Holds the addresses of a model's parameters, so it sees every update that is made in place.

    The projections that have the same input must lie side by side in memory, as `FusedLlama` leaves them.
    """

    def __init__(self, model: Any, layers: Sequence[Layer]) -> None:
        self._parameters = [parameter.data for parameter in model.parameters()]  # so that the addresses stay valid
        self._blocks = (_Block * len(layers))(*map(_describe, model.model.layers, layers))

    @staticmethod
    def suit(model: Any) -> bool:
        first = model.model.layers[0]
        is_plain = model.config.hidden_act == "silu" and first.self_attn.head_dim in _HEAD_DIMS
        is_float32 = all(parameter.dtype == torch.float32 for parameter in model.parameters())
        return is_plain and is_float32 and suits(first.mlp.down_proj.weight)

    def run(
        self,
        states: Tensor,
        tails: Tensor,
        cos: Tensor,
        sin: Tensor,
        prefix_cache: list[Tensor],
        tail_cache: list[Tensor],
    ) -> None:
        """Changes `states` [rows, hidden] and `tail_cache` in place. `tails` has the fields of llama.c's Tail."""
        inputs = tails.contiguous(), len(tails), cos.contiguous(), sin.contiguous()
        caches = map(_cache, (prefix_cache, tail_cache))
        call("run_blocks", self._blocks, len(self._blocks), states, *inputs, *caches, torch.get_num_threads())


def _describe(block: Any, layer: Layer) -> _Block:
    attention, mlp = block.self_attn, block.mlp
    head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    return _Block(
        _linear(attention.q_proj, attention.k_proj, attention.v_proj),
        _linear(attention.o_proj),
        _linear(mlp.gate_proj, mlp.up_proj),
        _linear(mlp.down_proj),
        *(
            norm and norm.weight.data_ptr()
            for norm in (block.input_layernorm, block.post_attention_layernorm, *head_norms)
        ),
        *(part.out_features // attention.head_dim for part in (attention.q_proj, attention.k_proj)),
        attention.head_dim,
        layer.window or 0,
        layer.scale,
        block.input_layernorm.variance_epsilon,
    )


def _linear(*layers: Any) -> _Linear:
    first, outputs = layers[0], sum(layer.out_features for layer in layers)
    assert first.weight.untyped_storage().nbytes() >= outputs * first.weight[0].nbytes and first.weight.is_contiguous()
    return _Linear(
        first.weight.data_ptr(), None if first.bias is None else first.bias.data_ptr(), first.in_features, outputs
    )


def _cache(tensors: list[Tensor]) -> _Cache:
    return _Cache((c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors)), tensors[0].shape[2])
