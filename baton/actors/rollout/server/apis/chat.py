"""OpenAI's /v1/chat/completions, and vLLM's /tokenize."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from typing import Any, Literal

import pydantic
from pydantic import BaseModel, Field

from baton.actors.rollout.engines.interface import Token
from baton.actors.rollout.episodes.prompting import Context, Turn
from baton.actors.rollout.server import bodies
from baton.actors.rollout.server.apis.interface import Api, Json, Unsent
from baton.actors.rollout.server.bodies import ApiError, Body, Items
from baton.actors.rollout.server.exchange import Progress
from baton.actors.rollout.server.prompts import ANY_OBJECT, Ask, Caller, as_api_errors, check_ids, contexts_for
from baton.types import Message

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[_Part] | str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["role"] = "system" if self.role == "developer" else self.role
        parts = [part.text for part in self.content] if isinstance(self.content, list) else [self.content or ""]
        message["content"] = "\n".join(parts)
        if calls := self.tool_calls:
            message["tool_calls"] = [bodies.tool_call(c.id, c.function.name, c.function.arguments) for c in calls]
        return message


class _PromptBody(Body):
    messages: Items[_Message] = Field([], max_length=bodies.MAX_MESSAGES)
    tools: Items[dict[str, Any]] | None = Field(None, max_length=bodies.MAX_TOOLS)
    required_prefix_token_ids: bodies.TokenIds | None = None

    @pydantic.field_validator("messages")
    @classmethod
    def _limit_arguments(cls, messages: list[_Message]) -> list[_Message]:
        given = [call.function.arguments for message in messages for call in message.tool_calls or []]
        bodies.limit_arguments(text for text in given if isinstance(text, str))
        return messages

    @pydantic.field_validator("tools")
    @classmethod
    def _name_a_function(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or []:
            if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
                raise ValueError('each tool must be {"type": "function", "function": {"name": ...}}')
        return tools

    def as_ask(self) -> Ask:
        messages = [message.for_template() for message in self.messages]
        return Ask(self, messages, tools=self.tools or [], required_prefix=self.required_prefix_token_ids)


class _TokenizeBody(_PromptBody):
    prompt: str | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(Body):
    """The fields that this API shares with /v1/completions."""

    n: int | None = Field(None, ge=1, le=bodies.MAX_REPLIES)
    max_tokens: int | None = Field(None, ge=1)
    stop: bodies.StopText | bodies.StopTexts | None = None
    stream_options: _StreamOptions | None = None
    return_tokens_as_token_ids: bool | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class _Name(BaseModel):
    name: bodies.ToolName


class _NamedChoice(BaseModel):
    function: _Name


class _JsonSchema(BaseModel):
    json_schema: dict[str, Any] = Field(ANY_OBJECT, alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema = _JsonSchema(schema=ANY_OBJECT)


class _ChatBody(_PromptBody, ChoicesBody):
    messages: Items[_Message] = Field(min_length=1, max_length=bodies.MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice | None = None
    response_format: _Format | None = None


class ChatApi(Api):
    id_prefix = "chatcmpl-"
    end_of_stream = "data: [DONE]\n\n"

    def read(self, body: bytes) -> Ask:
        self._body = request = bodies.parse_body(_ChatBody, body)
        ask = request.as_ask()
        ask.n = request.n or 1
        ask.max_tokens = request.max_completion_tokens or request.max_tokens
        ask.stop = request.stop_strings
        ask.top_logprobs = request.top_logprobs or 0
        if isinstance(request.tool_choice, _NamedChoice):
            ask.tool_choice = "required"
            ask.tool_name = request.tool_choice.function.name
        else:
            ask.tool_choice = request.tool_choice or "auto"
        if request.response_format and request.response_format.type != "text":
            ask.json_schema = request.response_format.json_schema.json_schema
            ask.thinking = "hidden"  # the client parses all of the content, and may not know of reasoning_content
            ask.raises_if_cut_off = True
        return ask

    def whole(self, turns: list[Turn]) -> Json:
        choices = [
            {
                "index": index,
                "message": self._message(turn),
                "logprobs": self._logprobs(turn.tokens),
                "finish_reason": _finish_reason(turn),
            }
            for index, turn in enumerate(turns)
        ]
        return self._response("chat.completion", choices=choices, usage=usage(turns, self.ask.n))

    async def events(self, contexts: list[Context], progress: AsyncIterator[Progress]) -> AsyncIterator[Json]:
        def chunk(index: int, delta: Json, **more: Any) -> Json:
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | more
            return self._response("chat.completion.chunk", choices=[choice])

        content = "content" if self.ask.thinking == "in_content" else "answer"
        sources = {"content": content, "reasoning_content": "reasoning_content"}
        unsent = [{key: Unsent() for key in sources} for _ in contexts]
        turns = []
        for index in range(len(contexts)):
            yield chunk(index, {"role": "assistant", "content": ""})
        async for index, texts, token, turn in progress:
            new = {key: unsent[index][key].take(texts.get(sources[key], ""), bool(turn)) for key in sources}
            delta = {"content": ""} | {key: text for key, text in new.items() if text}
            if turn:
                turns.append(turn)
                rest = {key: value for key, value in self._message(turn).items() if key not in ("role", *sources)}
                yield chunk(index, rest | delta, finish_reason=_finish_reason(turn))
            elif token and (self._body.logprobs or any(new.values())):
                yield chunk(index, delta, logprobs=self._logprobs([token]))
        if self._body.streams_usage:
            yield self._response("chat.completion.chunk", choices=[], usage=usage(turns, self.ask.n))

    def _response(self, kind: str, **fields: Any) -> Json:
        return {"id": self.id, "created": self.created, "model": self.caller.model_name, "object": kind} | fields

    def _message(self, turn: Turn) -> Message:
        message = turn.message | exact_tokens(turn)
        if self.ask.thinking != "in_content":
            message["content"] = turn.answer
        if "tool_calls" in message:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_with_text(call) | {"index": i} for i, call in enumerate(message["tool_calls"])]
        return message

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            text = self.caller.prompter.chat.decode([token])
            name = f"token_id:{token}" if self._body.return_tokens_as_token_ids else text
            return {"token": name, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(text.encode())}

        if not self._body.logprobs:
            return None
        return {"content": [entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top]} for t in tokens]}


def tokenize(body: bytes, caller: Caller) -> Json:
    request = bodies.parse_body(_TokenizeBody, body)
    prompter = caller.prompter
    if (request.prompt is None) == (not request.messages):
        raise ApiError("Send either prompt or messages.", "messages")
    with as_api_errors():
        if request.prompt is None:
            ids = contexts_for(request.as_ask(), caller, reply=request.add_generation_prompt)[0].ids
        else:
            check_ids(request.required_prefix_token_ids or [], "required_prefix_token_ids", prompter)
            ids = prompter.text_ids(request.prompt, request.required_prefix_token_ids, request.add_special_tokens)
    return {"tokens": ids, "count": len(ids), "max_model_len": prompter.chat.max_context}


def exact_tokens(turn: Turn) -> Json:
    return {
        "prompt_token_ids": turn.context.ids,
        "generation_token_ids": [token.id for token in turn.tokens],
        "generation_log_probs": [token.logprob for token in turn.tokens],
    }


def usage(turns: list[Turn], n: int) -> dict[str, int]:
    """A prompt counts once for its `n` replies."""
    prompt = sum(len(turn.context.ids) for turn in turns) // n
    completion = sum(len(turn.tokens) for turn in turns)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _finish_reason(turn: Turn) -> str:
    return "length" if turn.cut_off else "tool_calls" if "tool_calls" in turn.message else "stop"


def _with_text(call: Message) -> Message:
    return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
