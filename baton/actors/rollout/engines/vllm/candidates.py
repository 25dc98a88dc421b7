"""What vLLM says of each position: the token that it drew, and the likeliest tokens with their log-probs.

Those log-probs are from after top-k and top-p, so the finite ones are the kept set. vLLM's own sampling masks would do
only in its V2 model runner, and they make every request of an engine need a top-k and a temperature above 0.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Candidates(NamedTuple):
    drawn: int
    logprob: float  # of the drawn token
    ids: np.ndarray  # likeliest first, without those that were cut
    logprobs: np.ndarray

    def top(self, count: int) -> tuple[tuple[int, float], ...]:
        return tuple(zip(self.ids[:count].tolist(), self.logprobs[:count].tolist())) if count else ()

    def among_the_listed(self, limit: int, seed: tuple[int, ...]) -> Candidates:
        """A draw from the listed tokens alone, if vLLM may have kept more than the `limit` that it lists.

        It does so for a wide nucleus, and for ties at the last place of top-k. If its token is not listed, another is
        drawn from those that are. With listed mass m, a token then has probability p + (1 - m) p / m, which is p / m.
        """
        if len(self.ids) < limit:
            return self
        logprobs = self.logprobs.astype(np.float64)
        logprobs -= np.logaddexp.reduce(logprobs)
        found = np.flatnonzero(self.ids == self.drawn)
        place = found[0] if len(found) else np.random.default_rng(seed).choice(len(logprobs), p=np.exp(logprobs))
        return Candidates(int(self.ids[place]), float(logprobs[place]), self.ids, logprobs)


def report_candidates() -> None:
    """Makes vLLM's front end, which is in this process, give a `Candidates` as the log-probs of each position.

    It would make a Python object for every listed token, even one that was cut, and hold it until the request ends.
    """
    from vllm.v1.engine.logprobs import LogprobsProcessor

    LogprobsProcessor._update_sample_logprobs = _append_candidates


def _append_candidates(processor: Any, lists: Any) -> None:
    """A row starts with the drawn token. It is as wide as the widest that any request in the batch asked for."""
    for ids, logprobs in zip(lists.logprob_token_ids, lists.logprobs):
        count = np.count_nonzero(logprobs[1 : 1 + processor.num_logprobs] > -np.inf)
        listed = slice(1, 1 + count)
        candidates = Candidates(int(ids[0]), float(logprobs[0]), ids[listed].copy(), logprobs[listed].copy())
        processor.logprobs.append(candidates)
