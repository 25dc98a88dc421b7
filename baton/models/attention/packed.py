"""Runs a transformers model on one row of packed tokens, with attention supplied by the caller.

The engine attends to its cache this way, and the trainer along a prefix tree. Everything else stays the model's own
code. Neither side trusts it for a model until a probe has matched the model's plain forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "baton"


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    scale: float
    window: int | None  # a token sees this many positions, its own included
    softcap: float | None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


# query [heads, tokens, dim], key and value [kv heads, tokens, dim] -> [tokens, heads, dim]
Attend = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]


def run_packed(model: Any, ids: Tensor, positions: Tensor, attend: Attend, keep: Tensor | int = 0) -> Tensor:
    """The logits at the indices `keep`, or all. The mask of ones stops transformers guessing at sequence ends."""
    return model(
        input_ids=ids[None],
        position_ids=positions[None],
        attention_mask=torch.ones_like(ids)[None],
        use_cache=False,
        logits_to_keep=keep,
        baton_attend=attend,
    ).logits[0]


class AttentionCall(NamedTuple):
    layer: Layer
    shapes: list[tuple[int, int]]  # the heads and dim of its keys, and of its values


def describe_attention(model: Any) -> list[AttentionCall]:
    """The calls that one pass makes to its `Attend`, in order."""
    calls = []

    def record(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        calls.append(AttentionCall(layer, [(tensor.shape[0], tensor.shape[2]) for tensor in (key, value)]))
        return query.new_zeros(1, len(query), value.shape[2])

    zero = torch.zeros(1, dtype=torch.int64, device=model.device)
    run_packed(model, zero, zero, record, zero)
    return calls


def use_packed_attention(model: Any, probe: Callable[[], bool]) -> bool:
    """Switches the model to `run_packed` if `probe` passes that way, and otherwise leaves it as it was."""
    original = model.config._attn_implementation
    try:
        model.set_attn_implementation(NAME)
        passed = model.config._attn_implementation == NAME and _only_attention_mixes_tokens(model) and probe()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unsuited model can fail anywhere in its own code
        print(f"Packed attention failed on this model: {error!r}")
        passed = False
    if not passed:
        model.set_attn_implementation(original)
    return passed


@torch.no_grad()
def _only_attention_mixes_tokens(model: Any) -> bool:
    """False for a model with recurrent or convolutional layers, whose state would cross from one sequence to the next.

    The first token's embedding is made NaN, and each token attends to itself alone. Any other route carries the NaN to
    the next token, however small its weight and whatever the dtype, so no tolerance is involved.
    """

    def attend_to_itself(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        return value.repeat_interleave(len(query) // len(value), 0).transpose(0, 1)

    def poison(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(-2, positions[:1], torch.nan)

    positions = torch.arange(4, device=model.device)
    with model.get_input_embeddings().register_forward_hook(poison):
        reached = run_packed(model, positions, positions, attend_to_itself).isnan().any(-1)
    return reached.tolist() == [True, False, False, False]


@contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    """The implementation to compare with: the others drop features such as soft-capping."""
    original = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(original)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, layer: Layer) -> Tensor:
    """As `Attend`, where `visible` is [queries, keys]: booleans, or 0 and minus infinity."""
    repeat = query.shape[0] // key.shape[0]
    if repeat > 1 and (query.is_cuda or layer.softcap):  # CUDA's kernels for masks need equal head counts
        key, value = key.repeat_interleave(repeat, 0), value.repeat_interleave(repeat, 0)
    if layer.softcap:
        scores = layer.cap(query @ key.mT * layer.scale)
        scores = scores + visible if visible.is_floating_point() else scores.masked_fill(~visible, -torch.inf)
        return (scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value).transpose(0, 1)
    output = torch.nn.functional.scaled_dot_product_attention(
        query[None], key[None], value[None], visible, scale=layer.scale, enable_gqa=len(key) != len(query)
    )
    return output[0].transpose(0, 1)


@dataclass(frozen=True)
class _Window:
    size: int


def _describe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Window | None:
    """Stands in for building a mask. Asks the model's own rule whether it is causal or a sliding window."""
    reach = local_size or 1 << 20
    query = torch.tensor(2 * reach + 1)
    zero = torch.tensor(0)
    seen = [bool(mask_function(zero, zero, query, query - back)) for back in (-1, 0, reach - 1, reach)]
    if seen != [False, True, True, local_size is None]:
        raise NotImplementedError("the attention mask is neither causal nor a sliding window")
    return _Window(local_size) if local_size else None


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, baton_attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    if not isinstance(mask, _Window | None) or kwargs.get("s_aux") is not None:
        raise NotImplementedError("the layer brings its own mask, or attention sinks")
    layer = Layer(kwargs.get("scaling") or query.shape[-1] ** -0.5, mask.size if mask else None, kwargs.get("softcap"))
    return baton_attend(query[0], key[0], value[0], layer)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _describe_mask)
