"""A request in Baton's own terms, whichever API it came by, and the prompts that are made of it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from baton.actors.rollout.episodes.conversation import Conversation
from baton.actors.rollout.episodes.prompting import Context, ContextFull, Prompter, Turn
from baton.actors.rollout.server.bodies import ApiError, Body
from baton.config.schema import RolloutConfig
from baton.errors import one_line
from baton.models.text.messages import Schemas
from baton.models.text.openings import Opening, call_opening, text_opening
from baton.types import Message

ANY_OBJECT = {"type": "object"}


@dataclass
class Caller:
    """Whom a request is from. An episode has one for as long as it lasts, and all other clients share one."""

    rollout: RolloutConfig
    prompter: Prompter
    model_name: str
    episode: Conversation | None = None
    histories: dict[str, list[Message]] = field(default_factory=dict)  # by response id, for previous_response_id

    def notify(self, notice: str) -> None:
        if self.episode and notice not in self.episode.notices:
            self.episode.notices.append(notice)


@dataclass
class Ask:
    """What a request asks for. Each API translates its body into one."""

    body: Body  # for the settings that all of them share
    messages: list[Message] = field(default_factory=list)
    prompts: Sequence[str | list[int]] = ()  # in place of messages, to go through no template
    add_special_tokens: bool = True  # to those prompts
    required_prefix: list[int] | None = None
    tools: Schemas = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    json_schema: dict[str, Any] | None = None  # of the answer
    prefill: str = ""  # the start of the answer
    thinking: Literal["in_content", "apart", "hidden"] = "in_content"  # how the client is given it
    raises_if_cut_off: bool = False  # the client does, so that its agent cannot go on
    n: int = 1
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    top_logprobs: int = 0


def contexts_for(ask: Ask, caller: Caller, **options: Any) -> list[Context]:
    """One for each of the request's prompts. Call it within `as_api_errors`."""
    prompter = caller.prompter
    earlier = caller.episode.turns if caller.episode else []
    for prompt in ask.prompts:
        if isinstance(prompt, list):
            check_ids(prompt, "prompt", prompter)
    if ask.prompts:
        return [prompter.plain_context(prompt, earlier, ask.add_special_tokens) for prompt in ask.prompts]
    check_ids(ask.required_prefix or [], "required_prefix_token_ids", prompter)
    options = (ask.body.chat_template_kwargs or {}) | options
    messages = _with_thinking_restored(_with_format(ask.messages, ask.json_schema), earlier, ask.thinking)
    context = prompter.context(messages, ask.tools, earlier, ask.required_prefix, **options)
    return [context.opened_with(_opening(ask, prompter, options))]


def check_ids(ids: list[int], name: str, prompter: Prompter) -> None:
    chat = prompter.chat
    if max(ids, default=0) >= chat.model_config.vocab_size:
        raise ApiError(f"Token ids must be below {chat.model_config.vocab_size}.", name)
    if len(ids) > chat.max_context:
        raise ContextFull(f"{name} is longer than the context, which holds {chat.max_context}.")


@contextmanager
def as_api_errors(episode: Conversation | None = None) -> Iterator[None]:
    """A prompt that does not fit is the ending of the `episode`, unless its agent goes on with a shorter one."""
    try:
        yield
    except ApiError:
        raise
    except ContextFull as error:
        if episode:
            episode.ending = "context_full"
        raise ApiError(str(error), "messages", code="context_length_exceeded") from None
    except Exception as error:  # a chat template may raise anything for messages that it cannot render
        raise ApiError(f"The messages cannot be made into a prompt. {one_line(error)}", "messages") from None


def _opening(ask: Ask, prompter: Prompter, options: dict[str, Any]) -> Opening:
    if ask.tool_choice == "required":
        names = [tool["function"]["name"] for tool in ask.tools]
        if not names or ask.tool_name not in (None, *names):
            raise ApiError("tool_choice requires a tool that is not in tools.", "tool_choice")
        if ask.prefill:
            raise ApiError("A request cannot both force a call and begin the reply itself.", "tool_choice")
        return call_opening(prompter.chat, [ask.tool_name] if ask.tool_name else names, options)
    start = ask.prefill
    schema = ask.json_schema or {}
    may_call = ask.tools and ask.tool_choice == "auto"
    if not start and not may_call and schema.get("type") == "object":
        start = "{" if schema.get("properties") == {} else '{"'
    return text_opening(prompter.chat, prompter.text_ids(start, None, False), options) if start else Opening()


def _with_format(messages: list[Message], schema: dict[str, Any] | None) -> list[Message]:
    """Asks for JSON in the first message, where it stays the same from turn to turn."""
    if schema is None:
        return messages
    wanted = "Give your final answer as JSON, with no other text."
    if schema != ANY_OBJECT:
        wanted += f" It must follow this JSON Schema:\n{json.dumps(schema, ensure_ascii=False)}"
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{wanted}"}, *messages[1:]]


def _with_thinking_restored(messages: list[Message], earlier: Sequence[Turn], thinking: str) -> list[Message]:
    """Joins the thinking and the answer of each earlier reply again, where the API had taken them apart.

    A reply that the client has edited stays as the client sent it. So does one whose thinking it got and has dropped.
    Thinking that comes back without its text is not dropped: OpenAI's clients expect the server to have kept that.
    """
    if thinking == "in_content":
        return messages
    restored = list(messages)
    for turn in sorted(earlier, key=lambda turn: len(turn.context.messages)):
        place = len(turn.context.messages)
        if place >= len(messages) or restored[:place] != turn.context.messages:
            continue
        echo = messages[place]
        reasoning = turn.message.get("reasoning_content", "")
        sent_back = echo.get("reasoning_content")
        has_thinking = sent_back in (reasoning, "") or (sent_back is None and (thinking == "hidden" or not reasoning))
        is_same = echo["content"].strip() == turn.answer and _calls(echo) == _calls(turn.message)
        if echo["role"] == "assistant" and has_thinking and is_same:
            restored[place] = echo | {key: value for key, value in turn.message.items() if key != "tool_calls"}
    return restored


def _calls(message: Message) -> list[Message]:
    return [call["function"] for call in message.get("tool_calls", [])]
