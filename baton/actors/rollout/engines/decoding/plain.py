"""Decoding for models that cannot take packed attention: one sample at a time, with the model's own cache."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.models.experts import ExpertLayers

_MAX_SAMPLES = 32


@dataclass
class _Sample:
    tokens: list[int]
    cache: dict[str, Any]  # the keyword that hands the model its cache, once there is one
    experts: list[np.ndarray] = field(default_factory=list)  # [layers, k] for each token, if they are recorded


class _Pass(NamedTuple):
    logits: Tensor
    cache: dict[str, Any]
    experts: list[np.ndarray]


class PlainDecoder:
    """A `Decoder`. Without `cached`, every token takes a whole forward pass."""

    def __init__(self, model: Any, cached: bool, experts: ExpertLayers | None = None) -> None:
        self._model = model
        self.is_cached = cached
        self._experts = experts
        self._samples: dict[Hashable, _Sample] = {}
        self.prefilled = 0

    def __str__(self) -> str:
        return "one sample at a time" + ("" if self.is_cached else ", with no cache")

    def clear(self) -> None:
        self._samples.clear()

    def weights_changed(self) -> None:
        """Samples share nothing that outlasts a step."""

    def add(self, key: Hashable, prompt: list[int], max_tokens: int) -> bool:
        if len(self._samples) < _MAX_SAMPLES:
            self._samples[key] = _Sample(list(prompt), {})
        return key in self._samples

    def append(self, key: Hashable, token: int) -> None:
        self._samples[key].tokens.append(token)

    def remove(self, key: Hashable, keep: bool = False) -> None:
        del self._samples[key]

    def step(self) -> tuple[list[Any], Tensor]:
        rows = []
        prefilled: dict[tuple[int, ...], _Pass] = {}
        for sample in self._samples.values():
            if sample.cache:
                done = self._forward(sample.tokens[-1:], sample.cache)
                sample.experts += done.experts
            else:
                if (prompt := tuple(sample.tokens)) not in prefilled:
                    prefilled[prompt] = self._forward(sample.tokens, {})
                    self.prefilled += len(prompt)
                done = copy.deepcopy(prefilled[prompt])
                sample.experts = done.experts
            sample.cache = done.cache
            rows.append(done.logits)
        return list(self._samples), torch.stack(rows)

    def experts(self, key: Hashable, start: int) -> np.ndarray:
        return np.array(self._samples[key].experts[start:])

    def _forward(self, tokens: list[int], cache: dict[str, Any]) -> _Pass:
        output = self._model(torch.tensor([tokens], device=self._model.device), use_cache=self.is_cached, **cache)
        names = ("past_key_values", "cache_params") if self.is_cached else ()
        experts = list(self._experts.record().cpu().numpy()) if self._experts else []
        return _Pass(output.logits[0, -1].clone(), {name: output[name] for name in names if name in output}, experts)
