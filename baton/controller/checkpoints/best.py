"""Which checkpoint is the best. Each has its own score in its marker, so the answer survives whatever they survive."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from baton.config.schema import CheckpointConfig
from baton.controller.checkpoints.store import Checkpoint


@dataclass(frozen=True)
class Ranking:
    """Orders checkpoints by `checkpoint.keep_highest` or `checkpoint.keep_lowest`."""

    key: str
    metric: str
    sign: int

    @classmethod
    def of(cls, config: CheckpointConfig) -> Ranking | None:
        if config.keep_highest:
            return cls("checkpoint.keep_highest", config.keep_highest, 1)
        return cls("checkpoint.keep_lowest", config.keep_lowest, -1) if config.keep_lowest else None

    @property
    def is_held_out(self) -> bool:
        return self.metric.startswith("eval/")

    def scores(self, lines: Iterable[dict[str, Any]]) -> dict[str, float]:
        """For a marker: the metric's mean over those of the lines that have it, or nothing."""
        values = [value for line in lines if (value := line.get(self.metric)) is not None and math.isfinite(value)]
        return {self.metric: fmean(values)} if values else {}

    def best(self, checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
        """Of two that are equal, the earlier."""
        scored = [checkpoint for checkpoint in checkpoints if self.metric in checkpoint.scores]
        return max(scored, key=lambda each: (self.sign * each.scores[self.metric], -each.step), default=None)
