"""Failures that are reported with a message rather than a traceback."""

import difflib
import re
from collections.abc import Iterable

WORKER_LOST = "A worker was lost"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class BatonError(Exception):
    """A run failed for a reason that the message explains."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(BatonError):
    """The config or the data is wrong. Each problem names the key or row, the cause and the fix."""

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return printable(self.problems[0])
        return f"{len(self.problems)} problems:" + "".join(f"\n- {printable(problem)}" for problem in self.problems)


class WeightUpdateError(BatonError):
    """An engine does not hold the weights that it was sent. Restarting it would hide a fault, so the run stops."""


class StepRefused(BatonError):
    """An update could not be made, such as when a user's loss raised. The trainers are unchanged and still usable."""


class StepFailed(BatonError):
    """The user's step function raised, or broke a rule. The message has the user's traceback."""


class RolledBack(BatonError):
    """A trainer or a node was lost, or the run collapsed, and the session has gone back to its checkpoint of `step`."""

    def __init__(self, step: int, cause: str = WORKER_LOST) -> None:
        super().__init__(f"{cause}, so the weights, the draws and the state are back as after step {step}.")
        self.step = step


class StorageError(BatonError):
    """Reading or writing failed. That says nothing about whether the files are good."""


class DamagedCheckpoint(BatonError):
    """A checkpoint was read, and cannot be used."""


def printable(text: str) -> str:
    """Control characters are written as escapes, so that data and model output cannot steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_colour(text: str) -> str:
    """Ray colours its tracebacks."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """' Did you mean ...?' for the closest choice, or an empty string if none is close."""
    lowered = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=cutoff)
    return f" Did you mean '{lowered[matches[0]]}'?" if matches else ""


def one_line(error: BaseException) -> str:
    """A library's exception, short enough to stand inside a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
