"""Decoding for models that cannot take packed attention: one sample at a time, with the model's own cache."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_MAX_SAMPLES = 32


@dataclass
class _Sample:
    tokens: list[int]
    cache: dict[str, Any]  # the keyword that hands the model its cache, once there is one


class PlainDecoder:
    """BatchDecoder's interface. Without `cached`, every token takes a whole forward pass."""

    def __init__(self, model: Any, cached: bool) -> None:
        self._model = model
        self._cached = cached
        self._samples: dict[Hashable, _Sample] = {}
        self.prefilled = 0

    def clear(self) -> None:
        self._samples.clear()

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
        prefilled: dict[tuple[int, ...], tuple[Tensor, dict[str, Any]]] = {}
        for sample in self._samples.values():
            if sample.cache:
                logits, sample.cache = self._forward(sample.tokens[-1:], sample.cache)
            else:
                if (prompt := tuple(sample.tokens)) not in prefilled:
                    prefilled[prompt] = self._forward(sample.tokens, {})
                    self.prefilled += len(prompt)
                logits, sample.cache = copy.deepcopy(prefilled[prompt])
            rows.append(logits)
        return list(self._samples), torch.stack(rows)

    def _forward(self, tokens: list[int], cache: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        output = self._model(torch.tensor([tokens], device=self._model.device), use_cache=self._cached, **cache)
        names = ("past_key_values", "cache_params") if self._cached else ()
        return output.logits[0, -1].clone(), {name: output[name] for name in names if name in output}
