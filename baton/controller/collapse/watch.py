"""Following a run step by step: which alarms are new, and up to which step its weights were healthy."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

from baton.config.schema import Config
from baton.config.tasks import in_task, weight_at
from baton.controller.collapse.history import STRETCH, History, Reading
from baton.controller.collapse.signs import REWARD_SIGNS, SIGNS, Alarm, Sign

LOOKBACK = 30  # an alarm blames only the latest steps, so weights that are this much older count as healthy
_QUIET_STEPS = 100  # for which a sign must be absent before it is reported again
_LARGE_SHIFT = 0.2  # the share of the draws that must go to other tasks before earlier steps are no fair comparison


class Watch:
    """All that it knows follows from the lines of metrics.jsonl, so a resumed run replays them into a new one."""

    def __init__(self, config: Config, lines: Iterable[dict[str, Any]] = ()) -> None:
        self._config = config
        self._signs = _signs_to_watch(config)
        self._views = {task: config.of_task(task) for task in self._signs}
        self._histories = {task: History() for task in self._signs}
        self._last_seen: dict[tuple[str | None, Sign | str], int] = {}  # for each sign, and for each kind of collapse
        self._collapses: dict[tuple[str | None, str], Alarm] = {}  # by task and kind: those that are not over
        self._shares: dict[str, float] = {}  # of the tasks, when the whole run's history began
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
        self._step = int(line["step"])
        if _has_shifted(self._shares, shares := _planned_shares(self._config, line)):
            self._shares = shares
            self._histories[None] = History()
        readings = {task: self._read(task, line) for task in self._signs}
        for task, reading in readings.items():
            self._histories[task].add(reading)
        self._collapses = {key: alarm for key, alarm in self._collapses.items() if not self._is_over(key[0], alarm)}
        present = [task for task, reading in readings.items() if task is None or reading.is_scored]
        return [alarm for task in present for sign in self._signs[task] if (alarm := self._news(task, sign))]

    def _news(self, task: str | None, sign: Sign) -> Alarm | None:
        """The sign's alarm, unless the user has been told of it."""
        if (alarm := sign(self._histories[task], self._views[task])) is None:
            return None
        alarm = replace(alarm, message=in_task(task, alarm.message))
        was_quiet = self._step - self._last_seen.get((task, sign), -_QUIET_STEPS) >= _QUIET_STEPS
        self._last_seen[task, sign] = self._step
        if alarm.suspects:
            self._last_seen[task, alarm.kind] = self._step
        if alarm.suspects and (task, alarm.kind) not in self._collapses:
            self._collapses[task, alarm.kind] = self._within_lookback(alarm)
            return alarm
        return alarm if was_quiet and not self._collapses else None

    def _read(self, task: str | None, line: dict[str, Any]) -> Reading:
        config = self._views[task]
        views = config.by_task()
        group_size = min(view.rollout.generations_per_prompt for view in views.values())
        scored = [_scored_episodes(name, line) for name in views]
        passes = [view.eval.pass_reward for view in views.values()]
        pass_reward = fmean(passes, scored) if any(scored) else config.eval.pass_reward
        return Reading.of(_line_of(task, line), group_size, pass_reward)

    def _is_over(self, task: str | None, collapse: Alarm) -> bool:
        is_quiet = self._step - self._last_seen[task, collapse.kind] > STRETCH
        return is_quiet and collapse.is_over(self._histories[task].recent[-STRETCH:])

    def _within_lookback(self, alarm: Alarm) -> Alarm:
        first = max(alarm.suspects[0], self._step - LOOKBACK + 1)
        return replace(alarm, suspects=range(first, max(first, alarm.suspects[-1]) + 1))


def _signs_to_watch(config: Config) -> dict[str | None, list[Sign]]:
    """By task, with None for the whole run.

    The mean reward also falls when a schedule turns to a harder task, so then each task's own is watched. A sampler
    lowers it by design, as it leaves out the rows that are solved.
    """
    steady = [task for task, view in config.by_task().items() if not view.data.sampler.is_on]
    has_schedule = any(isinstance(task.weight, dict) for task in config.tasks.values())
    if len(steady) == len(config.by_task()) and not has_schedule:
        return {None: list(SIGNS)}
    whole_run = [sign for sign in SIGNS if sign not in REWARD_SIGNS]
    return {None: whole_run, **{task: list(REWARD_SIGNS) for task in steady}}


def _planned_shares(config: Config, line: dict[str, Any]) -> dict[str, float]:
    """For the tasks that the run had at that step. A small batch's own shares would be too noisy."""
    names = [found[1] for name in line if (found := re.fullmatch("tasks/([^/]+)/groups/share", name))]
    weights = {name: weight_at(config.tasks[name], line["step"]) if name in config.tasks else 0 for name in names}
    total = sum(weights.values()) or 1
    return {name: weight / total for name, weight in weights.items()}


def _has_shifted(before: dict[str, float], now: dict[str, float]) -> bool:
    """Tasks differ in reward, entropy and gradient norm, so a turn to others can look like a collapse."""
    return before.keys() != now.keys() or sum(abs(now[name] - before[name]) for name in now) / 2 > _LARGE_SHIFT


def _scored_episodes(task: str | None, line: dict[str, Any]) -> int:
    prefix = "" if task is None else f"tasks/{task}/"
    return line.get(f"{prefix}episodes/count", 0) - line.get(f"{prefix}episodes/unscored", 0)


def _line_of(task: str | None, line: dict[str, Any]) -> dict[str, Any]:
    """A step's metrics with the task's own rewards. If the step has none of its episodes, it has no reward."""
    if task is None:
        return line
    prefix = f"tasks/{task}/"
    own = {name.removeprefix(prefix): value for name, value in line.items() if name.startswith(prefix)}
    return line | {"reward/mean": None} | own
