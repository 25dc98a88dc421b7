"""Built-in rewards for a reply's form, whatever it says."""

import re
from dataclasses import dataclass
from typing import Any


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"pattern: not a valid regular expression: {error}. In YAML, use single quotes.") from None


@dataclass
class Format:
    """1 if the pattern is found in the reply."""

    pattern: str

    def __post_init__(self) -> None:
        self._pattern = compiled(self.pattern)

    def __call__(self, completion: str) -> float:
        return float(self._pattern.search(completion) is not None)


@dataclass
class Length:
    """Linear in the number of sampled tokens, from 0 at `zero_at` to 1 at `one_at`, and clamped to [0, 1]."""

    one_at: int
    zero_at: int = 0

    def __post_init__(self) -> None:
        if self.one_at == self.zero_at or min(self.one_at, self.zero_at) < 0:
            raise ValueError("one_at: this and zero_at must be two different counts of tokens, neither below 0.")

    def __call__(self, episode: dict[str, Any]) -> float:
        count = sum(sum(sequence["loss_mask"]) for sequence in episode["sequences"])
        return min(1.0, max(0.0, (count - self.zero_at) / (self.one_at - self.zero_at)))


def unfinished(finish_reason: str) -> float:
    """-1 if the episode ran out of tokens or turns."""
    return 0.0 if finish_reason == "stop" else -1.0
