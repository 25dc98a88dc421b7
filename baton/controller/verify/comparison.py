"""Each figure of `baton verify`, and its limit.

In float32 the limits are fixed. In bfloat16 rounding depends on the model, so plain transformers is also run in
bfloat16, and the limits are multiples of how far that is from float32.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from baton.controller.verify.plain import Gradient, PlainModel
from baton.controller.verify.trial import Observations, Observed, spread

_TIMES_ROUNDING = 3
_SAME_KERNELS = 1e-5  # for the same tokens in the same shapes
_TRAINER_FLOOR = 1e-4
_SAMPLER_FLOOR = 1e-3  # vLLM's float32 kernels may multiply in TF32
_GRADIENT_FLOOR = 1e-3
_BFLOAT16_SCALE = 0.03
_WIDEST_ANGLE = 0.5


@dataclass
class Finding:
    name: str
    figure: float
    limit: float
    meaning: str  # of a failure

    @property
    def holds(self) -> bool:
        return self.figure <= self.limit


class Comparison:
    """Recomputes the trial's first step, whose optimizer was AdamW with this `beta1`."""

    def __init__(self, found: Observations, plain: PlainModel, beta1: float) -> None:
        dtype = getattr(torch, found.dtype)
        self._found = found
        self._plain = plain
        self._is_float32 = dtype == torch.float32
        self._beta1 = beta1
        self._episodes = [episode for episode in found.before if episode.advantages is not None]
        tokens = sum(len(episode.trainer) for episode in self._episodes)
        terms = [(e.sequences, -e.advantages / tokens) for e in self._episodes if e.advantages is not None]
        self._logprobs, self._gradient = plain.differentiate(terms, torch.float32)
        logprobs, gradient = (self._logprobs, self._gradient) if self._is_float32 else plain.differentiate(terms, dtype)
        self._logprob_limit = _TIMES_ROUNDING * _gap(logprobs, self._logprobs)
        self._rounded_gradient = gradient
        self.notes: list[str] = []

    def findings(self) -> Iterator[Finding]:
        """Those that the trial got far enough for. A fault may fail later ones too, but never an earlier one."""
        found = self._found
        if found.leaks is not None:
            yield self._isolation(found.leaks)
        yield self._trainer()
        if found.samples:
            yield self._sampler()
        if found.checkpoint is not None:
            yield from self._gradients(found.checkpoint)
        if found.samples and found.after:
            yield self._weight_sync(found.after)
        if found.reloading is not None:
            meaning = "The reloaded weights are not those that were saved. Suspect the storage under checkpoint.dir."
            limit = max(_TRAINER_FLOOR, self._logprob_limit) if found.was_repacked else self._repeat_limit
            yield Finding("checkpoint reload", float(found.reloading.mean()), limit, meaning)

    @property
    def _repeat_limit(self) -> float:
        """Experts' kernels round by how many tokens they get, and on a GPU they add in no fixed order."""
        return max(_SAME_KERNELS, self._logprob_limit if self._plain.has_experts else 0)

    def _sampler(self) -> Finding:
        gap = _gap(np.concatenate([episode.sampler for episode in self._episodes]), self._logprobs)
        meaning = "The engine does not compute this model. Try without rollout.engine_args, or another rollout.engine."
        return Finding("sampler log-probs", gap, max(_SAMPLER_FLOOR, self._logprob_limit), meaning)

    def _trainer(self) -> Finding:
        gap = _gap(np.concatenate([episode.trainer for episode in self._episodes]), self._logprobs)
        meaning = "The trainer does not compute this model. Try train.context_parallel=1, or model.dtype=float32."
        return Finding("trainer log-probs", gap, max(_TRAINER_FLOOR, self._logprob_limit), meaning)

    def _isolation(self, leaks: np.ndarray) -> Finding:
        meaning = "Episodes in one micro-batch see each other. train.max_tokens_per_microbatch=1 keeps them apart."
        return Finding("isolation", float(leaks.mean()), self._repeat_limit, meaning)

    def _gradients(self, checkpoint: str) -> Iterator[Finding]:
        expected = self._gradient
        if not _joined(expected).any():
            self.notes.append("rollout.top_p or rollout.top_k kept one token at every place, so there is no gradient.")
            return
        gradient = {name: moment / (1 - self._beta1) for name, moment in self._plain.first_moments(checkpoint).items()}
        scale = _joined(gradient) @ _joined(expected) / np.square(_joined(expected)).sum()
        worst = max(expected, key=lambda name: np.square(gradient[name] - scale * expected[name]).sum())
        rounding = _angle(self._rounded_gradient, expected)
        limit = max(_GRADIENT_FLOOR, min(_TIMES_ROUNDING * rounding, _WIDEST_ANGLE))
        meaning = f"The update points the wrong way, most of all in {worst}."
        yield Finding("gradient direction", _angle(gradient, expected), limit, meaning)
        limit = _GRADIENT_FLOOR if self._is_float32 else max(_BFLOAT16_SCALE, rounding)
        meaning = f"The gradient is {scale:.3g} times what it should be, so the loss is scaled wrongly."
        yield Finding("gradient scale", abs(scale - 1), limit, meaning)

    def _weight_sync(self, episodes: list[Observed]) -> Finding:
        """The worst group counts, since each went to one replica. A stale one is off by as much as the step moved."""
        some = [episodes[index] for index in spread(len(episodes), 4)]
        starting = np.concatenate([self._plain.logprobs(episode.sequences) for episode in some])
        moved = _gap(np.concatenate([episode.trainer for episode in some]), starting)
        groups = [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]
        gap = np.max([np.abs(np.concatenate([e.sampler - e.trainer for e in group])).mean() for group in groups])
        limit = max(_SAMPLER_FLOOR, self._logprob_limit) + (0 if self._is_float32 else moved / 10)
        if moved < 2 * limit:
            self.notes.append(f"The step moved the log-probs by only {moved:.1e}, too little to show a stale engine.")
        meaning = f"After a step that moved the log-probs by {moved:.1e}, the sampler does not have the new weights."
        return Finding("weight sync", float(gap), limit, meaning)


def _gap(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).mean())


def _joined(gradient: Gradient) -> np.ndarray:
    return np.concatenate(list(gradient.values()))


def _angle(found: Gradient, expected: Gradient) -> float:
    """The distance between the two as unit vectors, which for small values is the angle in radians."""
    first, second = _joined(found), _joined(expected)
    return float(np.linalg.norm(first / np.linalg.norm(first) - second / np.linalg.norm(second)))
