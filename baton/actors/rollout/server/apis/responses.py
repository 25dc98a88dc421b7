"""OpenAI's /v1/responses, which the Agents SDK uses by default."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field

from baton.actors.rollout.episodes.prompting import Context, Turn
from baton.actors.rollout.server import bodies
from baton.actors.rollout.server.apis.interface import Api, Block, BlockStream, Json, blocks_of
from baton.actors.rollout.server.bodies import ApiError, Body, Items
from baton.actors.rollout.server.exchange import Progress
from baton.actors.rollout.server.prompts import ANY_OBJECT, Ask
from baton.types import Message

_TEXT_EVENTS = {"thinking": "reasoning_text", "answer": "output_text", "call": "function_call_arguments"}


class _Part(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Items[_Part] | str


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: Items[_Part] | None = None
    summary: Items[_Part] | None = None


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Items[_Part] | str


_Item = Annotated[
    _Message | _Reasoning | _Call | _Result,
    Field(discriminator="type"),
    pydantic.BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class _Tool(BaseModel):
    type: Literal["function"]
    name: bodies.ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] = Field(ANY_OBJECT, alias="schema")


class _Text(BaseModel):
    format: _Format | None = None


class _Body(Body):
    input: Annotated[Items[_Item], Field(max_length=bodies.MAX_MESSAGES)] | str
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[_Tool] | None = Field(None, max_length=bodies.MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    text: _Text | None = None
    max_output_tokens: int | None = Field(None, ge=1)

    @pydantic.field_validator("input")
    @classmethod
    def _limit_arguments(cls, items: list[Any] | str) -> list[Any] | str:
        if isinstance(items, list):
            bodies.limit_arguments(item.arguments for item in items if isinstance(item, _Call))
        return items


class ResponsesApi(Api):
    id_prefix = "resp_"

    def read(self, body: bytes) -> Ask:
        self._body = request = bodies.parse_body(_Body, body)
        self._numbers = count()
        request.refuse("conversation", "prompt", "background")
        previous = request.previous_response_id
        if previous and previous not in self.caller.histories:
            raise ApiError(
                "No such response. Responses are kept only within an episode; elsewhere, send the whole input.",
                "previous_response_id",
                code="previous_response_not_found",
            )
        self._history = [*(self.caller.histories[previous] if previous else []), *_as_messages(request.input)]
        if not self._history:
            raise ApiError("The input is empty.", "input")
        instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
        ask = Ask(request, instructions + self._history, thinking="apart", raises_if_cut_off=True)
        ask.tools = [bodies.tool_schema(tool.name, tool.description, tool.parameters) for tool in request.tools or []]
        ask.max_tokens = request.max_output_tokens
        if isinstance(request.tool_choice, _Tool):
            ask.tool_choice = "required"
            ask.tool_name = request.tool_choice.name
        else:
            ask.tool_choice = request.tool_choice or "auto"
        if request.text and request.text.format and request.text.format.type != "text":
            ask.json_schema = request.text.format.json_schema
        return ask

    def whole(self, turns: list[Turn]) -> Json:
        return self._finish(turns[0], blocks_of(turns[0], self.ask))

    async def events(self, contexts: list[Context], progress: AsyncIterator[Progress]) -> AsyncIterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))
        stream = BlockStream(self.ask)
        async for step, block, delta in stream.steps(progress):
            for event in self._block_events(step, block, delta):
                yield event
        response = self._finish(stream.turn, stream.blocks)
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Json:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=failed)

    def _block_events(self, step: str, block: Block, delta: str) -> Iterator[Json]:
        item = self._item(block, "completed" if step == "stop" else "in_progress")
        place = {"output_index": block.place, "item_id": item["id"]} | ({} if block.call else {"content_index": 0})
        text_event = _TEXT_EVENTS[block.kind]
        logprobs: Json = {"logprobs": []} if block.kind == "answer" else {}
        if step == "start":
            empty = item if block.call else item | {"content": []}
            yield self._event("output_item.added", output_index=block.place, item=empty)
            if not block.call:
                yield self._event("content_part.added", **place, part=item["content"][0])
        elif step == "delta":
            yield self._event(f"{text_event}.delta", **place, **logprobs, delta=delta)
        else:
            if block.call:
                yield self._event(f"{text_event}.done", **place, name=item["name"], arguments=block.text)
            else:
                yield self._event(f"{text_event}.done", **place, **logprobs, text=block.text)
                yield self._event("content_part.done", **place, part=item["content"][0])
            yield self._event("output_item.done", output_index=block.place, item=item)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields

    def _item(self, block: Block, status: str) -> Json:
        unique = f"{self.id.removeprefix(self.id_prefix)}_{block.place}"
        if block.call:
            call = {"call_id": block.call["id"], "name": block.call["function"]["name"], "arguments": block.text}
            return {"type": "function_call", "id": f"fc_{unique}", "status": status} | call
        if block.kind == "thinking":
            content: list[Json] = [{"type": "reasoning_text", "text": block.text}]
            return {"type": "reasoning", "id": f"rs_{unique}", "summary": [], "content": content}
        content = [{"type": "output_text", "text": block.text, "annotations": []}]
        return {"type": "message", "id": f"msg_{unique}", "status": status, "role": "assistant", "content": content}

    def _response(self, status: str) -> Json:
        echoed = self._body.model_dump(include={"instructions", "previous_response_id", "tools", "tool_choice"})
        return echoed | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.caller.model_name,
            "status": status,
            "output": [],
            "parallel_tool_calls": True,
            "tools": echoed["tools"] or [],
            "tool_choice": echoed["tool_choice"] or "auto",
        }

    def _finish(self, turn: Turn, blocks: list[Block]) -> Json:
        if self.caller.episode:
            self.caller.histories[self.id] = [*self._history, turn.message | {"content": turn.answer}]
        thinking = self.caller.prompter.chat.encode(turn.message.get("reasoning_content", ""), start=False)
        usage = {
            "input_tokens": len(turn.context.ids),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(turn.tokens),
            "output_tokens_details": {"reasoning_tokens": min(len(thinking), len(turn.tokens))},
            "total_tokens": len(turn.ids),
        }
        return self._response("incomplete" if turn.cut_off else "completed") | {
            "output": [self._item(block, "completed") for block in blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if turn.cut_off else None,
            "usage": usage,
        }


def _as_messages(items: list[Any] | str) -> list[Message]:
    """A reply's reasoning, text and calls are items of their own, and become one message again."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Message] = []
    for item in items:
        if isinstance(item, _Result):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
        elif isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": "user" if item.role == "user" else "system", "content": _text(item.content)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_reply(messages[-1], item)
    return messages


def _add_to_reply(reply: Message, item: _Message | _Reasoning | _Call) -> None:
    if isinstance(item, _Call):
        reply.setdefault("tool_calls", []).append(bodies.tool_call(item.call_id, item.name, item.arguments))
    elif isinstance(item, _Message):
        reply["content"] = "\n".join(filter(None, [reply["content"], _text(item.content)]))
    else:
        reply["reasoning_content"] = reply.get("reasoning_content", "") + _text(item.content or item.summary or "")


def _text(content: list[_Part] | str) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
