"""Joining the experts that an episode's turns report into one record for each sequence, for routing replay.

A token may go through the sampler more than once: when its cache was evicted, or after a weight update. Its record is
from the first time, since that pass gave the next token's log-prob.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from baton.actors.rollout.episodes.prompting import Turn


def already_recorded(turns: Sequence[Turn], prompt: list[int]) -> int:
    """How many of the prompt's first tokens have their experts in earlier turns. A turn never reads its last token."""
    return max((len(turn.ids) - 1 for turn in _recorded_prefixes(turns, prompt)), default=0)


def record_of(chain: Sequence[Turn], turns: Sequence[Turn]) -> np.ndarray | None:
    """`TokenSequence.experts` for a chain of turns. Its start may have been recorded by another of the `turns`."""
    ids = chain[-1].ids
    if (first := chain[0].tokens[0].experts) is None:
        return None
    record = np.empty((len(ids) - 1, *first.shape[1:]), first.dtype)
    for turn in reversed([*chain, *_recorded_prefixes(turns, chain[-1].context.ids)]):
        rows = np.concatenate([token.experts for token in turn.tokens if token.experts is not None])
        stop = len(turn.ids) - 1
        record[stop - len(rows) : stop] = rows
    record.sort()  # the order of a token's experts means nothing, and must not keep a prefix from being shared
    return record


def _recorded_prefixes(turns: Sequence[Turn], ids: list[int]) -> list[Turn]:
    recorded = (turn for turn in turns if turn.tokens[0].experts is not None)
    return [turn for turn in recorded if ids[: len(turn.ids)] == turn.ids]
