"""Tool calls in any form that a tokenizer describes in its `response_template`, read by `parse_response`."""

from collections.abc import Callable
from typing import Any

from baton.errors import ConfigError, one_line
from baton.models.thinking import REASONING_KEYS
from baton.models.tool_calls import Parsed, Schemas
from baton.types import Message


class TokenizerToolFormat:
    """The `ToolFormat` for `model.tool_parser: tokenizer`. Calls keep the chat template's own form."""

    def __init__(self, tokenizer: Any, render: Callable[..., str]) -> None:
        if not getattr(tokenizer, "response_template", None):
            raise ConfigError("model.tool_parser: this model's tokenizer has no response_template. Use builtin.")
        try:
            tokenizer.parse_response("", prefix="")
        except Exception as error:
            raise ConfigError(f"model.tool_parser: the response_template is not valid. {one_line(error)}") from None
        self._tokenizer = tokenizer
        self._render = render

    def render(self, messages: list[Message], schemas: Schemas, **options: Any) -> str:
        return self._render(messages, schemas, **options)

    def parse(self, reply: str, schemas: Schemas, prompt: str, opened: str) -> Parsed:
        try:
            message = self._tokenizer.parse_response(reply, prefix=prompt, tools=schemas)
            calls = [_name_and_arguments(call) for call in message.get("tool_calls") or []]
        except Exception as error:  # each of the library's content parsers raises errors of its own
            return Parsed(reply, problem=f"The tool call is malformed: {one_line(error)}")
        if not calls:
            return Parsed(reply)
        reasoning = {key: message[key] for key in REASONING_KEYS if message.get(key)}
        return Parsed(message.get("content") or "", calls, reasoning=reasoning)

    def certain_content(self, text: str) -> str:
        """Any part of the reply may turn out to be a call, so a stream gets its content at the end."""
        return ""


def _name_and_arguments(call: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name = call["function"]["name"]
    arguments = call["function"].get("arguments") or {}
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("expected a name and an object of arguments")
    return name, arguments
