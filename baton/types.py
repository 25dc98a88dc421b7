"""What crosses actor boundaries.

An episode travels in two parts. The `Episode` is small and goes to the controller. The `Transcript` holds its text and
tokens, and goes by reference from the rollout replica to whoever reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

    from baton.support.kept_sets import KeptSets

Message = dict[str, Any]
Prompt = str | list[Message]
Row = dict[str, Any]
Metrics = dict[str, float]
Code = str | Callable[..., Any]  # file.py:name or module:name; from Python, also the object itself

NOT_SAMPLED = -1  # the version of a trained token that was given, as in supervised data. It has no sampler log-prob.
UNUSED = "unused"  # why an episode is dropped that was sampled and not passed to `train`
# The attributes of an Episode that its line in episodes/ has, and that a step function can only read.
RECORDED = ("step", "task", "row", "group", "index", "finish_reason", "ending", "error", "turns", "scores", "extras")


class TokenPrompt(str):
    """A prompt that the data gives as token ids. The model gets those very ids, and rewards get their text."""

    ids: list[int]

    @classmethod
    def of(cls, ids: list[int], text: str = "") -> TokenPrompt:
        """The text is empty until the prompt reaches a tokenizer."""
        prompt = cls(text)
        prompt.ids = ids
        return prompt


# Why an episode ended, and the coarser finish_reason that each ending is reported as.
FINISH_REASONS = {
    "stop": "stop",
    "length": "length",
    "context_full": "length",
    "long_observation": "length",
    "max_turns": "max_turns",
    "timeout": "error",
    "exception": "error",
}


@dataclass(frozen=True)
class GroupRequest:
    """Samples of one draw of one data row: the whole group, or consecutive members of it."""

    step: int
    group: int
    row: int | None  # its number in the data; a row that the user's step made has none
    data: dict[str, Any]
    prompt: Prompt
    indices: range
    seed: tuple[int, ...]  # the run's seed and the draw's identity; a sample's seed adds its index
    temperature: float
    tools: list[dict[str, Any]] = field(default_factory=list)  # the schemas in the row's own `tools` column
    reference: list[Message] = field(default_factory=list)  # the assistant's messages that the row's prompt ended with
    task: str | None = None  # its name under `tasks`, if the run has them
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    record_kept: bool = True  # the tokens that top_p and top_k kept, which only training needs


@dataclass
class Episode:
    step: int
    row: int | None
    group: int
    index: int
    ending: str = "stop"
    scores: dict[str, float | None] = field(default_factory=dict)
    prompt_tokens: int = 0
    sampled_tokens: int = 0  # those that are in the loss, so without the masked_tokens
    total_tokens: int = 0
    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    oldest_version: int | None = None  # of the weights that sampled any of its tokens, or NOT_SAMPLED
    error: str | None = None  # a traceback from user code; such an episode's scores do not count
    error_reward: float | None = None  # its reward instead, if the error may be the policy's doing
    reward_crashed: bool = False  # the error is a reward function's, and not a server's or a reward model's
    tool_failures: dict[str, str] = field(default_factory=dict)  # by tool: its first traceback or time-out
    extras: dict[str, Any] = field(default_factory=dict)  # what rewards reported beside their scores, as JSON values
    dropped: str | None = None  # why it is left out of the update, such as flat, surplus, unscored or unused
    given_reward: float | None = None  # set by the user's step, in place of the weighted sum of its scores
    task: str | None = None  # its name under `tasks`, if the run has them
    masked_tokens: int = 0  # left out of the loss, because an agent's request changed their distribution
    notices: list[str] = field(default_factory=list)  # about an agent's requests; the user is told each once

    @property
    def finish_reason(self) -> str:
        return FINISH_REASONS[self.ending]

    @property
    def is_given(self) -> bool:
        """Whether its replies came from data, and not from the sampler."""
        return self.oldest_version == NOT_SAMPLED

    def as_json(self, transcript: Transcript, **more: Any) -> dict[str, Any]:
        """As in `episodes/`, and as rewards get it."""
        record = {name: getattr(self, name) for name in (*RECORDED, "dropped")} | more
        sequences = [sequence.as_json() for sequence in transcript.sequences]
        return record | {"text": transcript.text, "messages": transcript.messages, "sequences": sequences}


@dataclass
class TokenSequence:
    """Four arrays of equal length. Entry i of `logprobs` and `versions` describes token i where `loss_mask` is set.

    For routing replay it also has the experts that the sampler chose for every token but the last, which it never read.
    """

    token_ids: np.ndarray
    loss_mask: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    experts: np.ndarray | None = None  # [tokens - 1, layers with experts, k]
    kept: KeptSets | None = None  # a set for each token whose `loss_mask` is set, if top_p or top_k was in force

    def as_json(self) -> dict[str, Any]:
        record = {name: getattr(self, name).tolist() for name in ("token_ids", "loss_mask", "logprobs", "versions")}
        return record | (self.kept.as_json(self.loss_mask) if self.kept else {})


@dataclass
class Transcript:
    text: str  # the last reply
    messages: list[Message]
    sequences: list[TokenSequence]


class Stored(NamedTuple):
    """Where a transcript is."""

    bundle: Any  # a Ray reference to a list of them
    place: int

    async def read(self) -> Transcript:
        return (await self.bundle)[self.place]


def fetch(stored: Sequence[Stored]) -> list[Transcript]:
    """Asks for all their bundles at once, and blocks."""
    futures = {bundle: bundle.future() for bundle in {bundle for bundle, _ in stored}}
    return [futures[bundle].result()[place] for bundle, place in stored]


@dataclass
class Batch:
    """A step's episodes in group order, and where the transcript of each is."""

    step: int
    episodes: list[Episode]
    transcripts: list[Stored]

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain values, because Ray's pickler makes a Python call for every other object."""
        return _batch_of, (self.step, list(map(vars, self.episodes)), list(map(tuple, self.transcripts)))


def _batch_of(step: int, episodes: list[dict[str, Any]], transcripts: list[tuple[Any, int]]) -> Batch:
    return Batch(step, [Episode(**fields) for fields in episodes], list(map(Stored._make, transcripts)))


@dataclass
class TrainOptions:
    """What a step asks for in place of the config's algorithm.

    Each list has an entry for each episode of the batch: a number, or an array over the episode's trained tokens. The
    entry of an episode that is `dropped` is None.
    """

    loss: Code | None = None
    advantages: list[Any] | None = None  # final: they are not compared within groups or whitened
    columns: dict[str, list[Any]] = field(default_factory=dict)  # for a loss that asks for them by name
    loss_digest: str = ""  # of the loss and all that it refers to


@dataclass
class StepResult:
    metrics: Metrics
    rewards: list[float | None]
    advantages: list[float]


@dataclass(frozen=True)
class Receipt:
    """What one rank sent or loaded in a weight update."""

    version: int
    checksum: str


@dataclass(frozen=True)
class TrainResult:
    """The last step's metrics and the folder that `from_pretrained` loads."""

    metrics: Metrics
    model_path: Path
