"""The engine's forward pass for the commonest models, in about half the operations that their own code takes.

Decoding has so few rows that its time depends mostly on the number of operations, on CPUs and on GPUs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.actors.rollout.engines.adapters import with_adapters
from baton.models.attention.packed import Attend, Layer
from baton.models.cpu_linear import inference_linear
from baton.models.recurrence.kernels import Recur

# A probe is not enough here: similar classes clip or rescale only at values and positions that it would not reach.
_CLASSES = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


class FusedLlama:
    """Stands in for `partial(run_packed, model)`. It shares the model's parameters, so it sees every update."""

    def __init__(self, model: Any, layers: list[Layer]) -> None:
        self._body = model.model
        self._head = _fused_linear(model.lm_head)
        self._norm = _norm(model.model.norm)
        self._blocks = [_Block(block, layer) for block, layer in zip(self._body.layers, layers, strict=True)]

    @staticmethod
    def suits(model: Any) -> bool:
        kind = type(model)
        return kind.__name__ in _CLASSES and kind.__module__.startswith("transformers.models.")

    def __call__(self, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur, keep: Tensor) -> Tensor:
        states = self._body.embed_tokens(ids)
        cos, sin = (table[0, :, None] for table in self._body.rotary_emb(states, positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1  # with the sign folded in here, rotate_half is just a roll
        for block in self._blocks:
            states = block(states, cos, sin, attend)
        return self._head(self._norm(states[keep]))


class _Block:
    def __init__(self, block: Any, layer: Layer) -> None:
        attention = block.self_attn
        mlp = block.mlp
        self._layer = layer
        self._dim = attention.head_dim
        self._activation = mlp.act_fn.forward
        self._heads = [part.out_features // self._dim for part in (attention.q_proj, attention.k_proj)]
        self._before_attention = _norm(block.input_layernorm)
        self._before_mlp = _norm(block.post_attention_layernorm)
        self._head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self._qkv = _fused_linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = _fused_linear(attention.o_proj)
        self._gate_up = _fused_linear(mlp.gate_proj, mlp.up_proj)
        self._down = _fused_linear(mlp.down_proj)

    def __call__(self, states: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        qkv = self._qkv(self._before_attention(states)).unflatten(1, (-1, self._dim))
        query_key, value = qkv.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:
            parts = query_key.split_with_sizes(self._heads, 1)
            query_key = torch.cat([norm(part) for norm, part in zip(self._head_norms, parts)], 1)
        query_key = (query_key * cos).addcmul_(query_key.roll(self._dim // 2, -1), sin)
        query, key = query_key.transpose(0, 1).split_with_sizes(self._heads)
        states = self._out(attend(query, key, value.transpose(0, 1), self._layer).flatten(1)).add_(states)
        gate, up = self._gate_up(self._before_mlp(states)).chunk(2, -1)
        return self._down(self._activation(gate).mul_(up)).add_(states)


def _fused_linear(*layers: torch.nn.Linear) -> Callable[[Tensor], Tensor]:
    """One product for layers with the same input. Their parameters become views of its weight and bias."""

    def join(parameters: list[Tensor]) -> Tensor:
        whole = torch.cat(parameters) if len(parameters) > 1 else parameters[0].data
        for parameter, part in zip(parameters, whole.split([len(parameter) for parameter in parameters])):
            parameter.data = part
        return whole

    first: Any = layers[0]
    if not hasattr(first, "baton_product"):  # joining them again would cut an earlier decoder off from updates
        bias = None if first.bias is None else join([layer.bias for layer in layers])
        first.baton_product = partial(inference_linear, weight=join([layer.weight for layer in layers]), bias=bias)
    return with_adapters(first.baton_product, layers)


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight = module.weight.data
    epsilon = module.variance_epsilon
    return lambda states: torch.rms_norm(states, weight.shape, weight, epsilon)
