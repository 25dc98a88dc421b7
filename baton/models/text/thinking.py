"""Telling a reply's thinking from its answer, however the model marks it.

Rewards see marks that the tokenizer would hide, or that only this model uses, as `<think>` and `</think>`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from baton.models.text import harmony
from baton.support.markers import ends_inside
from baton.types import Message

OPEN, CLOSE = "<think>", "</think>"
COMMON_MARKS = {
    OPEN: CLOSE,
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # where templates look for a message's thinking
_MARK = re.compile("|".join(map(re.escape, [*COMMON_MARKS, *COMMON_MARKS.values()])))
_BLOCK = re.compile(rf"{OPEN}.*?(?:{CLOSE}\s*|\Z)", re.S)
_QUESTION: Message = {"role": "user", "content": "QUESTION"}
_PROMPT_TAIL = 32  # tokens


def split_thinking(text: str) -> tuple[str, str]:
    """The thinking, and the text outside it. Thinking that is never closed runs to the end.

    A closing mark with no opening one closes thinking that the prompt had opened.
    """
    thinking: list[str] = []
    outside: list[str] = []
    start = 0
    expected_close = None
    for mark in _MARK.finditer(text):
        before = text[start : mark.start()]
        if expected_close is None and mark[0] in COMMON_MARKS:
            outside.append(before)
            expected_close = COMMON_MARKS[mark[0]]
        elif expected_close is None:
            thinking += [*outside, before]
            outside = []
        elif mark[0] == expected_close:
            thinking.append(before)
            expected_close = None
        else:
            continue
        start = mark.end()
    (outside if expected_close is None else thinking).append(text[start:])
    if not thinking:
        return "", text
    return "\n".join(part.strip() for part in thinking).strip(), "\n".join(outside).strip()


def final_text(text: str) -> str:
    return split_thinking(text)[1]


def reasoning_of(message: Message) -> Any:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), None)


def skip_thinking(text: str, until: Sequence[str], marks: Mapping[str, str] = COMMON_MARKS) -> int:
    """The index after the last thinking block before any of `until`. An unclosed block runs to the end of the text."""
    opening = _any_of([*until, *marks])
    at = 0
    while (found := opening.search(text, at)) and found[0] in marks:
        closed = text.find(marks[found[0]], found.end())
        if closed < 0:
            return len(text)
        at = closed + len(marks[found[0]])
    return at


def mentions_mark(pattern: str) -> bool:
    """Whether a regular expression looks for a mark itself, and so must be given the whole reply."""
    return _MARK.search(pattern.replace("\\", "")) is not None


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class _Template(Protocol):
    """What is needed here of a ChatFormat."""

    tokenizer: Any

    @property
    def decode(self) -> Callable[..., str]: ...

    @property
    def render(self) -> Callable[..., str]: ...


class ThinkingMarks:
    """The marks that open and close one model's thinking: the common ones, and its own from the config or template."""

    def __init__(self, chat: _Template, configured: Sequence[str] | None = None) -> None:
        self._chat = chat
        self._special = {token.content for token in chat.tokenizer.added_tokens_decoder.values() if token.special}
        own, headers = ({configured[0]: configured[1]}, []) if configured else self._from_template()
        self.pairs = COMMON_MARKS | own
        in_template = [pair for pair in COMMON_MARKS.items() if pair[0] in str(chat.tokenizer.chat_template)]
        self.own_pair = [*own.items(), *in_template, (OPEN, CLOSE)][0]
        self._replacements = dict.fromkeys(headers, "")
        for opening, closing in self.pairs.items():
            if opening not in COMMON_MARKS or self._first_special(opening + closing):
                self._replacements |= {opening: OPEN, closing: CLOSE}
        self._replaced_pattern = _any_of(self._replacements)
        self._marks = [*self.pairs, *self.pairs.values(), *headers]
        # Decoding drops special tokens, so nothing in the text would show where thinking with such marks ends.
        hidden = [mark for pair in self.pairs.items() if self._first_special("".join(pair)) for mark in pair]
        self._hidden_pattern = _any_of([*hidden, *headers])
        self._special_pattern = _any_of(self._special - {OPEN, CLOSE})
        self._is_harmony = harmony.THINKING in own
        self._prompt_opening, self._history_reopens = self._from_prompt()

    def opened_by(self, prompt_ids: Sequence[int]) -> str:
        """The opening mark that the prompt ends with, and the space after it; or nothing."""
        return self._opening_at_end(self._chat.decode(prompt_ids[-_PROMPT_TAIL:]))

    def for_rewards(self, opened: str, plain: str, whole: str) -> str:
        """A reply without special tokens, but with its thinking marked.

        `opened` is from `opened_by`. `plain` is the reply decoded without special tokens, and `whole` with them.
        """
        return self._marked(opened, plain, whole, remarks_are_thinking=True)

    def split(self, opened: str, plain: str, whole: str) -> tuple[str, str, str]:
        """A reply's `content`, `reasoning_content` and answer. The first has the thinking too, if marked by text."""
        marked = self._marked(opened, plain, whole, remarks_are_thinking=False)
        is_hidden = self._is_harmony or self._hidden_pattern.search(opened + whole)
        reasoning, answer = split_thinking(marked)
        return _BLOCK.sub("", marked) if is_hidden else plain, reasoning, answer

    def is_thinking(self, opened: str, plain: str, whole: str) -> bool:
        """Whether an unfinished reply's thinking is open, so that more text would not be a part of its answer."""
        return not final_text(self._marked(opened, plain, whole, remarks_are_thinking=False) + "\0").endswith("\0")

    def is_unsettled(self, whole: str) -> bool:
        """Whether the next token could change what an unfinished reply's end is read as."""
        return not harmony.has_messages(whole) if self._is_harmony else ends_inside(whole, self._marks)

    def for_template(self, message: Message, reads_reasoning: bool) -> Message:
        """Leaves a message's thinking in one place: in its content, or under every key that a template may read.

        A sampled message may have it in both places, and its content lacks an opening mark that was in the prompt.
        """
        reasoning = reasoning_of(message)
        content = message.get("content") or ""
        if not isinstance(reasoning, str):
            return message
        bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        opening, closing = self.own_pair
        is_hidden = self._is_harmony or self._first_special(opening + closing)
        is_marked = any(mark in content for mark in self._marks) or content.strip() == reasoning
        if is_marked and all(line in content for line in reasoning.splitlines()):
            before, closed, after = content.partition(closing)
            if is_hidden:
                content = final_text(content)
            elif not self._prompt_opening or not closed or opening in before:
                return bare
            elif self._history_reopens and not reads_reasoning:
                return bare | {"content": self._prompt_opening + content}
            else:
                content = after.lstrip("\n")
        if is_hidden and not reads_reasoning:
            return bare | {"content": opening + reasoning + closing + content}
        return bare | dict.fromkeys(REASONING_KEYS, reasoning) | {"content": content}

    def without_special(self, text: str) -> str:
        return self._special_pattern.sub("", text)

    def _marked(self, opened: str, plain: str, whole: str, remarks_are_thinking: bool) -> str:
        if self._is_harmony and harmony.has_messages(whole):
            return self.without_special(harmony.with_marks(whole, OPEN, CLOSE, remarks_are_thinking))
        if self._replaced_pattern.search(opened + whole):
            text = self._replaced_pattern.sub(lambda mark: self._replacements[mark[0]], opened + whole)
            return self.without_special(text)
        return opened + plain

    def _opening_at_end(self, text: str) -> str:
        opening = next((mark for mark in self.pairs if text.rstrip().endswith(mark.rstrip())), None)
        return "" if opening is None else text[text.rindex(opening.rstrip()) :]

    def _from_prompt(self) -> tuple[str, bool]:
        """The mark that prompts end with, if any; and whether a reply that starts with it is rendered as sampled."""
        try:
            prompt = self._chat.render([_QUESTION])
            opened = self._opening_at_end(prompt)
            reply = {"role": "assistant", "content": f"{opened}THOUGHT{self.own_pair[1]}ANSWER"}
            return opened, self._chat.render([_QUESTION, reply], reply=False).startswith(prompt + "THOUGHT")
        except Exception:  # a template may raise anything for a conversation that it does not support
            return "", False

    def _first_special(self, text: str) -> str | None:
        return min((token for token in self._special if token in text), key=text.index, default=None)

    def _from_template(self) -> tuple[dict[str, str], list[str]]:
        """Renders a reply with reasoning. Returns the marks around it, and any headers before the answer."""
        reply = {"role": "assistant", "content": "ANSWER"}
        reasoning = dict.fromkeys(REASONING_KEYS, "THOUGHT")
        try:
            prompt = self._chat.render([_QUESTION]).partition("QUESTION")[2]
            plain = self._chat.render([_QUESTION, reply], reply=False).partition("QUESTION")[2]
            with_reasoning = self._chat.render([_QUESTION, reply | reasoning], reply=False).partition("QUESTION")[2]
        except Exception:  # a template may raise anything for a conversation that it does not support
            return {}, []
        found = re.match(rf"{re.escape(prompt)}(.*?)THOUGHT(.+?)ANSWER", with_reasoning, re.S)
        if not found or _MARK.search(found[2]):
            return {}, []
        opened_in_prompt = re.search(r"(<[^<>]+>|\[[^\[\]]+\])\s*\Z", prompt)
        opening = found[1].strip() or (opened_in_prompt[1] if opened_in_prompt else "")
        between = found[2].strip()
        closing = self._first_special(between) or between
        if not opening or not closing:
            return {}, []
        # Some formats start a new message for the answer, with a header that is partly plain text.
        headers = [between.partition(closing)[2], plain.removeprefix(prompt).partition("ANSWER")[0]]
        return {opening: closing}, [header for header in headers if self._first_special(header)]
