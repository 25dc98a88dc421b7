"""Failures that are reported with a message rather than a traceback."""

import difflib
from collections.abc import Iterable


class BatonError(Exception):
    """A run failed for a reason that the message explains."""


class ConfigError(BatonError):
    """The config or the data is wrong. Each problem names the key or row, the cause and the fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return f"{len(self.problems)} problems:" + "".join(f"\n- {problem}" for problem in self.problems)


class WeightUpdateError(BatonError):
    """An engine does not hold the weights that it was sent. Restarting it would hide a fault, so the run stops."""


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """' Did you mean ...?' for the closest choice, or an empty string if none is close."""
    lowered = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=cutoff)
    return f" Did you mean '{lowered[matches[0]]}'?" if matches else ""


def one_line(error: BaseException) -> str:
    """A library's exception, short enough to stand inside a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
