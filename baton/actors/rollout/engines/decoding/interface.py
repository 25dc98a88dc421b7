"""What the built-in engine asks of a decoder."""

from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np
from torch import Tensor


class Decoder(Protocol):
    """Computes the next token's logits for many samples. As a string, it says how."""

    prefilled: int  # tokens, since the start

    def clear(self) -> None: ...

    def add(self, key: Hashable, prompt: list[int], max_tokens: int) -> bool:
        """Starts a sample, unless the cache is too full for it. A lone sample always starts."""

    def step(self) -> tuple[list[Any], Tensor]:
        """The samples that are ready for a token, and their logits. Each must then be appended to or removed."""

    def append(self, key: Hashable, token: int) -> None: ...

    def remove(self, key: Hashable, keep: bool = False) -> None:
        """With `keep`, another prompt is likely to continue this sample."""

    def experts(self, key: Hashable, start: int) -> np.ndarray:
        """[tokens, layers, k]: the experts of the sample's tokens from `start` on that have been through the model."""
