"""Chooses the built-in engine's decoder: the fastest that gives a miniature of the model its own log-probs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from baton.actors.rollout.engines.decoding.batched import BatchDecoder
from baton.actors.rollout.engines.decoding.by_length import DecoderByLength
from baton.actors.rollout.engines.decoding.compiled import use_compiled_pass
from baton.actors.rollout.engines.decoding.fused_llama import FusedLlama
from baton.actors.rollout.engines.decoding.graph import CudaCapture
from baton.actors.rollout.engines.decoding.graph_proof import use_graph
from baton.actors.rollout.engines.decoding.interface import Decoder
from baton.actors.rollout.engines.decoding.plain import PlainDecoder
from baton.models.attention.packed import use_packed_attention
from baton.models.experts import ExpertLayers
from baton.models.probe import Probe
from baton.models.recurrence.kernels import wrap_kernels
from baton.models.rope import Rope

_PROBE_CACHE_BYTES = 1 << 40


def choose_decoder(model: Any, cache_bytes: int, record_experts: bool = False) -> Decoder:
    wrap_kernels(model)
    experts = ExpertLayers(model) if record_experts else None
    rope = Rope(model)
    proved = proved_decoder(model)
    new_decoder: Callable[[], Decoder]
    if isinstance(proved, BatchDecoder):
        use_packed_attention(model)
        share = cache_bytes // (1 + len(rope.switches))
        new_decoder = partial(BatchDecoder, model, share, isinstance(proved.run, FusedLlama), experts)
    else:
        new_decoder = partial(PlainDecoder, model, proved.is_cached, experts)
    if rope.depends_on_length:
        return DecoderByLength(rope, new_decoder)
    decoder = new_decoder()
    if isinstance(decoder, BatchDecoder) and model.device.type == "cuda":
        use_graph(decoder, CudaCapture(model.device), model.device)
    elif isinstance(decoder, BatchDecoder):
        use_compiled_pass(decoder, model)
    return decoder


@torch.no_grad()
def proved_decoder(model: Any) -> BatchDecoder | PlainDecoder:
    """The decoder that passed, on the miniature. `model` may be on the meta device."""
    with suppress(Exception):  # an unsuited model can fail anywhere in its own code
        probe = Probe(model)
        probe.pack()
        for fuse in (True, False) if FusedLlama.suits(model) else (False,):
            if _agrees(probe, batched := BatchDecoder(probe.model, _PROBE_CACHE_BYTES, fuse, prefill_tokens=50)):
                return batched
    with suppress(Exception):
        probe = Probe(model)
        if _agrees(probe, cached := PlainDecoder(probe.model, cached=True)):
            return cached
    return PlainDecoder(model, cached=False)


def _agrees(probe: Probe, decoder: Decoder) -> bool:
    """Decodes the probe's sequences side by side, from their prompts to their ends."""
    start = probe.prompt_length
    rows: list[list[torch.Tensor]] = [[] for _ in probe.sequences]
    for key, tokens in enumerate(probe.sequences):
        decoder.add(key, tokens[:start], len(tokens))
    while any(start + len(own) <= len(tokens) for own, tokens in zip(rows, probe.sequences)):
        with probe.at_full_length():
            ready = decoder.step()
        for key, logits in zip(*ready):
            position = start + len(rows[key])
            rows[key].append(logits)
            if position < len(probe.sequences[key]):
                decoder.append(key, probe.sequences[key][position])
            else:
                decoder.remove(key)
    return probe.agrees(torch.stack([torch.stack(own) for own in rows]))
