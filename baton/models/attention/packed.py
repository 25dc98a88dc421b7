"""Runs a transformers model on one row of packed tokens, with attention and recurrence supplied by the caller.

The engine attends to its cache this way, and the trainer along a prefix tree. Everything else stays the model's own
code. Neither side trusts it for a model until probe.py has proved it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from baton.models.recurrence.kernels import Recur
from baton.models.recurrence.scans import Scan

NAME = "baton"


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    scale: float
    window: int | None  # a token sees this many positions, its own included
    softcap: float | None
    sinks: Tensor | None = None  # for each head, a score that takes a share of the softmax and has no value
    name: Hashable = None  # tells it from the model's other layers

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


# query [heads, tokens, dim], key and value [kv heads, tokens, dim] -> [tokens, heads, dim]
Attend = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]


def run_packed(
    model: Any, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur, keep: Tensor | int = 0
) -> Tensor:
    """The logits at the indices `keep`, or all. The mask of ones stops transformers guessing at sequence ends."""
    return model(
        input_ids=ids[None],
        position_ids=positions[None],
        attention_mask=torch.ones_like(ids)[None],
        use_cache=False,
        logits_to_keep=keep,
        baton_attend=attend,
        baton_recur=recur,
    ).logits[0]


def use_packed_attention(model: Any) -> None:
    """Switches the model to `run_packed`."""
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:
        raise NotImplementedError("its attention cannot be replaced")


def attend_to_itself(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
    """An `Attend` under which no token sees another."""
    return value.repeat_interleave(len(query) // len(value), 0).transpose(0, 1)


@dataclass
class PassDescription:
    """The calls that one pass makes to its `Attend` and its `Recur`, in order."""

    layers: list[Layer] = field(default_factory=list)
    keys_and_values: list[Tensor] = field(default_factory=list)  # of one token, as [heads, 1, dim]
    states: list[Tensor] = field(default_factory=list)  # of one sequence


@torch.no_grad()
def describe_pass(model: Any) -> PassDescription:
    found = PassDescription()

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        found.layers.append(layer)
        found.keys_and_values += [key, value]
        return attend_to_itself(query, key, value, layer)

    def recur(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        outputs, state = scan.run([tensor[None] for tensor in inputs], None)
        found.states.append(state[0])
        return outputs[0]

    zero = torch.zeros(1, dtype=torch.int64, device=model.device)
    run_packed(model, zero, zero, attend, recur, zero)
    return found


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, layer: Layer) -> Tensor:
    """As `Attend`, where `visible` is [queries, keys] of booleans."""
    if layer.sinks is not None:
        return _with_sinks(query, key, value, visible, layer, layer.sinks)
    repeat = query.shape[0] // key.shape[0]
    if repeat > 1 and (query.is_cuda or layer.softcap):  # CUDA's kernels for masks need equal head counts
        key, value = key.repeat_interleave(repeat, 0), value.repeat_interleave(repeat, 0)
    if layer.softcap:
        scores = layer.cap(query.float() @ key.float().mT * layer.scale).masked_fill(~visible, -torch.inf)
        return (scores.softmax(-1).to(value.dtype) @ value).transpose(0, 1)
    output = torch.nn.functional.scaled_dot_product_attention(
        query[None], key[None], value[None], visible, scale=layer.scale, enable_gqa=len(key) != len(query)
    )
    return output[0].transpose(0, 1)


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, layer: Layer, sinks: Tensor) -> Tensor:
    """The sink becomes one more key, which alone has a part in a new dimension. So the fused kernels still apply."""
    dim, value_dim = query.shape[-1], value.shape[-1]
    query = pad(query, (0, 8))  # CUDA's kernels take multiples of 8
    key, value = (pad(tensor, (0, 8, 0, 1)) for tensor in (key, value))
    query[..., dim] = sinks[:, None] / layer.scale
    key[:, -1, dim] = 1
    output = masked_attention(query, key, value, pad(visible, (0, 1), value=True), replace(layer, sinks=None))
    return output[..., :value_dim]


@dataclass(frozen=True)
class _Mask:
    window: int | None
    is_supported: bool  # some models describe a mask that none of their layers uses

    def __getitem__(self, queries: Any) -> _Mask:
        """Gemma 4 slices its masks by `logits_to_keep`. The rule is the same for any queries."""
        return self


def _describe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask | None:
    """Stands in for building a mask. Asks the model's own rule whether it is causal or a sliding window."""
    reach = local_size or 1 << 20
    query = torch.tensor(2 * reach + 1)
    zero = torch.tensor(0)
    seen = [bool(mask_function(zero, zero, query, query - back)) for back in (-1, 0, reach - 1, reach)]
    is_supported = seen == [False, True, True, local_size is None]
    return None if is_supported and not local_size else _Mask(local_size, is_supported)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, baton_attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    mask = _Mask(None, True) if attention_mask is None else attention_mask
    if not (isinstance(mask, _Mask) and mask.is_supported):
        raise NotImplementedError("its attention mask is neither causal nor a sliding window")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(scale, mask.window, kwargs.get("softcap"), kwargs.get("s_aux"), id(module))
    return baton_attend(query[0], key[0], value[0], layer)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _describe_mask)
