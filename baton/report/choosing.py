"""Which of a run's episodes the page shows: a bounded sample of all of them, or of those that the user asked for."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice, zip_longest

from baton.errors import ConfigError, nearest
from baton.report.reading import Record, SavedRun, spread
from baton.types import FINISH_REASONS

MAX_STEPS = 5
_MAX_GROUPS = 3  # of a step
_MAX_EXTRA_GROUPS = 5  # of a step, for tasks and endings that the page would otherwise lack
_GROUPS_READ = 16  # from the start of each file, for each task
_MOST_GROUPS_READ = 256
_BYTES_READ = 16 << 20

Members = list[Record]  # the episodes of one group


@dataclass(frozen=True)
class Wanted:
    """The filters on the command line."""

    task: str | None = None
    ending: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None

    def __bool__(self) -> bool:
        return self != Wanted()

    def __str__(self) -> str:
        labels = ("task", "ending", "reward at least", "reward at most")
        return ", ".join(f"{label} {value}" for label, value in zip(labels, vars(self).values()) if value is not None)

    def check(self, run: SavedRun) -> None:
        if self.ending is not None and self.ending not in FINISH_REASONS:
            raise ConfigError(f"--ending: expected one of {', '.join(FINISH_REASONS)}, got '{self.ending}'.")
        if self.task is not None and self.task not in (tasks := run.tasks()):
            known = f"{nearest(self.task, tasks)} It has: {', '.join(tasks)}." if tasks else " It is not a mixture."
            raise ConfigError(f"--task: this run has no task '{self.task}'.{known}")
        if self.min_reward is not None and self.max_reward is not None and self.min_reward > self.max_reward:
            raise ConfigError("--min-reward is above --max-reward, so no episode could be shown.")

    def matches(self, episode: Record) -> bool:
        reward = episode["reward"]
        return (
            self.task in (None, episode.get("task"))
            and self.ending in (None, episode.get("ending"))
            and (self.min_reward is None or (reward is not None and reward >= self.min_reward))
            and (self.max_reward is None or (reward is not None and reward <= self.max_reward))
        )


def episode_files(run: SavedRun, wanted: Wanted) -> list[str]:
    """A few, spread over the run. With filters the others follow, for when those have no match."""
    files = [file for file in run.path.glob("episodes/*.jsonl") if file.stem.isdecimal()]
    names = [f"episodes/{file.name}" for file in sorted(files, key=lambda file: -int(file.stem))]
    return list(dict.fromkeys(spread(names, MAX_STEPS) + (names if wanted else [])))


def read_groups(run: SavedRun, name: str, wanted: Wanted) -> list[Members]:
    """The first groups of a file that have a wanted episode. Only with filters is it read to its end."""
    lines = groupby(run.records(name, sys.maxsize if wanted else _BYTES_READ), lambda episode: episode["group"])
    groups: Iterator[Members] = (list(members) for _, members in lines)
    most = min(_GROUPS_READ * max(len(run.tasks()), 1), _MOST_GROUPS_READ)
    found = list(islice((members for members in groups if any(map(wanted.matches, members))), most))
    if not found and not wanted:
        run.notes.append(f"{name} has no whole episode in its first {_BYTES_READ >> 20} MiB.")
    return found


def worth_showing(groups: list[Members], shown: set[tuple[str, str]]) -> list[Members]:
    """Groups whose rewards differ come first, since the model learns from those. Tasks take turns.

    A dropped one follows, and then those with a task or an ending that is not in `shown`, which gains them.
    """
    ranked = sorted(groups, key=rewards_differ, reverse=True)
    dropped = [members for members in ranked if why_dropped(members)]
    kept = _tasks_in_turn([members for members in ranked if not why_dropped(members)])
    room = _MAX_GROUPS - 1 if dropped else _MAX_GROUPS
    chosen = (kept[:room] + dropped)[:_MAX_GROUPS]
    shown.update(*map(_kinds, chosen))
    for members in ranked:
        if len(chosen) < _MAX_GROUPS + _MAX_EXTRA_GROUPS and _kinds(members) - shown:
            chosen.append(members)
            shown |= _kinds(members)
    return chosen


def why_dropped(members: Members) -> str | None:
    reasons = [episode.get("dropped") for episode in members]
    return reasons[0] if all(reasons) else None


def rewards_differ(episodes: list[Record]) -> bool:
    return len({episode["reward"] for episode in episodes} - {None}) > 1


def _tasks_in_turn(groups: list[Members]) -> list[Members]:
    of_task: dict[str | None, list[Members]] = {}
    for members in groups:
        of_task.setdefault(members[0].get("task"), []).append(members)
    return list(filter(None, chain.from_iterable(zip_longest(*of_task.values()))))


def _kinds(members: Members) -> set[tuple[str, str]]:
    return {(key, str(episode.get(key))) for episode in members for key in ("task", "ending")}
