"""What each API implements, and the helpers with which it streams."""

from __future__ import annotations

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, Literal

from baton.actors.rollout.episodes.prompting import Context, Turn
from baton.actors.rollout.server.bodies import ApiError
from baton.actors.rollout.server.exchange import Progress
from baton.actors.rollout.server.prompts import Ask, Caller
from baton.types import Message

Json = dict[str, Any]


class Api(ABC):
    """Translates one request into an Ask, and its replies back. Making one raises ApiError for a bad body."""

    ask: Ask
    id_prefix: str
    end_of_stream = ""

    def __init__(self, body: bytes, caller: Caller) -> None:
        self.caller = caller
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created = int(time.time())
        self.ask = self.read(body)

    @abstractmethod
    def read(self, body: bytes) -> Ask: ...

    @abstractmethod
    def whole(self, turns: list[Turn]) -> Json:
        """The response to a request that does not stream."""

    @abstractmethod
    def events(self, contexts: list[Context], progress: AsyncIterator[Progress]) -> AsyncIterator[Json]:
        """The response to one that does."""

    def failure(self, error: ApiError) -> Json:
        """The last event of a stream that cannot go on."""
        return error.body

    def encode(self, event: Json) -> str:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"


class Unsent:
    """Turns a text that grows into the pieces of a stream."""

    def __init__(self) -> None:
        self.sent = ""

    def take(self, text: str, is_final: bool) -> str:
        """A stray closing mark can make thinking of text that has been sent. The real answer then comes at the end."""
        if text.startswith(self.sent):
            new = text[len(self.sent) :]
        else:
            new = text[len(commonprefix([self.sent, text])) :] if is_final else ""  # noqa: RUF071
        self.sent += new
        return new


@dataclass
class Block:
    """A part of a reply, in the APIs that give its thinking, its answer and each call separately."""

    place: int
    kind: Literal["thinking", "answer", "call"]
    text: str = ""  # of a call, its arguments
    call: Message | None = None


def blocks_of(turn: Turn, ask: Ask) -> list[Block]:
    texts = _shown(turn.message | {"answer": turn.answer}, ask)
    calls = turn.message.get("tool_calls", [])
    blocks = [Block(0, "thinking", texts["thinking"])] if texts["thinking"] else []
    if texts["answer"] or not calls:
        blocks.append(Block(len(blocks), "answer", texts["answer"]))
    for call in calls:
        blocks.append(Block(len(blocks), "call", json.dumps(call["function"]["arguments"]), call))
    return blocks


class BlockStream:
    """One reply's blocks as they grow, one at a time. Once `steps` has ended, `turn` is the finished reply."""

    turn: Turn

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self.blocks: list[Block] = []

    async def steps(self, progress: AsyncIterator[Progress]) -> AsyncIterator[tuple[str, Block, str]]:
        """For each block a `start`, then each `delta` with its text, and a `stop`."""
        async for kind, text, call in self._pieces(progress):
            if not self.blocks or call or kind != self.blocks[-1].kind:
                if self.blocks:
                    yield "stop", self.blocks[-1], ""
                self.blocks.append(Block(len(self.blocks), kind, call=call))
                yield "start", self.blocks[-1], ""
            self.blocks[-1].text += text
            yield "delta", self.blocks[-1], text
        yield "stop", self.blocks[-1], ""

    async def _pieces(self, progress: AsyncIterator[Progress]) -> AsyncIterator[tuple[Any, str, Message | None]]:
        thinking = Unsent()
        answer = Unsent()
        async for news in progress:
            texts = _shown(news.texts, self._ask)
            is_final = news.turn is not None
            if not answer.sent and (new := thinking.take(texts["thinking"], is_final)):
                yield "thinking", new, None
            if new := answer.take(texts["answer"], is_final):
                yield "answer", new, None
            if news.turn:
                self.turn = news.turn
                if new := thinking.take(texts["thinking"], is_final):  # it came after the answer had begun
                    yield "thinking", new, None
        for block in blocks_of(self.turn, self._ask):
            if block.call or (block.kind == "answer" and not answer.sent):
                yield block.kind, block.text, block.call


def _shown(texts: dict[str, Any], ask: Ask) -> dict[str, str]:
    thinking = "" if ask.thinking == "hidden" else texts.get("reasoning_content", "")
    answer = texts.get("answer", "")
    prefill = ask.prefill.strip()
    if prefill and answer.startswith(prefill):  # the client has that, with the space that it ends with
        answer = answer.removeprefix(prefill).removeprefix(ask.prefill[len(ask.prefill.rstrip()) :])
    return {"thinking": thinking, "answer": answer}
