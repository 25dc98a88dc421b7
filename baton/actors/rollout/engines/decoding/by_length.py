"""Decoding for models whose rotary frequencies depend on a sequence's length."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.actors.rollout.engines.decoding.interface import Decoder
from baton.models.rope import Rope


@dataclass
class _Sample:
    tokens: list[int]
    longest: int
    regime: int | None  # of the decoder that holds it, or None while it waits for room in one


class DecoderByLength:
    """A `Decoder` that keeps one for each regime. A sample that outgrows its regime is prefilled again in the next.

    So each token's log-prob is that of the plain forward pass on the tokens before it.
    """

    def __init__(self, rope: Rope, new_decoder: Callable[[], Decoder]) -> None:
        self._rope = rope
        self._new_decoder = new_decoder
        self._decoders = {rope.regime(1): new_decoder()}
        self._samples: dict[Hashable, _Sample] = {}
        self.prefilled = 0

    def __str__(self) -> str:
        return str(self._decoders[self._rope.regime(1)])

    def clear(self) -> None:
        self._samples.clear()
        for decoder in self._decoders.values():
            decoder.clear()

    def weights_changed(self) -> None:
        for decoder in self._decoders.values():
            decoder.weights_changed()

    def add(self, key: Hashable, prompt: list[int], max_tokens: int) -> bool:
        sample = _Sample(list(prompt), len(prompt) + max_tokens, None)
        if self._place(key, sample):
            self._samples[key] = sample
        return key in self._samples

    def step(self) -> tuple[list[Any], Tensor]:
        for key, sample in self._samples.items():
            if sample.regime != self._rope.regime(len(sample.tokens)):
                self._place(key, sample)
        keys, logits = [], []
        busy = {sample.regime for sample in self._samples.values()}
        for regime, decoder in list(self._decoders.items()):
            if regime in busy:
                longest = max(len(sample.tokens) for sample in self._samples.values() if sample.regime == regime)
                before = decoder.prefilled
                with self._rope.for_length(longest):
                    ready, rows = decoder.step()
                self.prefilled += decoder.prefilled - before
                keys += ready
                logits += [rows] if ready else []
            elif regime - 1 not in (0, *self._rope.switches):  # dynamic scaling has a regime for every length
                del self._decoders[regime]
        return keys, torch.cat(logits) if keys else torch.empty(0)

    def append(self, key: Hashable, token: int) -> None:
        self._samples[key].tokens.append(token)
        self._holder(key).append(key, token)

    def remove(self, key: Hashable, keep: bool = False) -> None:
        if self._samples[key].regime is not None:
            self._holder(key).remove(key, keep)
        del self._samples[key]

    def experts(self, key: Hashable, start: int) -> np.ndarray:
        return self._holder(key).experts(key, start)

    def _holder(self, key: Hashable) -> Decoder:
        regime = self._samples[key].regime
        assert regime is not None
        return self._decoders[regime]

    def _place(self, key: Hashable, sample: _Sample) -> bool:
        if sample.regime is not None:
            self._decoders[sample.regime].remove(key)
        regime = self._rope.regime(len(sample.tokens))
        if regime not in self._decoders:
            self._decoders[regime] = self._new_decoder()
        has_room = self._decoders[regime].add(key, sample.tokens, sample.longest - len(sample.tokens))
        sample.regime = regime if has_room else None
        return has_room
