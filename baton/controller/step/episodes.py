"""An episode as a step function sees it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from baton.errors import StepRefused, nearest
from baton.types import RECORDED, Episode, Message, Transcript

_COUNTS = ("prompt_tokens", "sampled_tokens", "total_tokens", "tool_calls", "tool_errors")
_HINTS = {"completion": " Its last reply is `text`.", "prompt": " Its prompt is at the start of `messages`."}


class Bundle:
    """Transcripts that travel together. They stay in Ray's object store until one of them is read."""

    def __init__(self, owner: str, reference: Any, read: Callable[[], list[Transcript]]) -> None:
        """`owner` tells one session's episodes from another's. A transcript made here has no `reference`."""
        self.owner = owner
        self.reference = reference
        self._read = read
        self._transcripts: list[Transcript] | None = None

    def transcripts(self) -> list[Transcript]:
        if self._transcripts is None:
            self._transcripts = self._read()
        return self._transcripts

    @classmethod
    def of(cls, owner: str, transcript: Transcript) -> Bundle:
        return cls(owner, None, lambda: [transcript])


class EpisodeView:
    """One episode, with the attributes of its line in `episodes/`. A step may set `reward` and `dropped`."""

    __slots__ = ("_advantage", "_bundle", "_origin", "_place", "_record", "_reward")

    def __init__(self, record: Episode, reward: float | None, bundle: Bundle, place: int, origin: int) -> None:
        """`origin` is shared by the episodes that were sampled as one group."""
        self._record = record
        self._reward = reward
        self._bundle = bundle
        self._place = place
        self._origin = origin
        self._advantage: float | None = None

    @property
    def reward(self) -> float | None:
        """The weighted sum of its scores, or None if it has none."""
        return self._reward

    @reward.setter
    def reward(self, value: float) -> None:
        if not (hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0 and math.isfinite(value)):
            raise StepRefused(f"A reward must be a finite number, not {value!r:.60}. To leave one out, set `dropped`.")
        self._reward = self._record.given_reward = float(value)

    @property
    def dropped(self) -> str | None:
        """Why it is left out of the update, if it is."""
        return self._record.dropped

    @dropped.setter
    def dropped(self, reason: str | None) -> None:
        if reason is not None and not (isinstance(reason, str) and reason):
            raise StepRefused(f"`dropped` is a reason such as 'too short', or None. It cannot be {reason!r:.60}.")
        self._record.dropped = reason

    @property
    def advantage(self) -> float | None:
        """None until it has been trained on."""
        return self._advantage

    @property
    def text(self) -> str:
        """The last reply."""
        return self._transcript.text

    @property
    def messages(self) -> list[Message]:
        return self._transcript.messages

    @property
    def sequences(self) -> list[dict[str, list[Any]]]:
        """Each has `token_ids`, `loss_mask`, `logprobs` and `versions`."""
        return [sequence.as_json() for sequence in self._transcript.sequences]

    @property
    def _transcript(self) -> Transcript:
        return self._bundle.transcripts()[self._place]

    def __getattr__(self, name: str) -> Any:
        if name in RECORDED or name in _COUNTS:
            return getattr(self._record, name)
        raise AttributeError(f"An episode has no '{name}'.{_HINTS.get(name) or nearest(name, dir(self))}")

    def __copy__(self) -> EpisodeView:
        """The copy has a reward and a `dropped` of its own."""
        return EpisodeView(copy.copy(self._record), self._reward, self._bundle, self._place, self._origin)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or deep-copied episode carries its tokens with it."""
        return _with_transcript, (self._record, self._reward, self._bundle.owner, self._transcript, self._origin)

    def __dir__(self) -> list[str]:
        return [*RECORDED, *_COUNTS, "reward", "dropped", "advantage", "text", "messages", "sequences"]

    def __repr__(self) -> str:
        return f"Episode(row={self.row}, index={self.index}, reward={self.reward}, tokens={self.sampled_tokens})"


def _with_transcript(
    record: Episode, reward: float | None, owner: str, transcript: Transcript, origin: int
) -> EpisodeView:
    return EpisodeView(record, reward, Bundle.of(owner, transcript), 0, origin)
