"""The first tokens of a reply, when a request decides them: a forced call, a JSON object or a prefill.

They are written into the context and not sampled, so every later token is a free sample from the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from baton.types import Message

if TYPE_CHECKING:
    from baton.models.text.chat import ChatFormat

_QUESTION: Message = {"role": "user", "content": "QUESTION"}


@dataclass(frozen=True)
class Opening:
    """Token ids that follow the prompt."""

    preamble: tuple[int, ...] = ()  # what the template puts before an answer with no thinking. No client sees it.
    start: tuple[int, ...] = ()  # the start of the reply itself

    @property
    def ids(self) -> list[int]:
        return [*self.preamble, *self.start]


def text_opening(chat: ChatFormat, start: Sequence[int], options: dict[str, Any]) -> Opening:
    """An answer that begins with `start`."""
    preamble, rest = _as_written(chat, {"role": "assistant", "content": "ANSWER"}, options)
    header = rest.partition("ANSWER")[0]
    return Opening(tuple(chat.encode(preamble + header, start=False)), tuple(start))


def call_opening(chat: ChatFormat, names: Sequence[str], options: dict[str, Any]) -> Opening:
    """The tokens that every call to one of the `names` begins with. With a single name, they include it."""
    # What the alphabetically first and last names share, all share. The arguments and ids differ, so it ends by those.
    preamble, first = _as_written(chat, _calling(min(names), {}, "aaaaaaaaa"), options)
    _, last = _as_written(chat, _calling(max(names), {"x": "x"}, "bbbbbbbbb"), options)
    if min(names) not in first:
        raise ValueError("The chat template cannot write a call, so tool_choice cannot force one.")
    pairs = zip(chat.encode(first, start=False), chat.encode(last, start=False))
    shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    while chat.decode(shared).endswith("\N{REPLACEMENT CHARACTER}"):  # two names share a part of a character
        shared.pop()
    return Opening(tuple(chat.encode(preamble, start=False)), tuple(shared))


def _calling(name: str, arguments: dict[str, Any], call_id: str) -> Message:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _as_written(chat: ChatFormat, reply: Message, options: dict[str, Any]) -> tuple[str, str]:
    """What takes the prompt past the thinking, and then the reply as the template writes it."""
    prompt = chat.tools.render([_QUESTION], [], **options).partition("QUESTION")[2]
    whole = chat.tools.render([_QUESTION, reply], [], reply=False, **options).partition("QUESTION")[2]
    opening, closing = chat.thinking.own_pair
    if whole.startswith(prompt):
        thinking, closed, after = whole.removeprefix(prompt).rpartition(closing)
        rest = after.lstrip() if closed else after
        return thinking + closed + after.removesuffix(rest), rest
    # The prompt has thinking marks that the template leaves out of a finished reply, or writes in another way.
    header = prompt.partition(opening)[0].partition(closing)[0].rstrip()
    if not whole.startswith(header):
        raise ValueError(
            "The chat template writes a reply's start in two ways, so Baton cannot write it for the model."
        )
    is_open = opening in prompt and closing not in prompt
    return closing if is_open else "", whole.removeprefix(header).rpartition(closing)[2].lstrip()
