"""What the built-in engine asks of a decoder."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from baton.actors.rollout.engines.decoding.cache import CacheRows
from baton.actors.rollout.engines.decoding.tails import Shape, Tail


class Decoder(Protocol):
    """Computes the next token's logits for many samples. As a string, it says how."""

    prefilled: int  # tokens, since the start

    def clear(self) -> None:
        """Drops every sample, and frees the cache."""

    def weights_changed(self) -> None:
        """Live samples go on with what is cached for them, and no later prompt may reuse any of it."""

    def add(self, key: Hashable, prompt: list[int], max_tokens: int) -> bool:
        """Starts a sample, unless the cache is too full for it. A lone sample always starts."""

    def step(self) -> tuple[list[Any], Tensor]:
        """The samples that are ready for a token, and their logits. Each must then be appended to or removed."""

    def append(self, key: Hashable, token: int) -> None: ...

    def remove(self, key: Hashable, keep: bool = False) -> None:
        """With `keep`, another prompt is likely to continue this sample."""

    def experts(self, key: Hashable, start: int) -> np.ndarray:
        """[tokens, layers, k]: the experts of the sample's tokens from `start` on that have been through the model."""


class Shortcut(Protocol):
    """A faster way to make the batch decoder's passes that have no prefill."""

    fixes_addresses: bool  # so that it is costly to move the cache

    def clear(self) -> None:
        """Must be called when a tensor that the pass reads is replaced. Writing to one in place is fine."""

    def run(
        self, decode: Callable[[Tensor, Shape], Tensor], tails: list[Tail], prefix_rows: CacheRows, tail_rows: CacheRows
    ) -> Tensor:
        """The logits of `tails`. `decode` is the decoder's own pass."""
