"""The weight that each token of an episode has in the loss.

`lengths` has the sampled tokens of every episode in an update, on all ranks, so the layout cannot change the result.
"""

import numpy as np


def tokens(lengths: np.ndarray) -> np.ndarray:
    """The mean over all tokens (DAPO, Yu et al. 2025)."""
    return np.full(len(lengths), 1 / lengths.sum())


def episodes(lengths: np.ndarray) -> np.ndarray:
    """The mean over each episode's tokens, and then over episodes (GRPO, Shao et al. 2024, equation 3)."""
    return 1 / (lengths * len(lengths))


def constant(lengths: np.ndarray, max_tokens: int) -> np.ndarray:
    """As if every episode had used its whole budget (Dr. GRPO, Liu et al. 2025)."""
    return np.full(len(lengths), 1 / (max_tokens * len(lengths)))


def sums(lengths: np.ndarray) -> np.ndarray:
    """The sum over each episode's tokens, and then the mean over episodes (REINFORCE)."""
    return np.full(len(lengths), 1 / len(lengths))
