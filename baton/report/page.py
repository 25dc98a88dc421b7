"""Renders `page.html` from a run folder."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from tokenizers import Tokenizer

from baton.config.secrets import without_passwords
from baton.errors import BatonError, ConfigError, without_colour
from baton.report import curves
from baton.report.by_task import by_task
from baton.report.choosing import Wanted
from baton.report.comparing import config_differences
from baton.report.filters import Filters
from baton.report.groups import sampled_groups
from baton.report.reading import Record, SavedRun, read_run
from baton.report.timeline import timeline
from baton.report.tokens import find_tokenizer
from baton.support.storage import replace_file

_MAX_EVENTS = 100
_MAX_ALARMS = 4
# The kinds of event that are also shown at the top of the page.
_ALARMS = ("reward_fall", "entropy_collapse", "entropy_explosion", "gradient_spike", "logprob_drift", "rollback")
# Characters that are invisible, or that reverse the direction of text, are shown as symbols.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"} | dict.fromkeys(
    [*range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A), *range(0xD800, 0xE000)], 0xFFFD
)


def write_report(
    folder: Path,
    output: Path | None = None,
    tokenizer: Tokenizer | Path | None = None,
    status: str | None = None,
    other: Path | None = None,
    wanted: Wanted | None = None,
) -> tuple[Path, list[str]]:
    """Returns the page's path, and notes on what it lacks. A run that is ending knows its `status` and `tokenizer`.

    The page compares the run with the one in `other`, and shows only the episodes that are `wanted`.
    """
    run = read_run(folder)
    runs = [run, read_run(other)] if other else [run]
    wanted = wanted or Wanted()
    wanted.check(run)
    output = output or folder / ("compare.html" if other else "report.html")
    if output.is_dir():
        raise ConfigError(f"{output} is a folder. Name a file for the report, with -o.")
    tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else find_tokenizer(run, tokenizer)
    page = _render(runs, tokenizer, status, wanted)
    try:
        replace_file(output, page.encode())
    except OSError as error:
        raise BatonError(f"Cannot write {output}: {error.strerror}.") from None
    return output, run.notes


def _render(runs: list[SavedRun], tokenizer: Tokenizer | None, status: str | None, wanted: Wanted) -> str:
    run, *others = runs
    names = [each.name for each in runs]
    if len(set(names)) < len(names):
        names = [str(each.path) for each in runs]
    run.notes += [f"{names[1]}: {note}" for each in others for note in each.notes]
    steps = sampled_groups(run, tokenizer, wanted)
    if wanted and not steps:
        run.notes.append(f"No episode in the run's files has {wanted}.")
    if steps and tokenizer is None:
        run.notes.append(
            "The model's tokenizer.json is not on this machine, so episodes are shown by message and not by token. "
            "Name it with --tokenizer."
        )
    alarms: deque[Record] = deque(maxlen=_MAX_ALARMS)
    events = enumerate(_noting_alarms(run.records("events.jsonl"), alarms), 1)
    numbered = [*islice(events, _MAX_EVENTS // 2), *deque(events, _MAX_EVENTS // 2)]
    tasks = by_task([each.metrics for each in runs])
    whole = [{name: column for name, column in each.metrics.items() if name not in tasks.metrics} for each in runs]
    main, minor = curves.charts(*whole)
    jinja = jinja2.Environment(autoescape=True, finalize=_visible, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {"number": _number, "duration": _duration, "clip": _clip, "plain": _plain}
    return jinja.from_string(_packaged("page.html")).render(
        style=Markup(_packaged("style.css")),
        run=run,
        names=names,
        differences=config_differences(run, others[0]) if others else None,
        status=status or run.status(),
        step=max(run.metrics.get("time/step", [0])),
        headlines=_headlines(whole),
        alarms=alarms,
        curves=curves,
        main=main,
        minor=minor,
        tasks=tasks,
        timeline=timeline(run.metrics),
        events=[event for _, event in numbered],
        event_count=numbered[-1][0] if numbered else 0,
        steps=steps,
        wanted=wanted,
        filters=Filters([card.episode for groups in steps.values() for group in groups for card in group.cards]),
        open_step=next((step for step, groups in steps.items() if groups[0].rewards_differ), max(steps, default=None)),
    )


def _noting_alarms(events: Iterator[Record], alarms: deque[Record]) -> Iterator[Record]:
    for event in events:
        if event.get("kind") in _ALARMS:
            alarms.append(event)
        yield event


def _packaged(name: str) -> str:
    return files("baton.report").joinpath(name).read_text(encoding="utf-8")


def _headlines(runs: Sequence[curves.Metrics]) -> dict[str, list[tuple[int, float, float, float | None]]]:
    """By label, for each run that has the metric: its number, its first and last value, and the last's error."""
    known = dict.fromkeys(name for run in runs for name in run).keys()
    sizes = [name.split("/")[1].removeprefix("pass_at_") for name in known if name.startswith("eval/pass_at_")]
    names = {"Training reward": "reward/mean", "Held-out reward": "eval/reward/mean"}
    names |= {f"Held-out pass@{k}": f"eval/pass_at_{k}/mean" for k in sizes[:1] + sizes[-1:]}
    names |= {"KL to the teacher": "teacher_kl", "Held-out KL to the teacher": "eval/teacher_kl"}
    if not {"reward/mean", "teacher_kl"} & known:  # a policy-gradient loss says little about progress
        names["Training loss"] = "loss"
    names["Held-out loss"] = "eval/loss"
    headlines = defaultdict(list)
    for label, name in names.items():
        for number, run in enumerate(runs):
            if column := run.get(name):
                first, last = min(column), max(column)
                error = curves.standard_errors(run, name).get(last)
                headlines[label].append((number, column[first], column[last], error))
    return headlines


def _visible(value: Any) -> Any:
    return value.translate(_VISIBLE) if isinstance(value, str) and not isinstance(value, Markup) else value


def _plain(traceback: Any) -> str:
    """Without passwords, or the colour codes that Ray writes."""
    return without_passwords(without_colour(str(traceback)))


def _clip(value: Any, most: int = 80) -> str:
    text = str(value)
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def _number(value: Any, digits: int = 3) -> str:
    if not isinstance(value, int | float):
        return "none" if value is None else _clip(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.{digits}g}"


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 300 else (1, "s")
    return f"{seconds / size:.3g} {unit}"
