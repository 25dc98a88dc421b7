"""The engine's forward pass for the commonest models, in about half the operations that their own code takes.

Decoding has so few rows that the number of operations sets its pace, on a CPU and on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.models.attention.packed import Attend, Layer
from baton.models.cpu_linear import inference_linear

# A probe is not enough here: look-alikes clip or rescale only at values and positions that it would not reach.
_CLASSES = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


class FusedLlama:
    """Stands in for `partial(run_packed, model)`. It shares the model's parameters, so it sees every update."""

    def __init__(self, model: Any, layers: list[Layer]) -> None:
        self._body, self._head, self._norm = model.model, _joined(model.lm_head), _norm(model.model.norm)
        self._blocks = [_Block(block, layer) for block, layer in zip(self._body.layers, layers, strict=True)]

    @staticmethod
    def suits(model: Any) -> bool:
        kind = type(model)
        return kind.__name__ in _CLASSES and kind.__module__.startswith("transformers.models.")

    def __call__(self, ids: Tensor, positions: Tensor, attend: Attend, keep: Tensor) -> Tensor:
        states = self._body.embed_tokens(ids)
        cos, sin = (table[0, :, None] for table in self._body.rotary_emb(states, positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1  # the rotation's sign, so that a roll does the rest
        for block in self._blocks:
            states = block(states, cos, sin, attend)
        return self._head(self._norm(states[keep]))


class _Block:
    def __init__(self, block: Any, layer: Layer) -> None:
        attention, mlp = block.self_attn, block.mlp
        self._layer, self._dim, self._activation = layer, attention.head_dim, mlp.act_fn.forward
        self._heads = [part.out_features // self._dim for part in (attention.q_proj, attention.k_proj)]
        self._before_attention, self._before_mlp = _norm(block.input_layernorm), _norm(block.post_attention_layernorm)
        self._head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self._qkv, self._out = _joined(attention.q_proj, attention.k_proj, attention.v_proj), _joined(attention.o_proj)
        self._gate_up, self._down = _joined(mlp.gate_proj, mlp.up_proj), _joined(mlp.down_proj)

    def __call__(self, states: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        qkv = self._qkv(self._before_attention(states)).unflatten(1, (-1, self._dim))
        turned, value = qkv.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:
            parts = turned.split_with_sizes(self._heads, 1)
            turned = torch.cat([norm(part) for norm, part in zip(self._head_norms, parts)], 1)
        turned = (turned * cos).addcmul_(turned.roll(self._dim // 2, -1), sin)
        query, key = turned.transpose(0, 1).split_with_sizes(self._heads)
        states = self._out(attend(query, key, value.transpose(0, 1), self._layer).flatten(1)).add_(states)
        gate, up = self._gate_up(self._before_mlp(states)).chunk(2, -1)
        return self._down(self._activation(gate).mul_(up)).add_(states)


def _joined(*layers: torch.nn.Linear) -> Callable[[Tensor], Tensor]:
    """One product for layers with the same input. Their parameters become views of its weight and bias."""

    def join(parameters: list[Tensor]) -> Tensor:
        whole = torch.cat(parameters) if len(parameters) > 1 else parameters[0].data
        for parameter, part in zip(parameters, whole.split([len(parameter) for parameter in parameters])):
            parameter.data = part
        return whole

    bias = None if layers[0].bias is None else join([layer.bias for layer in layers])
    return partial(inference_linear, weight=join([layer.weight for layer in layers]), bias=bias)


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon = module.weight.data, module.variance_epsilon
    return lambda states: torch.rms_norm(states, weight.shape, weight, epsilon)
