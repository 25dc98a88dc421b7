"""The token-exact record of one episode, whether Baton or the user's agent drives its turns."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from baton.actors.rollout.engines.interface import Engine, EngineError, Request, Token
from baton.actors.rollout.episodes.expert_records import already_recorded, record_of
from baton.actors.rollout.episodes.kept_records import kept_sets_of
from baton.actors.rollout.episodes.prompting import Context, ContextFull, Prompter, Turn
from baton.models.text.replies import ReplyReader
from baton.types import TokenSequence

if TYPE_CHECKING:
    from baton.models.text.chat import ChatFormat


class Sampling(NamedTuple):
    """The settings that shape the distribution of a token."""

    temperature: float
    top_p: float
    top_k: int | None


class Conversation:
    """Samples an episode's turns from the engine, and keeps the exact tokens of each."""

    def __init__(
        self,
        engine: Engine,
        prompter: Prompter,
        seed: tuple[int, ...],
        temperature: float,
        has_next_turn: bool,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop: Sequence[str] = (),
        record_kept: bool = True,
    ) -> None:
        self._engine = engine
        self._prompter = prompter
        self._seed = seed
        self._has_next_turn = has_next_turn
        self._turns_started = 0
        self.sampling = Sampling(temperature, top_p, top_k)  # the run's
        self.notices: list[str] = []  # for the user, about an agent's requests
        self._stop = stop
        self._record_kept = record_kept
        self.turns: list[Turn] = []
        self.requests = 0  # the replies that an agent has asked for, each of which counts as a turn
        self.ending: str | None = None  # set when an agent runs into a limit
        self.engine_error: EngineError | None = None

    @property
    def trained_tokens(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns if turn.trained)

    @property
    def masked_tokens(self) -> int:
        """Its replies' tokens that are not in the loss: openings, and those sampled with other settings."""
        return sum(len(turn.reply_ids) for turn in self.turns) - self.trained_tokens

    async def reply(
        self,
        context: Context,
        max_tokens: int,
        stop: Sequence[str] = (),
        top_logprobs: int = 0,
        may_call: bool = True,
        on_token: Callable[[Token, dict[str, str]], None] | None = None,
        sampling: Sampling | None = None,
    ) -> Turn:
        """Samples and records one turn. `on_token` also gets what is settled of the reply's message by then.

        With another `sampling` than the conversation's own, the turn is context for later ones and is not trained.
        """
        chat = self._prompter.chat
        sampling = sampling or self.sampling
        trained = sampling == self.sampling
        self._turns_started += 1
        seed = (*self._seed, self._turns_started)
        limit = min(max_tokens, room_after(context, chat))
        request = Request(
            context.ids,
            limit,
            sampling.temperature,
            seed,
            chat.stop_ids,
            top_logprobs,
            self._has_next_turn,
            experts_from=already_recorded(self.turns, context.ids),
            streamed=on_token is not None,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            record_kept=self._record_kept and trained,
        )
        tokens = []
        given = context.opening.start
        prompt = context.text + chat.decode(context.opening.preamble)
        prompt_ids = context.ids[: len(context.ids) - len(given)]
        reader = ReplyReader(chat, prompt, prompt_ids, context.schemas if may_call else [], stop, self._stop, given)
        try:
            async with aclosing(self._engine.generate(request)) as stream:
                async for token in stream:
                    tokens.append(token)
                    if (stop or self._stop or on_token) and token.id not in chat.stop_ids:
                        reader.add(token.id)
                    if on_token:
                        on_token(token, reader.settled())
                    if reader.stop_string:
                        break
        except EngineError as error:
            self.engine_error = error
            raise
        stopped = tokens[-1].id in chat.stop_ids
        ids = [token.id for token in (tokens[:-1] if stopped else tokens)]
        reply = reader.finish(ids, partial(_call_id, seed))
        cut_off = not stopped and not reader.stop_string
        turn = Turn(
            context,
            tokens,
            reply.message,
            cut_off,
            reply.text,
            reply.problem,
            reply.answer,
            reader.stop_string,
            trained,
        )
        self.turns.append(turn)
        return turn

    def sequences(self) -> list[TokenSequence]:
        """A turn extends the sequence that its prompt begins with, token for token, or else starts a new one."""
        chains: list[list[Turn]] = []
        for turn in self.turns:
            extended = (chain for chain in chains if _starts_with(turn.context.ids, chain[-1].ids))
            if chain := max(extended, key=lambda chain: len(chain[-1].ids), default=None):
                chain.append(turn)
            else:
                chains.append([turn])
        trained = [chain for chain in chains if any(turn.trained for turn in chain)]
        return [replace(_sequence(chain), experts=record_of(chain, self.turns)) for chain in trained]


def room_after(context: Context, chat: ChatFormat) -> int:
    if len(context.ids) >= chat.max_context:
        raise ContextFull(f"The prompt has {len(context.ids)} tokens, and the context holds {chat.max_context}.")
    return chat.max_context - len(context.ids)


def _starts_with(ids: list[int], prefix: list[int]) -> bool:
    return ids[: len(prefix)] == prefix


def _sequence(chain: list[Turn]) -> TokenSequence:
    ids = np.array(chain[-1].ids, np.int32)
    sequence = TokenSequence(ids, np.zeros_like(ids, np.int8), np.zeros_like(ids, np.float32), np.zeros_like(ids))
    for turn in (turn for turn in chain if turn.trained):
        span = slice(len(turn.context.ids), len(turn.context.ids) + len(turn.tokens))
        sequence.loss_mask[span] = 1
        sequence.logprobs[span] = [token.logprob for token in turn.tokens]
        sequence.versions[span] = [token.version for token in turn.tokens]
    sequence.kept = kept_sets_of(chain, sequence.loss_mask)
    return sequence


def _call_id(seed: tuple[int, ...], index: int) -> str:
    """Some templates write the id into the prompt, so it must not differ between runs; some want nine characters."""
    return hashlib.sha256(repr((seed, index)).encode()).hexdigest()[:9]
