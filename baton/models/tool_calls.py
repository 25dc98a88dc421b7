"""Tool calls as models write them: finding a model's form, rendering conversations in it, and parsing replies."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from baton.models.thinking import COMMON_MARKS, skip_thinking
from baton.support.strict_json import read_json
from baton.types import Message

Form = Literal["hermes", "xml", "llama3"]
Schemas = list[dict[str, Any]]

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_INSTRUCTIONS = (
    "You can call these functions:\n{schemas}\n"
    'To call one, reply with <tool_call>{{"name": "function name", "arguments": {{"parameter": "value"}}}}</tool_call>'
)


@dataclass
class Parsed:
    """A reply, split into its text and its calls. Each call is a name and arguments."""

    content: str
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    problem: str | None = None  # why what looks like a call is not one; `content` is then the whole reply
    reasoning: dict[str, str] = field(default_factory=dict)  # thinking that was taken out of `content`, by message key


class ToolFormat(Protocol):
    """How one model is shown its tools, and how its calls are read."""

    def render(self, messages: list[Message], schemas: Schemas, **options: Any) -> str:
        """As `ChatFormat.render`, with the tools and any earlier calls."""

    def parse(self, reply: str, schemas: Schemas, prompt: str, opened: str) -> Parsed:
        """Never raises. `opened` is the mark with which the prompt has opened the thinking, if it has."""

    def certain_content(self, text: str) -> str:
        """The start of an unfinished reply that cannot turn out to be part of a call."""


def parse_calls(
    text: str, form: Form, schemas: Schemas, marks: Mapping[str, str] = COMMON_MARKS, opened: str = ""
) -> Parsed:
    """Never raises. A call inside the model's thinking is not a call, even if the thinking never closes."""
    start = skip_thinking(opened + text, "{" if form == "llama3" else _OPEN, marks) - len(opened)
    content, answer = text[:start], text[start:]
    calls = []
    try:
        if form == "llama3":
            bare = answer.strip().removeprefix(_PYTHON_TAG).strip()
            looks_like_call = bare.startswith("{") and '"name"' in bare and re.search('"(parameters|arguments)"', bare)
            if not looks_like_call and _PYTHON_TAG not in answer:
                return Parsed(text)
            return Parsed(content, [_json_call(bare)])
        while (at := answer.find(_OPEN, skip_thinking(answer, _OPEN, marks))) >= 0:
            content, answer = content + answer[:at], answer[at + len(_OPEN) :]
            call, answer = _xml_call(answer, schemas) if form == "xml" else _hermes_call(answer)
            calls.append(call)
        return Parsed((content + answer).rstrip(), calls) if calls else Parsed(text)
    except (ValueError, RecursionError) as error:
        return Parsed(text, problem=f"The tool call is malformed: {error}")


def _json_call(text: str) -> tuple[str, dict[str, Any]]:
    call = read_json(text)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError('expected one JSON object with a "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = read_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be a JSON object")
    return call["name"], arguments


def _hermes_call(text: str) -> tuple[tuple[str, dict[str, Any]], str]:
    text = text.lstrip()
    _, length = json.JSONDecoder().raw_decode(text)  # the closing tag may also stand inside a string
    rest = text[length:].lstrip()
    if rest and not rest.startswith(_CLOSE):
        raise ValueError(f"expected {_CLOSE} after the JSON object")
    return _json_call(text[:length]), rest.removeprefix(_CLOSE)


def _xml_call(text: str, schemas: Schemas) -> tuple[tuple[str, dict[str, Any]], str]:
    body, _, rest = text.partition(_CLOSE)
    function = re.fullmatch(r"<function=([^>]+)>(.*)</function>", body.strip(), re.S)
    if not function:
        raise ValueError("expected <function=name>...</function>")
    schema: dict[str, Any] = next(
        (entry["function"] for entry in schemas if entry["function"]["name"] == function[1]), {}
    )
    *parts, last = function[2].split("</parameter>")
    arguments = {}
    for part in parts + ([last] if last.strip() else []):
        parameter = re.fullmatch(r"<parameter=([^>]+)>\n?(.*?)\n?", part.lstrip(), re.S)
        if not parameter:
            raise ValueError("expected <parameter=name>value</parameter>")
        name, value = parameter.groups()
        with suppress(ValueError, KeyError, TypeError):  # this form has no quotes, so the schema says what is text
            if schema["parameters"]["properties"][name]["type"] != "string":
                value = read_json(value.lower() if value in ("True", "False") else value)
        arguments[name] = value
    return (function[1], arguments), rest


class BuiltinToolFormat:
    """Knows three forms of call. A model whose template writes another, or none, is asked for the Hermes form."""

    def __init__(self, render: Callable[..., str], thinking_marks: Mapping[str, str]) -> None:
        """`render` is `ChatFormat.render`."""
        self._thinking_marks = thinking_marks
        self._render = render
        native = self._native_form()
        self.native = native is not None
        self.form: Form = native or "hermes"

    def render(self, messages: list[Message], schemas: Schemas, **options: Any) -> str:
        if self.native:
            return self._render(messages, schemas, **options)
        messages = [_as_text(message) for message in messages]
        if schemas:
            lines = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
            role = messages[0]["role"]  # not every template has a system role
            parts = [messages[0]["content"], _INSTRUCTIONS.format(schemas=lines)]
            messages[0] = {"role": role, "content": "\n\n".join(parts if role == "system" else parts[::-1])}
        return self._render(messages, **options)

    def parse(self, reply: str, schemas: Schemas, prompt: str, opened: str) -> Parsed:
        return parse_calls(reply, self.form, schemas, self._thinking_marks, opened)

    def certain_content(self, text: str) -> str:
        if self.form == "llama3":
            return "" if "{" in text or _PYTHON_TAG in text or not text.strip() else text.rstrip()
        return before_any(text, [_OPEN]).rstrip()

    def _native_form(self) -> Form | None:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        schema = {"type": "function", "function": {"name": "probe", "description": "SCHEMA", "parameters": parameters}}
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"x": "VALUE"}}}
        turns: list[Message] = [
            {"role": "user", "content": "QUESTION"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            text = self._render(turns, [schema], reply=False)
        except Exception:  # a template may raise anything for a conversation that it does not support
            return None
        reply = text.partition("QUESTION")[2]
        patterns: dict[Form, str] = {
            "xml": r"<tool_call>\s*<function=probe>",
            "hermes": r'<tool_call>\s*\{"name": ?"probe"',
            "llama3": r'\{"name": "probe", "parameters"',
        }
        return next((form for form, found in patterns.items() if "SCHEMA" in text and re.search(found, reply)), None)


def before_any(text: str, markers: list[str]) -> str:
    """`text` up to the first marker, or up to an ending that could grow into one."""
    cuts = [at for marker in markers if (at := text.find(marker)) >= 0]
    cuts += [len(text) - n for marker in markers for n in range(1, len(marker)) if text.endswith(marker[:n])]
    return text[: min(cuts, default=len(text))]


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or []]
    if not calls:
        return message
    return {"role": "assistant", "content": (message["content"] or "") + "".join(_OPEN + c + _CLOSE for c in calls)}
