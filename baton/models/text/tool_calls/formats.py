"""How one model is shown its tools and its earlier calls, and how its new calls are read."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from baton.errors import ConfigError, one_line
from baton.models.text.messages import Schemas
from baton.models.text.thinking import REASONING_KEYS, ThinkingMarks
from baton.models.text.tool_calls import history
from baton.models.text.tool_calls.forms import FORMS
from baton.models.text.tool_calls.reading import Parsed, checked_call, parse_calls
from baton.models.text.tool_calls.schemas import parameter_types, simplified
from baton.models.text.tool_calls.template_probe import Request, TemplateProbe, as_argument
from baton.support.markers import may_reach
from baton.types import Message

_INSTRUCTIONS = "You can call these functions:\n{schemas}\nTo call one, reply with {example}"


def tool_format(choice: str, tokenizer: Any, render: Callable[..., str], thinking: ThinkingMarks) -> "ToolFormat":
    """`choice` is `model.tool_parser`, and `render` is `ChatFormat.render`."""
    template = TemplateProbe(render, str(tokenizer.chat_template))
    if choice == "tokenizer":
        return TokenizerFormat(tokenizer, render, thinking, template)
    name = (template.form or "hermes") if choice == "builtin" else choice
    return NamedFormat(name, render, thinking, template)


class ToolFormat(ABC):
    """One model's use of tools. It lasts as long as its ChatFormat, and keeps no state between calls."""

    name: str  # as in `model.tool_parser`
    description: str  # what the user is told of the choice

    def __init__(self, render: Callable[..., str], thinking: ThinkingMarks, template: TemplateProbe) -> None:
        self._render = render
        self._thinking = thinking
        self._template = template

    @abstractmethod
    def parse(self, reply: str, schemas: Schemas, prompt: str, opened: str) -> Parsed:
        """Never raises. `opened` is the mark with which the prompt has opened the thinking, if it has."""

    @abstractmethod
    def may_hold_call(self, text: str) -> bool:
        """Whether some of an unfinished reply could turn out to be part of a call."""

    def render(self, messages: list[Message], schemas: Schemas, **options: Any) -> str:
        """As `ChatFormat.render`, with the tools and any earlier calls."""
        messages = self._with_calls([self.with_thinking(message) for message in messages])
        if not self._template.takes_empty_reply:  # a model may well end its turn at once
            messages = [message | {"content": " "} if _is_empty_reply(message) else message for message in messages]
        if schemas:
            messages, tools = self._with_tools(messages, schemas)
            options = tools | options
        return self._render(messages, **options)

    def with_thinking(self, message: Message) -> Message:
        """The message, with its thinking in the one place where the template looks for it."""
        return self._thinking.for_template(message, self._template.reads_reasoning)

    def turns(self, messages: list[Message]) -> list[Message]:
        """The messages, with a turn for each call if the template has room for only one in a message."""
        return history.with_one_call_each(messages) if self._template.one_call_a_message else messages

    def _with_calls(self, messages: list[Message]) -> list[Message]:
        template = self._template
        messages = self.turns(history.with_paired_results(messages, template.needs_portable_ids))
        if template.arguments_as_text:
            messages = [history.with_arguments_as_text(message) for message in messages]
        if template.reads_reasoning and not template.has_text_before_calls:
            messages = [history.with_remark_as_thinking(message) for message in messages]
        return history.with_loose_results_as(template.result_role, messages)

    def _with_tools(self, messages: list[Message], schemas: Schemas) -> Request:
        if self._template.rewrites_schemas:
            schemas = [simplified(schema) for schema in schemas]
        return (self._template.listing or as_argument("tools"))(messages, schemas)


class NamedFormat(ToolFormat):
    """One of `FORMS`. What the template cannot write in that form is written for it, as the text of messages."""

    def __init__(self, name: str, render: Callable[..., str], thinking: ThinkingMarks, template: TemplateProbe) -> None:
        super().__init__(render, thinking, template)
        self.name = name
        self._form = FORMS[name]
        self.is_own = name == template.form
        self._is_written = self.is_own and template.writes_form
        self._is_listed = self.is_own and template.listing is not None
        if self._is_listed:
            origin = "the chat template's own"
        elif self.is_own:
            origin = "the chat template's own. The template does not list tools, so they are added to the prompt"
        else:
            other = f"has the form {template.form}" if template.form else "has no form that Baton knows"
            origin = f"which the prompt asks for. The chat template {other}"
        self.description = f"Tool calls: in the form {name}, {origin}. model.tool_parser can name another."

    def parse(self, reply: str, schemas: Schemas, prompt: str, opened: str) -> Parsed:
        return parse_calls(reply, self.name, schemas, self._thinking.pairs, opened)

    def may_hold_call(self, text: str) -> bool:
        return may_reach(text, self._form.beginnings)

    def turns(self, messages: list[Message]) -> list[Message]:
        return super().turns(messages) if self._is_written else messages

    def _with_calls(self, messages: list[Message]) -> list[Message]:
        if self._is_written:
            return super()._with_calls(messages)
        messages = [history.with_calls_as_text(message, self._form) for message in messages]
        return history.with_loose_results_as(self._template.result_role if self.is_own else None, messages)

    def _with_tools(self, messages: list[Message], schemas: Schemas) -> Request:
        if self._is_listed:
            return super()._with_tools(messages, schemas)
        lines = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
        example = self._form.write([("function name", {"parameter": "value"})])
        role = messages[0]["role"]  # not every template has a system role
        parts = [messages[0]["content"], _INSTRUCTIONS.format(schemas=lines, example=example)]
        return [{"role": role, "content": "\n\n".join(parts if role == "system" else parts[::-1])}, *messages[1:]], {}


class TokenizerFormat(ToolFormat):
    """Any form that the tokenizer describes in its `response_template`. The chat template writes the calls."""

    name = "tokenizer"
    description = "Tool calls: in the form that the tokenizer's response_template describes."

    def __init__(
        self, tokenizer: Any, render: Callable[..., str], thinking: ThinkingMarks, template: TemplateProbe
    ) -> None:
        if not getattr(tokenizer, "response_template", None):
            raise ConfigError("model.tool_parser: this model's tokenizer has no response_template. Use builtin.")
        try:
            tokenizer.parse_response("", prefix="")
        except Exception as error:
            raise ConfigError(f"model.tool_parser: the response_template is not valid. {one_line(error)}") from None
        super().__init__(render, thinking, template)
        self._tokenizer = tokenizer

    def parse(self, reply: str, schemas: Schemas, prompt: str, opened: str) -> Parsed:
        try:
            tools = [_with_plain_types(schema["function"]) for schema in schemas]
            message = self._tokenizer.parse_response(reply, prefix=prompt, tools=tools)
            functions = [call["function"] for call in message.get("tool_calls") or []]
            calls = [checked_call(each | {"arguments": each.get("arguments") or {}}) for each in functions]
        except Exception as error:  # each of the library's content parsers raises errors of its own
            return Parsed(reply, problem=f"The tool call is malformed: {one_line(error)}")
        if not calls:
            return Parsed(reply)
        reasoning = {key: message[key] for key in REASONING_KEYS if message.get(key)}
        return Parsed(message.get("content") or "", calls, reasoning=reasoning)

    def may_hold_call(self, text: str) -> bool:
        return True


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("content") and not message.get("tool_calls")


def _with_plain_types(function: dict[str, Any]) -> dict[str, Any]:
    """transformers casts arguments by their `type`, and follows no references."""
    properties = {name: {"type": types} for name, types in parameter_types(function).items()}
    return {"name": function["name"], "parameters": {"properties": properties}}
