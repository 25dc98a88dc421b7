"""The OpenAI chat API's requests and replies, limited to what keeps sampling on-policy."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BaseModel, Field

from baton.actors.rollout.engines.interface import Token
from baton.actors.rollout.episodes.prompting import Turn
from baton.support.strict_json import check_size, read_json
from baton.types import Message

if TYPE_CHECKING:
    from baton.models.text.chat import ChatFormat

_StopText = Annotated[str, Field(min_length=1, max_length=256)]
_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]  # or each bad item of a long list would get an error of its own

# Fields that would change the distribution, each with the values that leave it alone. Errors suggest the first.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (-1, 0),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "structured_outputs", "bad_words"), (None,)),
}


class ApiError(Exception):
    """A refused request, with its HTTP status and a body in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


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
    content: _List[_Part] | str | None = None
    tool_calls: _List[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["role"] = "system" if self.role == "developer" else self.role
        parts = [part.text for part in self.content] if isinstance(self.content, list) else [self.content or ""]
        message["content"] = "\n".join(parts)
        for call in self.tool_calls or []:
            given = call.function.arguments
            function = {
                "name": call.function.name,
                "arguments": read_json(given or "{}") if isinstance(given, str) else given,
            }
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


class PromptRequest(BaseModel):
    model_config = pydantic.ConfigDict(extra="allow")

    messages: _List[_Message] = Field([], max_length=10_000)
    tools: _List[dict[str, Any]] | None = Field(None, max_length=1024)
    chat_template_kwargs: dict[str, Any] | None = None
    required_prefix_token_ids: _List[Annotated[int, Field(ge=0, strict=True)]] | None = None

    @pydantic.field_validator("messages")
    @classmethod
    def _limit_arguments(cls, messages: list[_Message]) -> list[_Message]:
        """The calls' arguments are JSON inside JSON, and have the same limits as the body, taken together."""
        given = [call.function.arguments for message in messages for call in message.tool_calls or []]
        check_size("".join(text for text in given if isinstance(text, str)).encode())
        return messages

    @pydantic.field_validator("tools")
    @classmethod
    def _name_a_function(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or []:
            if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
                raise ValueError('each tool must be {"type": "function", "function": {"name": ...}}')
        return tools

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _only_reach_the_template(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        """A client that could pass `chat_template` could run a template of its own on the server."""
        reserved = {"chat_template", "reply", "earlier", "required_prefix", "return_assistant_tokens_mask"}
        if taken := reserved & set(options or {}):
            raise ValueError(f"{taken.pop()} cannot be set by a request")
        return options


class TokenizeRequest(PromptRequest):
    prompt: str | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(PromptRequest):
    messages: _List[_Message] = Field(min_length=1, max_length=10_000)
    n: int | None = Field(None, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    seed: int | None = None
    stop: _StopText | Annotated[_List[_StopText], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    return_tokens_as_token_ids: bool | None = None
    tool_choice: Any = None

    def check_on_policy(self, *temperatures: float) -> None:
        given = (self.model_extra or {}) | {"tool_choice": self.tool_choice, "temperature": self.temperature}
        for name, allowed in (_NEUTRAL | {"temperature": temperatures}).items():
            if (value := given.get(name)) is not None and value not in allowed:
                raise ApiError(
                    f"{name}={json.dumps(value):.80} would sample from another distribution than the one being "
                    f"trained. Send {name}={json.dumps(allowed[0])}, or leave it out.",
                    name,
                )


R = TypeVar("R", bound=PromptRequest)


def parse_request(kind: type[R], body: bytes) -> R:
    try:
        return kind.model_validate(read_json(body))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"] if "[" not in str(part))[:200]
        raise ApiError(f"{where or 'The body'}: {first['msg']}.", where or None) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None


def finish_reason(turn: Turn) -> str:
    return "length" if turn.cut_off else "tool_calls" if "tool_calls" in turn.message else "stop"


def reply_message(turn: Turn) -> Message:
    message: Message = turn.message | {
        "prompt_token_ids": turn.context.ids,
        "generation_token_ids": [token.id for token in turn.tokens],
        "generation_log_probs": [token.logprob for token in turn.tokens],
    }
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            call | {"index": i, "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for i, call in enumerate(message["tool_calls"])
        ]
    return message


def logprobs(request: ChatRequest, tokens: list[Token], chat: ChatFormat) -> dict[str, Any] | None:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = chat.decode([token])
        name = f"token_id:{token}" if request.return_tokens_as_token_ids else text
        return {"token": name, "logprob": max(logprob, -9999.0), "bytes": list(text.encode())}

    if not request.logprobs:
        return None
    return {"content": [entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top]} for t in tokens]}


def usage(turns: list[Turn]) -> dict[str, int]:
    prompt = len(turns[0].context.ids)
    completion = sum(len(turn.tokens) for turn in turns)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
