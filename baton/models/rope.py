"""Rotary embeddings whose frequencies depend on a sequence's length: LongRoPE and dynamic scaling.

transformers takes that length from the largest position in a pass, and a dynamic one also remembers earlier passes.
Baton puts only sequences of one regime in a pass, and tells the model their length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor


class Rope:
    """A model's length-dependent rotary embeddings. Most models have none, and so have one regime."""

    def __init__(self, model: Any) -> None:
        self._modules = []
        self.switches: list[int] = []  # LongRoPE has other frequencies for sequences longer than this
        self._stretches: list[int] = []  # dynamic scaling has other frequencies for each length above this
        for module in model.modules():
            if not hasattr(module, "rope_type"):
                continue
            by_layer = module.rope_type if isinstance(module.rope_type, dict) else {None: module.rope_type}
            for layer_type, kind in by_layer.items():
                if kind == "longrope":
                    settings = module.config.rope_parameters
                    self.switches.append(settings.get(layer_type, settings)["original_max_position_embeddings"])
                elif kind == "dynamic":
                    self._stretches.append(module.config.max_position_embeddings)
            if {"longrope", "dynamic"} & {*by_layer.values()}:
                self._modules.append(module)

    @property
    def depends_on_length(self) -> bool:
        return bool(self._modules)

    def regime(self, length: int) -> int:
        """The least length that has the same frequencies as this one."""
        if any(length > limit for limit in self._stretches):
            return length
        return max((limit + 1 for limit in self.switches if length > limit), default=1)

    @contextmanager
    def for_length(self, length: int) -> Iterator[None]:
        """Passes in this block have the frequencies of a sequence of `length` tokens, whichever of them they hold."""
        forwards = {module: module.forward for module in self._modules}
        for module, forward in forwards.items():
            module.forward = partial(_forward, forward, length)
        try:
            yield
        finally:
            for module, forward in forwards.items():
                module.forward = forward


def _forward(
    forward: Callable[..., Any], length: int, states: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    start = torch.zeros_like(position_ids[..., :1])
    forward(states, start, *args, **kwargs)  # a short sequence makes dynamic scaling forget the longer ones
    tables = forward(states, torch.cat([position_ids, start + length - 1], -1), *args, **kwargs)
    return tuple(table[:, :-1] for table in tables)
