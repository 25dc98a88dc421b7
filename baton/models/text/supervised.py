"""Tokenizes a given conversation for supervised training.

Each reply is trained in the context that the model would see if it sampled that turn: the messages before it, rendered
as a prompt. So no template needs `{% generation %}` marks, and one that rewrites history is followed exactly.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from baton.errors import one_line
from baton.models.text.messages import BadRow, Schemas, as_message, as_schemas
from baton.models.text.thinking import REASONING_KEYS, final_text, reasoning_of, split_thinking
from baton.models.tokens import MAX_CHARACTERS_PER_TOKEN
from baton.types import NOT_SAMPLED, Message, TokenSequence

if TYPE_CHECKING:
    from baton.models.text.chat import ChatFormat

__all__ = ["BadRow", "TooLong", "supervised_sequences"]

_QUESTION: Message = {"role": "user", "content": "QUESTION"}


class TooLong(BadRow):
    """The conversation does not fit in the model's context."""


def supervised_sequences(
    chat: ChatFormat, messages: list[Message], tools: Schemas | None = None, first_trained: int = 0
) -> list[TokenSequence]:
    """Trains the assistant's messages from index `first_trained` on, each with the token that ends its turn.

    There is one sequence if each turn's prompt extends the turn before, and several if the template rewrites history.
    An assistant's message that opens the conversation answers nothing, so it is only context.
    """
    messages = [_with_thinking_in_place(chat, as_message(message)) for message in messages]
    schemas = as_schemas(tools)
    if schemas is None:
        raise BadRow("each tool must be a schema with a name.")
    trained = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i >= max(first_trained, 1)]
    if not trained:
        raise BadRow("there is nothing to train on: no message of the assistant follows the prompt.")
    context = messages[: trained[0]]
    messages = [*context, *chat.tools.turns(messages[len(context) :])]
    builders: list[_SequenceBuilder] = []
    for i in range(len(context), len(messages)):
        if messages[i]["role"] != "assistant":
            continue
        prompt = _render(chat, messages[:i], schemas)
        reply, end = _reply_and_end(chat, prompt, messages[: i + 1], schemas)
        if not builders or not prompt.startswith(builders[-1].text):
            builders.append(_SequenceBuilder(chat))
        builders[-1].add_turn(prompt, reply, end)
    return [builder.sequence() for builder in builders]


@dataclass
class _SequenceBuilder:
    chat: ChatFormat
    text: str = ""  # what a later prompt must start with to extend this sequence
    ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)

    def add_turn(self, prompt: str, reply: str, end: int | None) -> None:
        chat = self.chat
        characters = len(prompt) + len(reply)
        if characters > MAX_CHARACTERS_PER_TOKEN * chat.max_context:
            raise TooLong(f"it has {characters:,} characters, and the context holds {chat.max_context} tokens.")
        new_prompt = prompt[len(self.text) :]
        prompt_ids = chat.encode(new_prompt, start=not self.ids)
        reply_ids = self._encode_after(new_prompt, reply)
        if end is not None:
            reply_ids.append(end)
        if not self.ids and not prompt_ids:
            raise BadRow("the prompt is empty.")
        if not reply_ids:
            raise BadRow("there is nothing to train on: a message of the assistant is empty.")
        self.ids += prompt_ids + reply_ids
        self.loss_mask += [0] * len(prompt_ids) + [1] * len(reply_ids)
        self.text = prompt + reply
        if end is not None and chat.has_template:  # without one, prompts have no text for the end of a turn
            self.text += chat.decode([end])
        if len(self.ids) > chat.max_context:
            raise TooLong(f"it has at least {len(self.ids):,} tokens, and the context holds {chat.max_context}.")

    def sequence(self) -> TokenSequence:
        ids = np.array(self.ids, np.int32)
        if ids.max() >= self.chat.model_config.vocab_size:
            token = self.chat.decode([int(ids.max())])
            raise BadRow(f"it has the token {token}, for which the model has no embedding.")
        loss_mask = np.array(self.loss_mask, np.int8)
        return TokenSequence(ids, loss_mask, np.zeros_like(ids, np.float32), np.full_like(ids, NOT_SAMPLED))

    def _encode_after(self, prompt: str, reply: str) -> list[int]:
        """The reply's ids, with no token that spans the end of the prompt.

        SentencePiece adds a space to the start of a text, so the reply is encoded after other text where possible.
        """
        for before in (prompt, "\n"):
            before_ids = self.chat.encode(before, start=False)
            together = self.chat.encode(before + reply, start=False)
            if together[: len(before_ids)] == before_ids:
                return together[len(before_ids) :]
        return self.chat.encode(reply, start=False)


def _with_thinking_in_place(chat: ChatFormat, message: Message) -> Message:
    if not isinstance(reasoning_of(message), str | None):
        raise BadRow("a message's reasoning must be text.")
    return chat.tools.with_thinking(message)


def _render(chat: ChatFormat, messages: list[Message], schemas: Schemas, **options: Any) -> str:
    try:
        return chat.tools.render(messages, schemas, **options)
    except Exception as error:  # a template may raise anything
        raise BadRow(f"the chat template cannot render it. {one_line(error)}") from None


def _reply_and_end(chat: ChatFormat, prompt: str, messages: list[Message], schemas: Schemas) -> tuple[str, int | None]:
    """What the model must write after `prompt` to give the last message, and the token that ends its turn."""
    message = messages[-1]
    whole = _render(chat, messages, schemas, reply=False)
    reply = whole[len(prompt) :] if whole.startswith(prompt) else _reply_by_itself(chat, message, schemas)
    reply = _with_thinking(chat, prompt, reply, message)
    # The message itself may quote an end-of-turn token, and the template may write more after the real one.
    own_text = [message["content"], message.get(REASONING_KEYS[0]), message.get("tool_calls")]
    quoted = len(chat.turn_end_pattern.findall(json.dumps(own_text, ensure_ascii=False, default=str)))
    ends = list(chat.turn_end_pattern.finditer(reply))
    if len(ends) > quoted:
        end = ends[quoted]
    elif ends and ends[-1].end() == len(reply):
        end = ends[-1]
    else:
        end = None
    last_line = final_text(message["content"]).strip().rpartition("\n")[2]
    written = reply[: end.end()] if end else reply
    if last_line not in written and "tool_calls" not in message:  # some formats have no place for text beside a call
        raise BadRow("the chat template leaves out the content of a message of the assistant.")
    if end is None:
        return reply, _unwritten_end(chat, message)
    return reply[: end.start()], chat.turn_ends[end[0]]


def _reply_by_itself(chat: ChatFormat, message: Message, schemas: Schemas) -> str:
    """For a template whose prompt is not the start of the finished conversation.

    It may have moved the system message, or end a prompt with thinking marks that it leaves out of a finished reply.
    The message is rendered after a stand-in question, where only the reply's header comes before it.
    """
    prompt_end = _render(chat, [_QUESTION], schemas).rpartition("QUESTION")[2]
    reply = _render(chat, [_QUESTION, message], schemas, reply=False).partition("QUESTION")[2]
    if reply.startswith(prompt_end):
        return reply.removeprefix(prompt_end)
    header = re.split("|".join(map(re.escape, chat.thinking.pairs)), prompt_end)[0]
    if not reply.startswith(header.rstrip()):
        raise BadRow(f"the chat template ends a prompt with {prompt_end!r}, but starts this reply with {reply[:60]!r}.")
    return reply.removeprefix(header) if reply.startswith(header) else reply.removeprefix(header.rstrip())


def _with_thinking(chat: ChatFormat, prompt: str, reply: str, message: Message) -> str:
    """Makes the reply follow on from the prompt's thinking marks, and puts back thinking that the template left out."""
    pairs = chat.thinking.pairs
    thinking = (message.get(REASONING_KEYS[0]) or split_thinking(message["content"])[0]).strip()
    opened = next((mark for mark in pairs if prompt.rstrip().endswith(mark.rstrip())), None)
    if thinking and prompt.rstrip().endswith(tuple(pairs.values())):
        raise BadRow(
            "a reply has thinking, but the chat template's prompt turns thinking off. "
            "Turn it on in data.chat_template_kwargs, or take the thinking out of the data."
        )
    if opened and reply.lstrip().startswith(opened):
        return reply.lstrip().removeprefix(opened).lstrip("\n")
    if opened and pairs[opened] not in reply:
        return f"{thinking}\n{pairs[opened]}\n\n{reply}"
    if message.get(REASONING_KEYS[0]):
        is_left_out = reply.count(thinking) <= message["content"].count(thinking)
    else:
        is_left_out = not any(closing in reply for closing in pairs.values())
    if thinking and is_left_out and opened:  # the template has closed the thinking at once, as DeepSeek-V3.1's does
        return thinking + reply
    if thinking and is_left_out:
        opening, closing = chat.thinking.own_pair
        return f"{opening}\n{thinking}\n{closing}\n\n{reply}"
    return reply


def _unwritten_end(chat: ChatFormat, message: Message) -> int | None:
    """Where a template writes no end of turn, the model stops at the next role's token, as GLM does, or else at EOS."""
    following = {"role": "tool" if "tool_calls" in message else "user", "content": "NEXT"}
    try:
        text = _render(chat, [_QUESTION, {"role": "assistant", "content": "ANSWER"}, following], [])
    except BadRow:
        return chat.tokenizer.eos_token_id
    found = chat.turn_end_pattern.match(text.partition("ANSWER")[2].lstrip())
    return chat.turn_ends[found[0]] if found else chat.tokenizer.eos_token_id
