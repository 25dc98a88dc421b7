"""What a logger does. Threads, retries and catching up are `Delivery`'s job, so a logger only sends, or raises."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunInfo:
    """The run, as a logger is told of it."""

    id: str  # stays the same when the run resumes or its folder moves. A copy of the folder gets another.
    name: str
    folder: Path
    config: dict[str, Any]  # as config.yaml has it, without secrets


@dataclass(frozen=True)
class Record:
    """The numbers in one line of metrics.jsonl or eval.jsonl."""

    step: int
    metrics: dict[str, float]
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, line: dict[str, Any]) -> Record:
        metrics = {
            name: float(value)
            for name, value in line.items()
            if name != "step" and isinstance(value, numbers.Real) and not math.isnan(value)
        }
        return cls(int(line["step"]), metrics)


class Logger:
    """One destination, for as long as a process trains. Every method is called on one thread, and may block."""

    title: str  # its name in messages
    records_per_call = 1  # the most that `log_metrics` gets. A call that fails is repeated whole.
    longest_pause = 0.0  # in seconds. The pause between attempts doubles up to this.

    def open(self, run: RunInfo, say: Callable[[str], None]) -> str:
        """Starts or continues the run. Returns a name for where it logs: a place with a new name gets the history."""
        raise NotImplementedError

    def log_metrics(self, records: Sequence[Record]) -> None:
        raise NotImplementedError

    def rewind(self, step: int) -> None:
        """The steps after this one are about to be sent again, with other values."""

    def log_samples(self, columns: dict[str, list[Any]]) -> None:
        """A few of a step's episodes, as a table."""

    def log_event(self, step: int, kind: str, message: str) -> None:
        """A line of events.jsonl."""

    def log_status(self, status: str) -> None:
        """How the run ended: FINISHED, FAILED or KILLED."""

    def log_report(self, path: Path) -> None:
        """The run's report.html."""

    def close(self) -> None:
        """The last call."""

    def is_outage(self, error: BaseException) -> bool:
        """Whether the same call may succeed later. That goes for any error but a mistake in the call."""
        return not isinstance(error, TypeError | ValueError | LookupError | AttributeError | NameError)

    def answers(self) -> bool | None:
        """Whether the destination is up. None if there is no way to ask."""
        return None

    def holds(self, record: Record) -> bool:
        """Whether the destination has this already. Asked only where the run folder does not say what was sent."""
        return False

    def records_received(self) -> int | None:
        """For a logger that uploads later: how many records, of all that earlier processes gave it, have arrived."""
        return None
