"""Reading a run folder that may be in use, or may have been left by a crash."""

import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml

from baton.errors import ConfigError
from baton.support.run_state import read_run_state

T = TypeVar("T")
Record = dict[str, Any]
Column = dict[int, float]  # a metric, in the order of its steps

_LARGEST = 1e300  # an axis for larger values would overflow
_SILENCE_SECONDS = 30  # a live run rewrites its heartbeat several times within this


@dataclass
class SavedRun:
    """What could be read of a run folder. Damage becomes a note on the page, not an error."""

    path: Path
    state: Record
    config_text: str = ""
    config: Record = field(default_factory=dict)
    metrics: dict[str, Column] = field(default_factory=dict)  # the finite values, of training and of evaluation
    notes: list[str] = field(default_factory=list)  # what the page lacks, and why

    def setting(self, key: str) -> Any:
        """None if the saved config is too old to have it."""
        value: Any = self.config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    @property
    def name(self) -> str:
        return str(self.setting("mlflow.run_name") or self.path.resolve().name)

    def tasks(self) -> list[str]:
        """Those of a mixture, also any that were taken out at a resume."""
        configured = self.setting("tasks")
        measured = (found[1] for name in self.metrics if (found := re.fullmatch("tasks/(.+)/episodes/count", name)))
        return list(dict.fromkeys([*map(str, configured if isinstance(configured, dict) else ()), *measured]))

    def status(self) -> str:
        if self.state.get("finished"):
            return "finished"
        with suppress(OSError):
            if time.time() - (self.path / ".owner").stat().st_mtime < _SILENCE_SECONDS:
                return "running"
        return "unfinished"

    def records(self, name: str, max_bytes: int = sys.maxsize) -> Iterator[Record]:
        """The whole lines in a file's first `max_bytes`. A running job may prune the file at any time."""
        damaged = False
        for line in self._lines(name, max_bytes):
            record = None
            with suppress(ValueError):
                record = json.loads(line)
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record
            elif not damaged:
                damaged = True
                self.notes.append(f"{name} has damaged lines, which are left out.")

    def _lines(self, name: str, left: int) -> Iterator[bytes]:
        try:
            with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                while (line := file.readline(left)).endswith(b"\n"):
                    left -= len(line)
                    yield line
        except OSError as error:
            self.notes.append(f"{name} cannot be read: {error.strerror}.")


def read_run(path: Path) -> SavedRun:
    run = SavedRun(path, _state(path))
    try:
        run.config_text = (path / "config.yaml").read_text(errors="replace")
        run.config = yaml.safe_load(run.config_text)
    except (OSError, yaml.YAMLError):
        run.notes.append("config.yaml is missing or damaged.")
    columns: dict[str, Column] = defaultdict(dict)
    for file in ("metrics.jsonl", "eval.jsonl"):
        for record in run.records(file):
            step = record.pop("step")
            for name, value in record.items():
                if isinstance(value, int | float) and abs(value) < _LARGEST:
                    columns[name][step] = value
    run.metrics = {name: dict(sorted(column.items())) for name, column in columns.items()}
    return run


def _state(path: Path) -> Record:
    try:
        state = read_run_state(path)
    except OSError as error:
        raise ConfigError(f"Cannot read {path / 'run.json'}: {error.strerror}.") from None
    if state is None:
        runs = sorted(file.parent for file in path.glob("*/run.json"))
        example = f", such as {runs[-1]}" if runs else ""
        why = "is not a Baton run: it has no run.json" if path.is_dir() else "is not a folder"
        raise ConfigError(f"{path} {why}. Name a run's output_dir{example}.")
    return state


def spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced items, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]


def stretches(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """All of the items, in consecutive stretches of about equal length."""
    count = min(len(items), most)
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]
