"""OpenAI's /v1/completions: text or token ids in, with no chat template."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import Field

from baton.actors.rollout.engines.interface import Token
from baton.actors.rollout.episodes.prompting import Context, Turn
from baton.actors.rollout.server import bodies
from baton.actors.rollout.server.apis.chat import LOWEST_LOGPROB, ChoicesBody, exact_tokens, usage
from baton.actors.rollout.server.apis.interface import Api, Json, Unsent
from baton.actors.rollout.server.bodies import ApiError, Items, TokenIds
from baton.actors.rollout.server.exchange import Progress
from baton.actors.rollout.server.prompts import Ask
from baton.models.text.chat import TOKENS_IN_A_CHARACTER
from baton.models.text.text_stream import TextStream
from baton.support.markers import before_any, may_reach

_Several = Annotated[Items[str | TokenIds], Field(min_length=1, max_length=bodies.MAX_REPLIES)]


class _Body(ChoicesBody):
    prompt: str | TokenIds | _Several
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    best_of: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_several else [self.prompt]


class CompletionsApi(Api):
    id_prefix = "cmpl-"
    end_of_stream = "data: [DONE]\n\n"

    def read(self, body: bytes) -> Ask:
        self._body = request = bodies.parse_body(_Body, body)
        self._chat = self.caller.prompter.chat
        n = request.n or 1
        request.refuse("suffix", "response_format", "prompt_logprobs")
        if request.best_of not in (None, 1, n):
            raise ApiError("best_of is not supported. Ask for n replies, and choose among them.", "best_of")
        if request.echo and request.logprobs is not None:
            raise ApiError("The prompt's log-probs are not computed, so echo cannot go with logprobs.", "echo")
        if n * len(request.prompts) > bodies.MAX_REPLIES:
            raise ApiError(f"A request may ask for at most {bodies.MAX_REPLIES} replies.", "n")
        return Ask(
            request,
            prompts=request.prompts,
            add_special_tokens=request.add_special_tokens,
            n=n,
            max_tokens=request.max_tokens,
            stop=request.stop_strings,
            top_logprobs=request.logprobs or 0,
        )

    def whole(self, turns: list[Turn]) -> Json:
        choices = [
            self._choice(index, self._echo(turn.context) + self._text(turn), turn.tokens, turn)
            for index, turn in enumerate(turns)
        ]
        return self._response(choices=choices, usage=usage(turns, self.ask.n))

    async def events(self, contexts: list[Context], progress: AsyncIterator[Progress]) -> AsyncIterator[Json]:
        streams = [TextStream(self._chat) for _ in contexts]
        for stream, context in zip(streams, contexts):  # as in `decode_after`
            for token_id in context.ids[-TOKENS_IN_A_CHARACTER:]:
                stream.add(token_id)
        starts = [len(stream.text) for stream in streams]
        unsent = [Unsent() for _ in contexts]
        turns = []
        if self._body.echo:
            for index, context in enumerate(contexts):
                yield self._response(choices=[self._choice(index, context.text, [])])
        async for index, _, token, turn in progress:
            if turn:
                turns.append(turn)
                rest = unsent[index].take(self._text(turn), is_final=True)
                yield self._response(choices=[self._choice(index, rest, [], turn)])
            elif token:
                if token.id not in self._chat.stop_ids:
                    streams[index].add(token.id)
                text = streams[index].text[starts[index] :]
                new = "" if may_reach(text, self.ask.stop) else unsent[index].take(text, is_final=False)
                yield self._response(choices=[self._choice(index, new, [token])])
        if self._body.streams_usage:
            yield self._response(choices=[], usage=usage(turns, self.ask.n))

    def _response(self, **fields: Any) -> Json:
        return {
            "id": self.id,
            "created": self.created,
            "model": self.caller.model_name,
            "object": "text_completion",
        } | fields

    def _echo(self, context: Context) -> str:
        return context.text if self._body.echo else ""

    def _text(self, turn: Turn) -> str:
        ids = [token.id for token in turn.tokens if token.id not in self._chat.stop_ids]
        return before_any(self._chat.decode_after(turn.context.ids, ids, special=False), self.ask.stop)

    def _choice(self, index: int, text: str, tokens: list[Token], finished: Turn | None = None) -> Json:
        choice = {"index": index, "text": text, "logprobs": self._logprobs(tokens), "finish_reason": None}
        if finished is None:
            return choice
        return choice | {"finish_reason": "length" if finished.cut_off else "stop"} | exact_tokens(finished)

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        def name(token: int) -> str:
            return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._chat.decode([token])

        if self._body.logprobs is None:
            return None
        return {
            "tokens": [name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{name(id): max(logprob, LOWEST_LOGPROB) for id, logprob in t.top} for t in tokens],
        }
