"""Which metrics are drawn together, and where their points fall."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from baton.report.reading import Column, stretches

Metrics = Mapping[str, Column]  # of one run

LEFT, RIGHT, TOP, BOTTOM = 46, 350, 8, 150  # the plot, in a picture of 360 by 170
_MAX_POINTS = 150
_MAX_LINES = 6  # of one run in a chart: there are as many colours
_MAX_CHARTS = 40

# Each pattern's group, if it has one, names the line.
_MAIN = {
    "Reward": r"(?:eval/)?reward/mean",
    "KL to the teacher": r"(?:eval/)?teacher_kl",
    "Loss": r"(?:eval/)?loss",
    "Episodes that failed or are not in the reward": r"episodes/(errors|unscored)",
    "Held-out pass@k": r"eval/(pass_at_\d+)/mean",
    "Scores": r"scores/(.*)",
    "Held-out scores": r"eval/scores/(.*)",
    "Tokens per turn": r"(?:eval/)?tokens/per_turn",
    "Entropy": r"entropy",
    "KL per token": r"kl|step_kl",
    "Share of tokens clipped": r"clipped",
    "Explained variance": r"value/explained_variance",
    "Value loss": r"value/loss",
    "Gradient norm": r"grad_norm",
    "Load of the busiest expert, over an even share": r"experts/peak_load/(.*)",
    "Share of expert choices that replay overrode": r"experts/overridden",
    "Share of flat groups": r"groups/flat",
    "Dropped groups": r"groups/dropped",
    "How episodes ended": r"endings/(.*)",
    "Tokens per second": r"tokens/per_second",
}
_LABELS = {
    **dict.fromkeys(("reward/mean", "tokens/per_turn", "loss", "teacher_kl"), "training"),
    **dict.fromkeys(("eval/reward/mean", "eval/tokens/per_turn", "eval/loss", "eval/teacher_kl"), "held-out"),
    "kl": "to the reference",
    "step_kl": "moved in the step",
}
_HIDDEN_IF_ZERO = ("endings/", "episodes/errors", "episodes/unscored", "groups/dropped", "step_kl")
_NOT_DRAWN = re.compile(r"(train|rollout)-\d+/.*|eval/.*/stderr|(eval/)?episodes/count")
# Baton's metrics that have no main chart. Any name outside these and `_MAIN` is taken to be the user's own.
_MINOR = re.compile(
    r"(eval/)?(lr|updates|kl_coef|microbatches|reward/std|turns/mean|update/skipped|correction/clipped"
    r"|(endings|episodes|experts|extras|groups|kept|logprob_error|memory|sampler|scores|staleness|time|tokens|tools|value)/.*"
    r"|step_kl)",
    re.S,
)


@dataclass
class Point:
    """A step, or the mean of a stretch of steps. `low` and `high` are its standard error, or else its range."""

    step: float
    value: float
    low: float
    high: float


@dataclass
class Line:
    metric: str
    label: str
    points: list[Point]
    last: float
    has_errors: bool
    colour: int  # from 1
    run: int  # 0, or 1 for the run that it is compared with


class Chart:
    """Lines that share two axes. `x` and `y` turn steps and values into SVG coordinates."""

    def __init__(self, title: str, lines: list[Line], last_step: int) -> None:
        self.title = title
        self.lines = lines
        self._last_step = max(last_step, 1)
        points = [point for line in lines for point in line.points]
        low, high = min(point.low for point in points), max(point.high for point in points)
        if high - low <= max(1e-9 * abs(high), 1e-30):
            low, high = (low - abs(low) / 2, high + abs(high) / 2) if abs(high) > 1e-30 else (0, 1)
        self._low, self._high = low - (high - low) * 0.05, high + (high - low) * 0.05
        self.y_ticks = ticks(self._low, self._high)
        self.x_ticks = [int(tick) for tick in ticks(0, self._last_step) if tick == int(tick)]

    def x(self, step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / self._last_step, 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * ((value - self._low) / (self._high - self._low)), 1)

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x(point.step)},{self.y(point.value)}" for point in line.points)

    def band(self, line: Line) -> str:
        """The outline of the range of values behind each point, if points average several steps."""
        if line.has_errors or all(point.low == point.high for point in line.points):
            return ""
        corners = [(p.step, p.high) for p in line.points] + [(p.step, p.low) for p in reversed(line.points)]
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in corners)


def charts(*runs: Metrics) -> tuple[list[Chart], list[Chart]]:
    """The main charts, followed by the user's own metrics; and the minor ones that are not always zero."""
    names = list(dict.fromkeys(name for run in runs for name in run))
    if "reward/mean" not in names:  # with no rewards, every episode is unscored
        names = [name for name in names if not name.endswith("episodes/unscored")]
    main = [chart for title, labels in _main_labels(names, runs) for chart in charts_of(title, labels, runs)]
    main = main[:_MAX_CHARTS]
    drawn = {line.metric for chart in main for line in chart.lines}
    rest = [name for name in names if name not in drawn and not _NOT_DRAWN.fullmatch(name)]
    own = [name for name in rest if not _MINOR.fullmatch(name)]
    minor = [name for name in rest if _MINOR.fullmatch(name) and not _is_always_zero(name, runs)]

    def one_each(names: list[str]) -> list[Chart]:
        return [chart for name in names[:_MAX_CHARTS] for chart in charts_of(name, {name: ""}, runs)]

    return main + one_each(own), one_each(own[_MAX_CHARTS:]) + one_each(minor)


def charts_of(title: str, labels: dict[str, str], runs: Sequence[Metrics]) -> list[Chart]:
    """A line for each of these metrics in each run, in as many charts as that takes."""
    last_step = max((next(reversed(column)) for run in runs for column in run.values()), default=0)
    names = list(labels)[: _MAX_LINES * _MAX_CHARTS]
    found = []
    for start in range(0, len(names), _MAX_LINES):
        lines = [
            # With one metric, the colours are free to tell the runs apart.
            _line(run, name, labels[name], colour + number if len(names) == 1 else colour, number)
            for colour, name in enumerate(names[start : start + _MAX_LINES], 1)
            for number, run in enumerate(runs)
            if name in run
        ]
        found.append(Chart(title, lines, last_step))
    return found


def is_batons(name: str) -> bool:
    """Whether Baton itself has a metric of this name."""
    patterns = (*_MAIN.values(), _MINOR.pattern, r"eval/(reward|loss|teacher_kl|pass_at_\d+)/stderr")
    return any(re.fullmatch(pattern, name, re.S) for pattern in patterns)


def standard_errors(metrics: Metrics, name: str) -> Column:
    """Held-out figures have them, as `eval/NAME/stderr` beside `eval/NAME/mean` or `eval/NAME`."""
    return metrics.get(f"{name.removesuffix('/mean')}/stderr", {}) if name.startswith("eval/") else {}


def ticks(low: float, high: float) -> list[float]:
    """Three to six round numbers."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 5.5)
    return [i * gap for i in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _main_labels(names: list[str], runs: Sequence[Metrics]) -> Iterator[tuple[str, dict[str, str]]]:
    for title, pattern in _MAIN.items():
        labels = {}
        for name in names:
            is_hidden = name.startswith(_HIDDEN_IF_ZERO) and _is_always_zero(name, runs)
            if (found := re.fullmatch(pattern, name, re.S)) and not is_hidden:
                labels[name] = found[1].replace("pass_at_", "pass@") if found.groups() else _LABELS.get(name, "")
        if len(labels) != 1 or not all(_repeats_reward(run, name) for name in labels for run in runs if name in run):
            yield title, labels


def _is_always_zero(name: str, runs: Sequence[Metrics]) -> bool:
    return not any(any(run.get(name, {}).values()) for run in runs)


def _repeats_reward(metrics: Metrics, name: str) -> bool:
    side, is_score, _ = name.partition("scores/")
    return bool(is_score) and metrics[name] == metrics.get(f"{side}reward/mean")


def _line(metrics: Metrics, name: str, label: str, colour: int, run: int) -> Line:
    column = metrics[name]
    errors = standard_errors(metrics, name)
    points = []
    for steps in stretches(sorted(column), _MAX_POINTS // 3 if errors else _MAX_POINTS):
        values = [column[step] for step in steps]
        point = Point(fmean(steps), fmean(values), min(values), max(values))
        if errors:  # every evaluation has the same rows, so averaging several does not shrink the error
            error = fmean(errors.get(step, 0.0) for step in steps)
            point.low, point.high = point.value - error, point.value + error
        points.append(point)
    return Line(name, label, points, column[max(column)], bool(errors), colour, run)
