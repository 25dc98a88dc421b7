"""Anthropic's /v1/messages."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from baton.actors.rollout.episodes.prompting import Context, Turn
from baton.actors.rollout.server import bodies
from baton.actors.rollout.server.apis.interface import Api, Block, BlockStream, Json, blocks_of
from baton.actors.rollout.server.bodies import ApiError, Body, Items
from baton.actors.rollout.server.exchange import Progress
from baton.actors.rollout.server.prompts import Ask, Caller, as_api_errors, contexts_for
from baton.types import Message

_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 503: "api_error"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Thinking(BaseModel):
    type: Literal["thinking"]
    thinking: str


class _Call(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _Result(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Items[_Text] | str | None = None


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Items[Annotated[_Text | _Thinking | _Call | _Result, Field(discriminator="type")]] | str

    def for_template(self) -> list[Message]:
        """Each result is a message of its own, before the text that came with it."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": _text(block.content or "")}
            for block in blocks
            if isinstance(block, _Result)
        ]
        message: Message = {"role": self.role, "content": _text(self.content)}
        if thinking := "".join(block.thinking for block in blocks if isinstance(block, _Thinking)):
            message["reasoning_content"] = thinking
        if calls := [bodies.tool_call(b.id, b.name, b.input) for b in blocks if isinstance(b, _Call)]:
            message["tool_calls"] = calls
        return results if results and not message["content"] else [*results, message]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: bodies.ToolName
    description: str | None = None
    input_schema: dict[str, Any]


class _Choice(BaseModel):
    type: Literal["auto", "none", "any", "tool"]
    name: bodies.ToolName | None = None


class _ThinkingConfig(BaseModel):
    type: str


class _Format(BaseModel):
    json_schema: dict[str, Any] = Field(alias="schema")


class _Output(BaseModel):
    format: _Format | None = None


class _Body(Body):
    messages: Items[_Message] = Field(min_length=1, max_length=bodies.MAX_MESSAGES)
    system: Items[_Text] | str | None = None
    tools: Items[_Tool] | None = Field(None, max_length=bodies.MAX_TOOLS)
    tool_choice: _Choice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # its name in older clients
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: bodies.StopTexts | None = None
    thread: dict[str, Any] | None = None


class MessagesApi(Api):
    id_prefix = "msg_"

    def read(self, body: bytes) -> Ask:
        request = bodies.parse_body(_Body, body)
        request.refuse("mcp_servers", "container", "compaction")
        if request.thread is not None:  # on this code, Anthropic's client goes on by sending whole conversations
            raise ApiError(
                "Baton keeps no threads. Send the whole conversation, or give thread() unsupported_request_behavior="
                '"continue_unthreaded".',
                code="thread_unsupported_request",
            )
        system = [{"role": "system", "content": _text(request.system)}] if request.system else []
        messages = [each for message in request.messages for each in message.for_template()]
        ask = Ask(request, max_tokens=request.max_tokens, stop=request.stop_sequences or [])
        if len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            ask.prefill = messages.pop()["content"]
        ask.messages = system + messages
        ask.tools = [bodies.tool_schema(tool.name, tool.description, tool.input_schema) for tool in request.tools or []]
        # A client that has not asked for thinking expects the first block to be text.
        ask.thinking = "apart" if request.thinking and request.thinking.type != "disabled" else "hidden"
        if choice := request.tool_choice:
            if choice.type == "tool" and not choice.name:
                raise ApiError("A tool_choice of type tool needs a name.", "tool_choice")
            ask.tool_choice = "auto" if choice.type == "auto" else "none" if choice.type == "none" else "required"
            ask.tool_name = choice.name if choice.type == "tool" else None
        if wanted := (request.output_config and request.output_config.format) or request.output_format:
            ask.json_schema = wanted.json_schema
            ask.raises_if_cut_off = True
        return ask

    def whole(self, turns: list[Turn]) -> Json:
        (turn,) = turns
        content = [_content(block, is_whole=True) for block in blocks_of(turn, self.ask)]
        return self._message(turn.context, len(turn.tokens)) | {"content": content} | self._ending(turn)

    async def events(self, contexts: list[Context], progress: AsyncIterator[Progress]) -> AsyncIterator[Json]:
        yield {"type": "message_start", "message": self._message(contexts[0], 0)}
        stream = BlockStream(self.ask)
        async for step, block, delta in stream.steps(progress):
            event: Json = {"type": f"content_block_{step}", "index": block.place}
            if step == "start":
                event["content_block"] = _content(block, is_whole=False)
            elif step == "delta":
                kind, key = _DELTAS[block.kind]
                event["delta"] = {"type": kind, key: delta}
            yield event
        usage = {"output_tokens": len(stream.turn.tokens)}
        yield {"type": "message_delta", "delta": self._ending(stream.turn), "usage": usage}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Json:
        return error_body(error)

    def _message(self, context: Context, sampled: int) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.caller.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(context.ids), "output_tokens": sampled},
        }

    def _ending(self, turn: Turn) -> Json:
        if turn.cut_off or "tool_calls" in turn.message:
            return {"stop_reason": "max_tokens" if turn.cut_off else "tool_use", "stop_sequence": None}
        if turn.stop_string in self.ask.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": turn.stop_string}
        return {"stop_reason": "end_turn", "stop_sequence": None}


def count_tokens(body: bytes, caller: Caller) -> Json:
    with as_api_errors():
        return {"input_tokens": len(contexts_for(MessagesApi(body, caller).ask, caller)[0].ids)}


def error_body(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": str(error)} | details}


def _content(block: Block, is_whole: bool) -> Json:
    if block.call:
        function = block.call["function"]
        arguments = function["arguments"] if is_whole else {}
        return {"type": "tool_use", "id": block.call["id"], "name": function["name"], "input": arguments}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _text(content: list[Any] | str) -> str:
    return content if isinstance(content, str) else "\n".join(b.text for b in content if isinstance(b, _Text))
