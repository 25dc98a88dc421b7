"""From a row or a list of messages to an episode for supervised training."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from baton.actors.rollout.episodes.runner import as_messages
from baton.config.schema import DataConfig
from baton.controller.data.prompts import TOOLS, column, make_prompt
from baton.models.text.messages import BadRow, as_message, as_schemas, looks_like_messages, parse_cell
from baton.models.text.supervised import supervised_sequences
from baton.types import NOT_SAMPLED, Episode, Message, Row, TokenPrompt, Transcript

if TYPE_CHECKING:
    from baton.models.text.chat import ChatFormat


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    first_trained: int = 0  # the assistant's messages before this one are only context


def of_messages(messages: list[Any], tools: Any, config: DataConfig) -> Conversation:
    """All of the assistant's messages are trained."""
    schemas = as_schemas(tools)
    if schemas is None:
        raise BadRow("the tools must be JSON schemas. transformers.utils.get_json_schema makes one of a function.")
    messages = [as_message(message) for message in messages]
    return Conversation(as_messages(messages, config.system_prompt) if messages else [], schemas)


def of_row(row: Row, config: DataConfig) -> Conversation:
    """With a completion column, only that is trained. Without one, all of the assistant's messages are."""
    prompt = make_prompt(row, config)
    if isinstance(prompt, TokenPrompt):
        raise BadRow("a prompt of token ids cannot be joined to a reply. Give it as text or messages.")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise BadRow("the prompt is empty.")
    messages = as_messages(prompt, config.system_prompt)
    tools = as_schemas(row.get(TOOLS)) or []
    ends_with_reply = messages[-1]["role"] == "assistant"
    if row.get(config.completion_column) is None and any(message["role"] == "assistant" for message in messages):
        return Conversation(messages, tools)
    reply = _reply(row, config.completion_column)
    if ends_with_reply:
        raise BadRow(
            f"both the conversation and the column '{config.completion_column}' end with a reply, so it is not clear "
            "which to train on. Remove one, or set data.completion_column to a name that no column has."
        )
    return Conversation(messages + reply, tools, first_trained=len(messages))


def given_episode(
    chat: ChatFormat, conversation: Conversation, step: int, row: int | None
) -> tuple[Episode, Transcript]:
    messages, tools, first_trained = conversation
    sequences = supervised_sequences(chat, messages, tools or None, first_trained)
    replies = [message for message in messages[first_trained:] if message["role"] == "assistant"]
    episode = Episode(
        step=step,
        row=row,
        group=0,
        index=0,
        prompt_tokens=int(sequences[0].loss_mask.argmax()),
        sampled_tokens=sum(int(sequence.loss_mask.sum()) for sequence in sequences),
        total_tokens=sum(len(sequence.token_ids) for sequence in sequences),
        turns=len(replies),
        oldest_version=NOT_SAMPLED,
    )
    return episode, Transcript(replies[-1]["content"], messages, sequences)


def _reply(row: Row, name: str) -> list[Message]:
    try:
        reply = column(row, name)
    except BadRow as error:
        raise BadRow(f"there is no reply to train on: {error} data.completion_column can name another.") from None
    if isinstance(reply, str) and looks_like_messages(reply):
        reply = parse_cell(reply, "the completion looks like a list of messages, but")
    if isinstance(reply, dict):
        reply = [reply]
    if isinstance(reply, list):
        return [as_message(message) for message in reply]
    if isinstance(reply, str) and not reply.strip():
        raise BadRow(f"the column '{name}' is empty.")
    return [as_message({"role": "assistant", "content": reply})]
