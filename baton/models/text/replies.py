"""Reads a sampled reply as content, thinking and tool calls, both when it is whole and while it grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.models.text.chat import ChatFormat
from baton.models.text.messages import Schemas
from baton.models.text.text_stream import TextStream
from baton.models.text.thinking import reasoning_of
from baton.models.text.tool_calls import Parsed
from baton.support.markers import before_any, may_reach
from baton.types import Message

_READINGS = 512  # a stream reads its reply again each time that it has grown by one part in this many


@dataclass
class Reply:
    message: Message
    text: str  # the whole reply as rewards see it, tool calls included
    problem: str | None  # with a malformed tool call


class ReplyReader:
    """Reads one reply. With no `schemas`, nothing in it is a call. It ends before the first of the `stop` strings."""

    def __init__(
        self, chat: ChatFormat, prompt: str, prompt_ids: Sequence[int], schemas: Schemas, stop: Sequence[str]
    ) -> None:
        self._chat = chat
        self._prompt = prompt
        self._opened = chat.thinking.opened_by(prompt_ids)
        self._schemas = schemas
        self._stop = stop
        self._plain = TextStream(chat)
        self._whole = TextStream(chat, special=True)
        self._length_read = 0

    def add(self, token: int) -> None:
        """Needed only for `has_stop_string` and `settled`."""
        self._plain.add(token)
        self._whole.add(token)

    @property
    def has_stop_string(self) -> bool:
        return any(marker in self._plain.text for marker in self._stop)

    def settled(self) -> dict[str, str]:
        """What the message's `content` and `reasoning_content` are sure to begin with. Empty if it cannot say yet."""
        thinking = self._chat.thinking
        plain = self._plain.text
        whole = self._whole.text
        if len(whole) - self._length_read < len(whole) // _READINGS:
            return {}
        if may_reach(plain, self._stop) or may_reach(whole, self._stop) or thinking.is_unsettled(whole):
            return {}
        if self._schemas and self._chat.tools.may_hold_call(whole):
            return {}
        self._length_read = len(whole)
        content, reasoning = thinking.split(self._opened, plain, whole)
        return {"content": content.rstrip() if self._schemas else content, "reasoning_content": reasoning}

    def finish(self, ids: Sequence[int], call_ids: Callable[[int], str]) -> Reply:
        """`ids` are the reply's, without its stop token. `call_ids` names a call by its index."""
        chat = self._chat
        plain = chat.decode(ids, special=False)
        whole = chat.decode(ids)  # some models write their marks and a call's tags as special tokens
        text = before_any(chat.thinking.for_rewards(self._opened, plain, whole), self._stop)
        plain = before_any(plain, self._stop)
        whole = before_any(whole, self._stop)
        parsed = chat.tools.parse(whole, self._schemas, self._prompt, self._opened) if self._schemas else Parsed(whole)
        if parsed.calls:
            whole = parsed.content
            plain = chat.thinking.without_special(whole)
        if parsed.reasoning is not None:
            content, reasoning = plain, reasoning_of(parsed.reasoning)
        else:
            content, reasoning = chat.thinking.split(self._opened, plain, whole)
        message: Message = {"role": "assistant", "content": content, **(parsed.reasoning or {})}
        if reasoning:
            message["reasoning_content"] = reasoning
        if parsed.calls:
            message["content"] = content.rstrip()
            message["tool_calls"] = [
                {
                    "id": parsed.ids.get(i) or call_ids(i),
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for i, (name, arguments) in enumerate(parsed.calls)
            ]
        return Reply(message, text, parsed.problem)
