"""The checkpoints that stay although they are older than the last `checkpoint.keep`.

- The last good one. Weights can be finite and still ruined, which shows only when the next step gets no finite
  gradient from them. So a checkpoint counts as good once a later step has had one.
- The last healthy one, during a collapse and in a run that may go back. A collapse takes longer to show, so in such a
  run the next one stays too, until it has proved healthy in its turn.
- The best one.
"""

from __future__ import annotations

from baton.config.schema import Config
from baton.controller.checkpoints.best import Ranking
from baton.controller.checkpoints.store import Checkpoint


class Retention:
    """The Saver tells it how far the run has proved itself, and pruning tells it which checkpoints there are."""

    def __init__(self, config: Config) -> None:
        self._ranking = Ranking.of(config.checkpoint)
        self._keep = config.checkpoint.keep
        self.may_roll_back = config.health.max_rollbacks > 0
        self.good_through = 0  # the last step whose weights gave a finite gradient
        self.healthy_through = 0
        self.has_collapsed = False
        self.whole: list[Checkpoint] = []  # as last seen, newest first
        self._spared: set[int] = set()  # by the last pruning

    @property
    def steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self.whole]

    @property
    def good(self) -> int:
        """The step of the last good checkpoint, or 0."""
        return self._newest_through(self.good_through)

    @property
    def best(self) -> Checkpoint | None:
        return self._ranking.best(self.whole) if self._ranking else None

    @property
    def has_let_go(self) -> bool:
        """Whether a checkpoint that the last pruning spared is no longer needed."""
        return bool(self._spared - self._needed())

    def spare(self, whole: list[Checkpoint]) -> set[int]:
        """For pruning: which of the `whole` checkpoints, newest first, must stay."""
        self.whole = whole
        self._spared = self._needed()
        self.whole = [each for place, each in enumerate(whole) if place < self._keep or each.step in self._spared]
        return self._spared

    def _needed(self) -> set[int]:
        needed = {self.good, self.best.step if self.best else 0}
        if self.has_collapsed or self.may_roll_back:
            needed.add(self._newest_through(self.healthy_through))
        if self.may_roll_back:
            needed.add(min((step for step in self.steps if step > self.healthy_through), default=0))
        return needed - {0}

    def _newest_through(self, last: int) -> int:
        return max((step for step in self.steps if step <= last), default=0)
