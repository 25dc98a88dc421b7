"""The interface that both engines implement: token ids in, token ids and log-probs out."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from baton.types import Metrics, Receipt

if TYPE_CHECKING:
    import numpy as np

    from baton.actors.weights.link import Address


@dataclass(frozen=True)
class Request:
    """One reply to sample."""

    prompt: list[int]
    max_tokens: int
    temperature: float  # 0 is greedy, with log-probs at temperature 1 over the whole vocabulary
    seed: tuple[int, ...]
    stop_ids: frozenset[int] = frozenset()
    top_logprobs: int = 0
    has_next_turn: bool = False  # or is likely to, so its cache is worth keeping
    experts_from: int = 0  # an engine that records experts leaves out those of the prompt's tokens before this one
    streamed: bool = False  # a client is waiting for each token. Otherwise an engine may hand them over in runs.
    top_p: float = 1.0  # of the probability that `top_k` leaves
    top_k: int | None = None
    record_kept: bool = True  # give `Token.kept` if it truncates. That also cuts each set to MAX_KEPT tokens.

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or bool(self.top_k))


class Token(NamedTuple):
    """A sampled token, with the version of the weights that sampled it.

    An engine that records experts gives those of the tokens that led to this one: for a request's first token the
    prompt's, and for each later one the previous token's.
    """

    id: int
    logprob: float  # at the request's temperature, over the tokens that top_p and top_k kept
    version: int
    top: tuple[tuple[int, float], ...] = ()
    experts: np.ndarray | None = None  # [tokens, layers with experts, k]
    kept: np.ndarray | None = None  # the ids that it was drawn from, if the request truncates and records them


class EngineError(RuntimeError):
    """The engine itself has failed. The replica is replaced, and no episode is blamed."""


class Engine(Protocol):
    """Samples many requests at once from one copy of the model, and takes weight updates while it does."""

    ranks: int  # processes that hold a part of the weights
    takes_adapter: bool  # an update is a LoRA adapter alone, and not every weight

    def generate(self, request: Request) -> AsyncGenerator[Token, None]:
        """Tokens as they are sampled, up to and including a stop token. Closing the generator cancels the request."""

    async def connect(self, address: Address, host: str, timeout: float) -> None:
        """Joins the link that a train rank hosts at `address`."""

    async def load_weights(self) -> list[Receipt]:
        """Receives an update, and returns a receipt for each rank.

        Requests in flight go on afterwards from a fresh prefill, so a token's log-prob is that of its version alone.
        With `rollout.keep_cache` they just go on, and their tokens keep the version under which they began.
        """

    async def sleep(self) -> None:
        """Gives device memory to a trainer that shares the device, until the next update."""

    def describe(self) -> str:
        """How it computes this model, in a few words for the user."""

    def counters(self) -> Metrics:
        """`requests` in flight; and since the start, `busy` seconds, `sampled_tokens` and `prefilled_tokens`.

        Raises EngineError if the engine has died.
        """

    async def close(self) -> None: ...
