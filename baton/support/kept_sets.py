"""The tokens that `top_p` and `top_k` left the sampler to choose from, for each trained token.

The trainer normalises over these very sets. It could not find them again from its own logits, which differ from the
sampler's by rounding, and by every update since.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_KEPT = 1024  # tokens in a set, so one takes at most 4 KiB. A wider nucleus is cut to its likeliest tokens.


@dataclass(frozen=True)
class KeptSets:
    """Sets of token ids, one after another in a flat array."""

    sizes: np.ndarray  # [sets]
    ids: np.ndarray  # [sum of sizes], ascending within a set

    @classmethod
    def of(cls, sets: Sequence[np.ndarray]) -> KeptSets:
        sizes = np.array([len(ids) for ids in sets], np.int32)
        return cls(sizes, np.concatenate([np.sort(ids) for ids in sets], dtype=np.int32))

    @classmethod
    def joined(cls, parts: Sequence[KeptSets]) -> KeptSets:
        return cls(np.concatenate([part.sizes for part in parts]), np.concatenate([part.ids for part in parts]))

    def owners(self) -> np.ndarray:
        """For each entry of `ids`, the number of its set."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def select(self, chosen: np.ndarray) -> KeptSets:
        """The sets for which the mask `chosen` is true."""
        return KeptSets(self.sizes[chosen], self.ids[np.repeat(chosen, self.sizes)])

    def below(self, vocabulary: int) -> KeptSets:
        """Without the ids that a smaller vocabulary lacks. That may leave a set empty."""
        known = self.ids < vocabulary
        return KeptSets(np.bincount(self.owners()[known], minlength=len(self.sizes)), self.ids[known])

    def as_json(self, loss_mask: np.ndarray) -> dict[str, Any]:
        """A size for each token of the sequence, and the differences between successive ids, compressed."""
        sizes = np.zeros(len(loss_mask), np.int32)
        sizes[loss_mask > 0] = self.sizes
        differences = np.diff(self.ids, prepend=0).astype("<i4")
        packed = base64.b64encode(zlib.compress(differences.tobytes(), level=1))
        return {"kept_sizes": sizes.tolist(), "kept_ids": packed.decode()}
