"""Chooses the built-in engine's decoder for a model."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from baton.actors.rollout.engines.decoder import BatchDecoder
from baton.actors.rollout.engines.fused_llama import FusedLlama
from baton.actors.rollout.engines.plain_decoder import PlainDecoder
from baton.models.attention.packed import eager_attention, use_packed_attention
from baton.models.probe import agrees, probe_tokens

Decoder = BatchDecoder | PlainDecoder


def choose_decoder(model: Any, cache_bytes: int) -> Decoder:
    """The fastest decoder whose log-probs match the model's plain forward pass."""
    tokens = probe_tokens(model, 8)
    with eager_attention(model):
        expected = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0, -3:]

    def matches(decoder: Decoder) -> bool:
        decoder.add(0, tokens[2::-1], 3)  # a neighbour, which must not leak
        decoder.add(1, tokens[:-2], 3)
        rows = []
        for token in [*tokens[-2:], tokens[0]]:
            keys, logits = decoder.step()
            rows.append(logits[keys.index(1)])
            for key in keys:
                decoder.append(key, token)
        decoder.clear()
        decoder.prefilled = 0
        return agrees(torch.stack(rows).float().log_softmax(-1), expected.float().log_softmax(-1), model.dtype)

    batched: list[BatchDecoder] = []

    def batching_matches(fuse: bool) -> bool:
        batched.append(BatchDecoder(model, cache_bytes, fuse))
        return matches(batched[-1])

    for fuse in (True, False) if FusedLlama.suits(model) else (False,):
        if use_packed_attention(model, partial(batching_matches, fuse)):
            return batched[-1]
    try:
        return PlainDecoder(model, cached=matches(PlainDecoder(model, cached=True)))
    except (TypeError, ValueError, AttributeError, RuntimeError):  # its cache takes arguments of its own
        return PlainDecoder(model, cached=False)
