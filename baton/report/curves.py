"""Which metrics are drawn together, and where their points fall."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from baton.report.reading import Column, stretches

LEFT, RIGHT, TOP, BOTTOM = 46, 350, 8, 150  # the plot, in a picture of 360 by 170
_MAX_POINTS = 150
_MAX_LINES = 6  # in a chart: there are as many colours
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
    r"|(endings|episodes|experts|extras|groups|logprob_error|memory|scores|staleness|time|tokens|tools|value)/.*|step_kl)",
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


def charts(metrics: Mapping[str, Column]) -> tuple[list[Chart], list[Chart]]:
    """The main charts, followed by the user's own metrics; and the minor ones that are not always zero."""
    if "reward/mean" not in metrics:  # with no rewards, every episode is unscored
        metrics = {name: column for name, column in metrics.items() if not name.endswith("episodes/unscored")}
    last_step = max((max(column) for column in metrics.values()), default=0)
    main = [Chart(title, lines, last_step) for title, lines in _main_lines(metrics)][:_MAX_CHARTS]
    drawn = {line.metric for chart in main for line in chart.lines}
    rest = [name for name in metrics if name not in drawn and not _NOT_DRAWN.fullmatch(name)]
    own = [name for name in rest if not _MINOR.fullmatch(name)]
    minor = [name for name in rest if _MINOR.fullmatch(name) and any(metrics[name].values())]

    def one_each(names: list[str]) -> list[Chart]:
        return [Chart(name, [_line(metrics, name, "")], last_step) for name in names[:_MAX_CHARTS]]

    return main + one_each(own), one_each(own[_MAX_CHARTS:]) + one_each(minor)


def standard_errors(metrics: Mapping[str, Column], name: str) -> Column:
    """Held-out figures have them, as `eval/NAME/stderr` beside `eval/NAME/mean` or `eval/NAME`."""
    return metrics.get(f"{name.removesuffix('/mean')}/stderr", {}) if name.startswith("eval/") else {}


def ticks(low: float, high: float) -> list[float]:
    """Three to six round numbers."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 5.5)
    return [i * gap for i in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _main_lines(metrics: Mapping[str, Column]) -> Iterator[tuple[str, list[Line]]]:
    for title, pattern in _MAIN.items():
        lines = []
        for name, column in metrics.items():
            is_hidden = name.startswith(_HIDDEN_IF_ZERO) and not any(column.values())
            if (found := re.fullmatch(pattern, name, re.S)) and not is_hidden:
                label = found[1].replace("pass_at_", "pass@") if found.groups() else _LABELS.get(name, "")
                lines.append(_line(metrics, name, label))
        if len(lines) == 1 and _repeats_reward(metrics, lines[0].metric):
            continue
        for start in range(0, len(lines), _MAX_LINES):
            yield title, lines[start : start + _MAX_LINES]


def _repeats_reward(metrics: Mapping[str, Column], name: str) -> bool:
    side, is_score, _ = name.partition("scores/")
    return bool(is_score) and metrics[name] == metrics.get(f"{side}reward/mean")


def _line(metrics: Mapping[str, Column], name: str, label: str) -> Line:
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
    return Line(name, label, points, column[max(column)], bool(errors))
