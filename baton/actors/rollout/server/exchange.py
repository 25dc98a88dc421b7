"""One request and its replies: the core that every API is a translation of."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import NamedTuple

from baton.actors.rollout.engines.interface import Engine, Token
from baton.actors.rollout.episodes.conversation import Conversation, Sampling, room_after
from baton.actors.rollout.episodes.prompting import Context, Turn
from baton.actors.rollout.server import settings
from baton.actors.rollout.server.bodies import ApiError
from baton.actors.rollout.server.prompts import Ask, Caller, as_api_errors, contexts_for

_IGNORED = (
    "The agent's requests set {name}. Baton ignores that and samples with the run's own settings, so that every reply "
    "can be trained. `rollout.agent_sampling: request` follows a request instead, and leaves its reply out of the loss."
)
_MASKED = (
    "Some of the agent's requests set another temperature, top_p or top_k than the run's. Their replies are left out "
    "of the loss, and counted in tokens/masked. `rollout.agent_sampling: run` would train them."
)
_NOT_ENFORCED = (
    "The agent asks for structured output. The model is shown the schema, but nothing makes it comply. If the agent "
    "raises on a reply that does not parse, set rollout.error_reward, so that such replies are discouraged."
)


class Progress(NamedTuple):
    """A new `token` of one of a request's replies, or else the finished `turn`."""

    reply: int  # its index
    texts: dict[str, str]  # what its `content`, `reasoning_content` and `answer` are known to begin with
    token: Token | None = None
    turn: Turn | None = None


class Exchange:
    """An accepted request. Making one raises ApiError, or else counts its replies as an episode's turns."""

    def __init__(self, ask: Ask, caller: Caller, engine: Engine) -> None:
        self._ask = ask
        self._caller = caller
        rollout = caller.rollout
        episode = caller.episode
        # An episode's seed is the run's, since an agent's own would make a whole group identical.
        seed = secrets.randbits(63) if ask.body.seed is None else ask.body.seed % 2**64
        self._conversation = episode or Conversation(
            engine,
            caller.prompter,
            (seed,),
            rollout.temperature,
            has_next_turn=True,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
            stop=rollout.stop,
            record_kept=False,
        )
        self._sampling = self._choose_sampling()
        with as_api_errors(episode):
            self.contexts = [context for context in contexts_for(ask, caller) for _ in range(ask.n)]  # by reply
            for context in self.contexts:
                room_after(context, caller.prompter.chat)
        if not all(context.ids for context in self.contexts):
            raise ApiError("The prompt is empty.", "messages")
        self._max_tokens = ask.max_tokens or rollout.max_new_tokens
        if episode:
            self._count_turns(episode)
            self._max_tokens = min(self._max_tokens, rollout.max_new_tokens)
        if ask.json_schema is not None:
            caller.notify(_NOT_ENFORCED)

    async def turns(self) -> list[Turn]:
        return await asyncio.gather(*map(self._reply, self.contexts))

    async def stream(self) -> AsyncGenerator[Progress, None]:
        """Closing it cancels the replies."""
        queue: asyncio.Queue[Progress | None] = asyncio.Queue()

        def on_token(index: int, token: Token, settled: dict[str, str]) -> None:
            queue.put_nowait(Progress(index, settled, token))

        async def play(index: int, context: Context) -> None:
            turn = await self._reply(context, partial(on_token, index))
            texts = {key: turn.message.get(key, "") for key in ("content", "reasoning_content")}
            queue.put_nowait(Progress(index, texts | {"answer": turn.answer}, turn=turn))

        playing = asyncio.gather(*(play(index, context) for index, context in enumerate(self.contexts)))
        playing.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while progress := await queue.get():
                yield progress
            playing.result()
        finally:
            playing.cancel()

    async def _reply(self, context: Context, on_token: Callable[[Token, dict[str, str]], None] | None = None) -> Turn:
        ask = self._ask
        turn = await self._conversation.reply(
            context, self._max_tokens, ask.stop, ask.top_logprobs, ask.tool_choice != "none", on_token, self._sampling
        )
        if turn.cut_off and ask.raises_if_cut_off:  # the episode is then scored like any other that was cut off
            is_full = len(turn.ids) >= self._caller.prompter.chat.max_context
            self._conversation.ending = "context_full" if is_full else "length"
        return turn

    def _choose_sampling(self) -> Sampling:
        caller = self._caller
        own = self._conversation.sampling
        vocabulary = caller.prompter.chat.model_config.vocab_size
        if caller.episode and caller.rollout.agent_sampling == "run":
            for name in settings.ignored(self._ask.body, own, vocabulary):
                caller.notify(_IGNORED.format(name=name))
            return own
        sampling = settings.followed(self._ask.body, own, vocabulary)
        if sampling != own:
            caller.notify(_MASKED)
        return sampling

    def _count_turns(self, episode: Conversation) -> None:
        rollout = self._caller.rollout
        replies = len(self.contexts)
        messages = self.contexts[0].messages
        roles = [message["role"] for message in messages]
        observations = messages[len(roles) - roles[::-1].index("assistant") :] if "assistant" in roles else []
        if replies > rollout.max_turns:  # no episode could allow it, so it is the agent's mistake and not an ending
            raise ApiError(f"Each of the n replies is a turn, and rollout.max_turns is {rollout.max_turns}.", "n")
        if episode.requests + replies > rollout.max_turns:
            episode.ending = "max_turns"
            raise ApiError(f"This episode has had its rollout.max_turns ({rollout.max_turns}).", code="max_turns")
        if episode.turns and self._caller.prompter.too_long(observations, rollout.max_observation_tokens):
            episode.ending = "long_observation"
            raise ApiError(
                "The new messages exceed rollout.max_observation_tokens.", "messages", code="long_observation"
            )
        episode.requests += replies
        episode.ending = None
