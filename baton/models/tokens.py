"""Small helpers for sequences of token ids."""

import numpy as np

MAX_CHARACTERS_PER_TOKEN = 64  # text that is longer than this allows is refused without being tokenized


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the longest common prefix."""
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length
