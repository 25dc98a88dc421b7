"""From messages to prompt ids, keeping the tokens that were really sampled.

Rendering a history and tokenising it again rarely gives back the sampled tokens: the model splits words its own way,
and templates trim replies and rewrite tool calls. So when a history continues an earlier turn, that turn's ids are
kept and only the text after its reply is tokenised.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from baton.actors.rollout.engines.interface import Token
from baton.models.text.messages import Schemas
from baton.models.text.openings import Opening
from baton.models.tokens import MAX_CHARACTERS_PER_TOKEN
from baton.types import Message

if TYPE_CHECKING:
    from baton.models.text.chat import ChatFormat

_ALWAYS_TOKENISED = 100_000  # tokens
_PIECE = 1 << 16  # characters


class ContextFull(Exception):
    """The prompt leaves no room for a reply."""


@dataclass
class Context:
    """A request's history, as the template renders it and as the model will see it."""

    messages: list[Message]
    schemas: Schemas
    options: dict[str, Any]
    text: str
    ids: list[int] = field(default_factory=list)
    opening: Opening = field(default_factory=Opening)  # of the reply. It is the end of `ids`, and is not in `text`.

    def opened_with(self, opening: Opening) -> Context:
        return replace(self, ids=self.ids + opening.ids, opening=opening)


@dataclass
class Turn:
    """One reply: the context that it was sampled in, its tokens and what they were read as."""

    context: Context
    tokens: list[Token]
    message: Message
    cut_off: bool
    text: str  # the whole reply as rewards see it, tool calls included
    problem: str | None = None  # with a malformed tool call
    answer: str = ""  # the message's content, without any thinking
    stop_string: str | None = None  # the one that ended it
    trained: bool = True  # it was sampled with the run's settings

    @property
    def ids(self) -> list[int]:
        return self.context.ids + [token.id for token in self.tokens]

    @property
    def reply_ids(self) -> list[int]:
        """All that follows the context's text."""
        return self.context.opening.ids + [token.id for token in self.tokens]


class Prompter:
    """Makes prompt ids for one model. It keeps no state between calls, so all episodes share one."""

    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat
        self.tools = chat.tools
        self._turn_ends = set(chat.turn_ends.values())

    def context(
        self,
        messages: list[Message],
        schemas: Schemas,
        earlier: Sequence[Turn] = (),
        required_prefix: list[int] | None = None,
        **options: Any,
    ) -> Context:
        context = Context(list(messages), schemas, options, self.tools.render(messages, schemas, **options))
        self._refuse_huge(context.text)
        if required_prefix:
            prefix_end = self._end_of_prefix(required_prefix, context.text)
            context.ids = self._join(required_prefix, context.text[prefix_end:])
            return context
        for turn in sorted(earlier, key=lambda turn: len(turn.context.messages))[::-1]:
            if (end := self._end_of_reply(turn, context)) is not None:
                context.ids = self._join(turn.ids, context.text[end:])
                return context
            if ids := self._extended(turn, context.text):
                context.ids = ids
                return context
        context.ids = self.chat.encode(context.text)
        return context

    def plain_context(self, prompt: str | list[int], earlier: Sequence[Turn], special: bool) -> Context:
        """For a prompt that goes through no template. Rewards see it as the user's message."""
        if isinstance(prompt, str):
            text = prompt
            self._refuse_huge(text)
            kept = (self._extended(turn, text) for turn in sorted(earlier, key=lambda turn: -len(turn.context.text)))
            ids = next(filter(None, kept), None) or self.text_ids(text, None, special)
        else:
            text = self.chat.decode(prompt)
            ids = prompt
        return Context([{"role": "user", "content": text}], [], {}, text, ids)

    def text_ids(self, text: str, required_prefix: list[int] | None, special: bool) -> list[int]:
        """For text that goes through no template."""
        self._refuse_huge(text)
        if required_prefix:
            return self._join(required_prefix, text[self._end_of_prefix(required_prefix, text) :])
        return self.chat.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def too_long(self, observations: list[Message], limit: int | None) -> bool:
        """Whether tool results or an environment's messages exceed `limit` tokens or, with none, the whole context."""
        text = "".join(message["content"] for message in observations)
        limit = limit or self.chat.max_context
        if len(text.encode()) < limit:
            return False
        return len(text) > MAX_CHARACTERS_PER_TOKEN * limit or len(self.chat.encode(text, start=False)) > limit

    def ends_a_turn(self, text: str) -> bool:
        return self.chat.turn_end_pattern.search(text) is not None

    def _refuse_huge(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.chat.max_context:
            raise ContextFull(f"The prompt has {len(text):,} characters, far more than fit in the context.")
        # Tokenising takes over a hundred bytes of memory for each character, so long text is first counted in pieces.
        most = max(2 * self.chat.max_context, _ALWAYS_TOKENISED)
        if len(text.encode()) <= most:  # a token is at least a byte
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.chat.encode(text[start : start + _PIECE], start=False))
            if count > most:
                raise ContextFull(f"The prompt has over {most:,} tokens, far more than fit in the context.")

    def _join(self, kept: list[int], rest: str) -> list[int]:
        """Appends the text after a reply. That text starts with the end-of-turn token, which `kept` may have too."""
        new = self.chat.encode(rest, start=False)
        ended = kept[-1] in self._turn_ends and new and new[0] in self.chat.stop_ids
        return kept + (new[1:] if ended else new)

    def _extended(self, turn: Turn, text: str) -> list[int] | None:
        """The ids of a text that has a turn's prompt and reply letter for letter, as when a client adds to a reply."""
        if not text.startswith(turn.context.text):
            return None
        ids = turn.ids
        reply = turn.reply_ids
        said = turn.context.text + self.chat.decode_after(ids[: -len(reply)], reply)
        if not text.startswith(said):
            return None
        rest = text[len(said) :]
        new = self.chat.encode(rest, start=False)
        return ids + new if self.chat.decode_after(ids, new) == rest else None  # some tokenizers add a space

    def _without_stop(self, ids: list[int]) -> str:
        return self.chat.decode(ids[:-1] if ids and ids[-1] in self.chat.stop_ids else ids)

    def _end_of_reply(self, turn: Turn, context: Context) -> int | None:
        """Where `turn`'s reply ends in the new text, or None if the client or the template has rewritten history."""
        before = turn.context
        count = len(before.messages)
        if len(context.messages) <= count or context.messages[:count] != before.messages:
            return None
        if context.schemas != before.schemas or _essentials(context.messages[count]) != _essentials(turn.message):
            return None
        start = len(before.text.rstrip())
        said = self._without_stop(turn.reply_ids)
        if not context.text.startswith(before.text[:start]):
            return None
        if not self.chat.has_template:
            return len(before.text + said) if context.text.startswith(before.text + said) else None
        if len(self.tools.turns([turn.message])) > 1 or not self._writes_end_of_reply(context, count, start):
            return None
        # The template may have changed the reply's spelling. That is harmless unless it has also dropped something.
        ends = self._ends_of_turns(context.text, start)[len(self._ends_of_turns(said)) :]
        pieces = re.split(r"</?think>", turn.message["content"])
        pieces += re.split(r"</?think>|\n", turn.message.get("reasoning_content", ""))
        return ends[0] if ends and all(piece.strip() in context.text[start : ends[0]] for piece in pieces) else None

    def _writes_end_of_reply(self, context: Context, place: int, start: int) -> bool:
        """Whether the next stop token after the reply at `place` is its own. Harmony writes none after an answer."""
        messages = context.messages
        later = next((i for i in range(place + 1, len(messages)) if messages[i]["role"] == "assistant"), None)
        if later is None:
            return True
        return bool(self._ends_of_turns(self.tools.render(messages[:later], context.schemas, **context.options), start))

    def _ends_of_turns(self, text: str, start: int = 0) -> list[int]:
        return [match.start() for match in self.chat.turn_end_pattern.finditer(text, start)]

    def _end_of_prefix(self, prefix: list[int], text: str) -> int:
        """Where the text that a client's own ids stand for ends."""
        if text.startswith(verbatim := self._without_stop(prefix)):
            return len(verbatim)
        # The spelling differs, so go by turns: the prefix ends at the same end-of-turn token, counted from the start.
        ends = self._ends_of_turns(text)
        finished = sum(token in self._turn_ends for token in prefix[:-1])
        if finished >= len(ends):
            raise ValueError("required_prefix_token_ids holds more turns than messages does.")
        return ends[finished]


def _essentials(message: Message) -> tuple[Any, ...]:
    """What must be unchanged for a client's copy of a reply to count as that reply."""
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return message["role"], (message.get("content") or "").strip(), calls
