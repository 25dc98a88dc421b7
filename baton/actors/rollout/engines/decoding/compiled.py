"""Decoding on a CPU with one call to a compiled kernel for all blocks, where a GPU would replay a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baton.actors.rollout.engines.decoding.batched import BatchDecoder
from baton.actors.rollout.engines.decoding.cache import CacheRows
from baton.actors.rollout.engines.decoding.fused_llama import FusedLlama
from baton.actors.rollout.engines.decoding.graph_proof import trial_logprobs
from baton.actors.rollout.engines.decoding.tails import Shape, Tail, encode, least_shape
from baton.models.attention.packed import describe_pass
from baton.models.compiled.library import library
from baton.models.compiled.llama import CompiledBlocks
from baton.models.cpu_linear import inference_linear

_MOST_ROWS = 256  # beyond this, a general library's products are as fast
_TOLERANCE = 1e-3  # in a token's mean log-prob


class CompiledPass:
    """A `Shortcut`. It reads the cache's addresses anew for each pass, so it has nothing to clear."""

    fixes_addresses = False

    def __init__(self, model: Any) -> None:
        self._model = model
        self._blocks = CompiledBlocks(model, describe_pass(model).layers)

    def clear(self) -> None:
        pass

    def run(
        self, decode: Callable[[Tensor, Shape], Tensor], tails: list[Tail], prefix_rows: CacheRows, tail_rows: CacheRows
    ) -> Tensor:
        if len(tails) > _MOST_ROWS:
            shape = least_shape(tails)
            return decode(encode(tails, shape), shape)
        body, head = self._model.model, self._model.lm_head
        fields = torch.tensor(tails)
        tokens, _, prefix_lengths, cached = fields.T
        states = body.embed_tokens(tokens)
        cos, sin = body.rotary_emb(states, (prefix_lengths + cached)[None])
        self._blocks.run(states, fields, cos, sin, prefix_rows.by_token, tail_rows.by_token)
        return inference_linear(body.norm(states), head.weight, head.bias)


@torch.inference_mode()
def use_compiled_pass(decoder: BatchDecoder, model: Any) -> None:
    """If the model suits it, and it gives the log-probs of the decoder's own pass. Leaves the decoder empty."""
    has_adapters = any(hasattr(module, "baton_adapter") for module in model.modules())
    if has_adapters or not (isinstance(decoder.run, FusedLlama) and CompiledBlocks.suit(model)):
        return
    if not library():
        decoder.shortcut_note = ", not in C because that needs an x86 processor and `cc` with OpenMP"
        return
    expected = trial_logprobs(decoder, None)
    gap = (trial_logprobs(decoder, CompiledPass(model)) - expected).abs().mean(-1).max().item()
    decoder.clear()
    decoder.prefilled = 0
    decoder.shortcut = decoder.shortcut if gap < _TOLERANCE else None
    decoder.shortcut_note = " in C" if decoder.shortcut else f", not in C because its log-probs are off by {gap:.2g}"
