"""Joining the kept sets that an episode's turns report into one record for each sequence."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from baton.actors.rollout.episodes.prompting import Turn
from baton.support.kept_sets import KeptSets


def kept_sets_of(chain: Sequence[Turn], loss_mask: np.ndarray) -> KeptSets | None:
    """`TokenSequence.kept` for a chain of turns. A turn that is left out of the loss may have had any settings."""
    trained = [token for turn in chain for i, token in enumerate(turn.tokens, len(turn.context.ids)) if loss_mask[i]]
    sets = [token.kept for token in trained if token.kept is not None]
    if not sets:
        return None
    if len(sets) < len(trained):
        raise ValueError("Some of a sequence's trained turns were sampled with top_p or top_k, and some without.")
    return KeptSets.of(sets)
