"""Following a run step by step: which alarms are new, and up to which step its weights were healthy."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from baton.config.schema import Config
from baton.controller.collapse.history import STRETCH, History, Reading
from baton.controller.collapse.signs import SIGNS, Alarm, Sign

LOOKBACK = 30  # an alarm blames only the latest steps, so weights that are this much older count as healthy
_QUIET_STEPS = 100  # for which a sign must be absent before it is reported again


class Watch:
    """All that it knows follows from the lines of metrics.jsonl, so a resumed run replays them into a new one."""

    def __init__(self, config: Config, lines: Iterable[dict[str, Any]] = ()) -> None:
        self._config = config
        self._history = History()
        self._last_seen: dict[Sign | str, int] = {}  # for each sign, and for each kind of collapse
        self._collapses: dict[str, Alarm] = {}  # by kind: those that are not over
        self._step = 0
        for line in lines:
            self.add(line)

    @property
    def collapse(self) -> Alarm | None:
        """The earliest that the run has not recovered from."""
        return min(self._collapses.values(), key=lambda alarm: alarm.suspects[0], default=None)

    @property
    def healthy_through(self) -> int:
        """The last step whose weights are known to be healthy. It may be negative."""
        return self.collapse.suspects[0] - 1 if self.collapse else self._step - LOOKBACK

    def add(self, line: dict[str, Any]) -> list[Alarm]:
        """Takes a step's metrics, and returns what the user should be told."""
        reading = Reading.of(line, self._config.rollout.generations_per_prompt)
        self._history.add(reading)
        self._step = reading.step
        self._collapses = {kind: alarm for kind, alarm in self._collapses.items() if not self._is_over(alarm)}
        alarms = []
        for sign in SIGNS:
            if (alarm := sign(self._history, self._config)) is None:
                continue
            was_quiet = self._step - self._last_seen.get(sign, -_QUIET_STEPS) >= _QUIET_STEPS
            self._last_seen[sign] = self._step
            if alarm.suspects:
                self._last_seen[alarm.kind] = self._step
            if alarm.suspects and alarm.kind not in self._collapses:
                self._collapses[alarm.kind] = self._within_lookback(alarm)
                alarms.append(alarm)
            elif was_quiet and not self._collapses:
                alarms.append(alarm)
        return alarms

    def _is_over(self, collapse: Alarm) -> bool:
        is_quiet = self._step - self._last_seen[collapse.kind] > STRETCH
        return is_quiet and collapse.is_over(self._history.recent[-STRETCH:])

    def _within_lookback(self, alarm: Alarm) -> Alarm:
        first = max(alarm.suspects[0], self._step - LOOKBACK + 1)
        return replace(alarm, suspects=range(first, max(first, alarm.suspects[-1]) + 1))
