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
    answer: str  # the message's content, without any thinking


class ReplyReader:
    """Reads one reply. With no `schemas`, nothing in it is a call.

    A request's `stop` strings end it anywhere and are cut off, as clients expect. The run's, in `stop_after`, end it
    only outside its thinking, and stay in it for rewards and the call parser to find.
    """

    def __init__(
        self,
        chat: ChatFormat,
        prompt: str,
        prompt_ids: Sequence[int],
        schemas: Schemas,
        stop: Sequence[str],
        stop_after: Sequence[str] = (),
        given: Sequence[int] = (),
    ) -> None:
        """`given` is the reply's start, if that was written for the model. No stop string is looked for in it."""
        self._chat = chat
        self._prompt = prompt
        self._opened = chat.thinking.opened_by(prompt_ids)
        self._schemas = schemas
        self._stop = stop
        self._stop_after = stop_after
        self._given = given
        self._plain = TextStream(chat)
        self._whole = TextStream(chat, special=True)
        for token in given:
            self._plain.add(token)
            self._whole.add(token)
        self._given_plain = len(self._plain.text)  # characters
        self._given_whole = len(self._whole.text)
        self._length_read = 0
        self.stop_string: str | None = None  # the one that has ended the reply

    def add(self, token: int) -> None:
        """Needed only for `stop_string` and `settled`."""
        seen = len(self._whole.text)
        self._plain.add(token)
        self._whole.add(token)
        plain = self._plain.text
        whole = self._whole.text
        found = [marker for marker in self._stop if plain.find(marker, self._given_plain) >= 0]
        new = [marker for marker in self._stop_after if whole.find(marker, max(seen + 1 - len(marker), 0)) >= 0]
        if found:
            self.stop_string = min(found, key=lambda marker: plain.find(marker, self._given_plain))
        elif new and not self._chat.thinking.is_thinking(self._opened, plain, whole):
            self.stop_string = new[0]

    def settled(self) -> dict[str, str]:
        """What `content`, `reasoning_content` and the `answer` are sure to begin with. Empty if it cannot say yet."""
        thinking = self._chat.thinking
        plain = self._plain.text
        whole = self._whole.text
        if len(whole) - self._length_read < len(whole) // _READINGS:
            return {}
        sampled = (plain[self._given_plain :], whole[self._given_whole :])
        if any(may_reach(text, self._stop) for text in sampled) or thinking.is_unsettled(whole):
            return {}
        if self._schemas and self._chat.tools.may_hold_call(whole):
            return {}
        self._length_read = len(whole)
        content, reasoning, answer = thinking.split(self._opened, plain, whole)
        content = content.rstrip() if self._schemas else content
        return {"content": content, "reasoning_content": reasoning, "answer": answer.strip()}

    def finish(self, ids: Sequence[int], call_ids: Callable[[int], str]) -> Reply:
        """`ids` are the sampled ones, without the stop token. `call_ids` names a call by its index."""
        chat = self._chat
        ids = [*self._given, *ids]
        plain = chat.decode(ids, special=False)
        whole = chat.decode(ids)  # some models write their marks and a call's tags as special tokens
        text = self._cut(chat.thinking.for_rewards(self._opened, plain, whole), self._given_plain)
        plain = self._cut(plain, self._given_plain)
        whole = self._cut(whole, self._given_whole)
        parsed = chat.tools.parse(whole, self._schemas, self._prompt, self._opened) if self._schemas else Parsed(whole)
        if parsed.calls:
            whole = parsed.content
            plain = chat.thinking.without_special(whole)
        if parsed.reasoning is not None:
            content, reasoning, answer = plain, reasoning_of(parsed.reasoning), plain
        else:
            content, reasoning, answer = chat.thinking.split(self._opened, plain, whole)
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
        return Reply(message, text, parsed.problem, answer.strip())

    def _cut(self, text: str, given: int) -> str:
        return text[:given] + before_any(text[given:], self._stop)
