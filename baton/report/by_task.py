"""The curves of each task of a mixture, and of each named held-out set."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from baton.report import curves
from baton.report.curves import Chart, Metrics

_MAX_PARTS = 16  # that get charts of their own
# Charts with a line for each task or set, and the metric that they draw as a run without tasks names it.
_SIDE_BY_SIDE = {
    "Reward by task": "reward/mean",
    "Held-out reward by task or set": "eval/reward/mean",
    "Held-out loss by task or set": "eval/loss",
    "Held-out KL to the teacher by task or set": "eval/teacher_kl",
    "Share of the groups by task": "groups/share",
    "Tokens per turn by task": "tokens/per_turn",
}
_NAMES_A_PART = re.compile(
    r"(?:tasks|eval)/(.+)/(?:reward/mean|episodes/count)|eval/(?!scores/|extras/)(.+)/(?:loss|teacher_kl)/stderr", re.S
)


@dataclass
class Part:
    """A task, a held-out set, or a task's set as `TASK/SET`."""

    name: str
    main: list[Chart]
    minor: list[Chart]


@dataclass
class ByTask:
    side_by_side: list[Chart]
    parts: list[Part]
    count: int  # of parts, also those without charts of their own
    metrics: set[str]  # that belong to a part, and so not among the whole run's curves


def by_task(runs: Sequence[Metrics]) -> ByTask:
    names = _names_by_part(list(dict.fromkeys(name for run in runs for name in run)))
    side_by_side = []
    for title, plain in _SIDE_BY_SIDE.items():
        labels = {own[plain]: part for part, own in names.items() if plain in own}
        side_by_side += curves.charts_of(title, labels, runs)
    parts = [_part(part, own, runs) for part, own in list(names.items())[:_MAX_PARTS]]
    return ByTask(side_by_side, parts, len(names), {name for own in names.values() for name in own.values()})


def _names_by_part(metrics: list[str]) -> dict[str, dict[str, str]]:
    """For each part, the names of its metrics, by the names that they would have in a run of that part alone."""
    found = filter(None, map(_NAMES_A_PART.fullmatch, metrics))
    names: dict[str, dict[str, str]] = {match[1] or match[2]: {} for match in found}
    for name in metrics:
        side, _, rest = name.partition("/")
        cuts = [slash.start() for slash in re.finditer("/", rest)] if side in ("tasks", "eval") else []
        for cut in reversed(cuts) if side == "eval" else cuts:  # a held-out set, `math/aime`, before its task
            plain = ("eval/" if side == "eval" else "") + rest[cut + 1 :]
            if rest[:cut] in names and (side == "tasks" or curves.is_batons(plain)):
                names[rest[:cut]][plain] = name
                break
    return names


def _part(name: str, own: dict[str, str], runs: Sequence[Metrics]) -> Part:
    main, minor = curves.charts(*({plain: run[real] for plain, real in own.items() if real in run} for run in runs))
    for chart in main + minor:
        for line in chart.lines:
            line.metric = own[line.metric]
    return Part(name, main, minor)
