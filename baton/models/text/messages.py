"""Conversations and tool schemas as data sets store them, put into the one form that chat templates take."""

import ast
import json
import re
from typing import Any

from baton.types import Message

Schemas = list[dict[str, Any]]  # tools, as OpenAI describes them

TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value|tool_calls|function_call)\1\s*:""")


class BadRow(ValueError):
    """The message names what is wrong with a row, but not the row."""


def looks_like_messages(text: str) -> bool:
    return _LIST_OF_MESSAGES.match(text) is not None


def parse_cell(text: str, what: str) -> Any:
    """A list or an object that was saved as text: JSON, or Python's own spelling, which pandas writes to CSV."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise BadRow(f"{what} is not valid JSON, or a valid Python list. Save the data as JSONL or Parquet.")


def is_content_parts(value: Any) -> bool:
    def is_part(part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        if part.get("type") in TEXT_PARTS:
            return isinstance(part.get("text"), str) and part.keys() <= {"type", "text", "annotations", "meta", "_meta"}
        return part.get("type") in _OTHER_PARTS and part["type"].removeprefix("input_") in part

    return isinstance(value, list) and bool(value) and all(map(is_part, value))


def text_of_parts(parts: list[Any], gap: str) -> str:
    for part in parts:
        if not isinstance(part, dict) or part.get("type") not in TEXT_PARTS or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise BadRow(
                f'content must be text, or parts such as {{"type": "text", "text": ...}}. One is {kind!r:.40}.'
            )
    return gap.join(part["text"] for part in parts)


def as_message(stored: Any) -> Message:
    """Converts a message in OpenAI's form, old or new, or in ShareGPT's."""
    if not isinstance(stored, dict):
        raise BadRow("each message must be an object with a role and a content.")
    message = {name: value for name, value in stored.items() if value is not None}  # see _without_nulls
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        message["content"] = message.pop("value", None)
    if not isinstance(role := message.get("role"), str):
        raise BadRow("each message must be an object with a role and a content.")
    message["role"] = _ROLES.get(role.strip().lower(), role)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        calls = message.pop("content", None)
    if calls := _as_list(calls, "a message's tool_calls"):
        message["tool_calls"] = [_as_call(call) for call in calls]
    if message.get("content") is None and not calls:
        others = [name for name, value in message.items() if name != "role" and value]
        hint = f" It has: {', '.join(map(str, others))}." if others else ""
        raise BadRow(f"a {role!r:.40} message has no content.{hint}")
    return message | {"content": _as_content(message.get("content"), message["role"])}


def as_schemas(stored: Any) -> list[dict[str, Any]] | None:
    """A `tools` cell as OpenAI's schemas. None if it holds something else, such as names."""
    if isinstance(stored, str) and stored.strip() and not re.match(r"\s*(\[\s*)?\{|\s*\[\s*\]", stored):
        return None
    schemas = []
    for tool in _as_list(stored, "the column 'tools'"):
        if isinstance(tool, str) and tool.lstrip().startswith("{"):
            tool = parse_cell(tool, "a tool's schema")
        function = _without_nulls(tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return None
        if function.get("type") == "function":
            del function["type"]
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        if isinstance(function.get("parameters"), str):
            function["parameters"] = parse_cell(function["parameters"], "a tool's parameters")
        schemas.append({"type": "function", "function": function})
    return schemas


def _as_list(stored: Any, what: str) -> list[Any]:
    if isinstance(stored, str):
        stored = parse_cell(stored, what) if stored.strip() else None
    if stored is None:
        return []
    return stored if isinstance(stored, list) else [stored]


def _as_content(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    is_parts = isinstance(content, list) and any(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and not (is_parts and is_content_parts(_without_nulls(content))):
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        return text_of_parts(content, gap="\n")
    if isinstance(content, int | float):
        return str(content)
    raise BadRow("a message's content must be text.")


def _as_call(stored: Any) -> dict[str, Any]:
    """Parses arguments that are stored as text, which a template would otherwise encode as JSON a second time."""
    function = (stored.get("function") or stored) if isinstance(stored, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("each tool call must be an object with a name and arguments.")
    given = function.get("arguments") or function.get("parameters") or {}
    arguments = parse_cell(given, "a tool call's arguments") if isinstance(given, str) else _without_nulls(given)
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments must be an object.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return ({"id": stored["id"]} if stored.get("id") else {}) | call


def _without_nulls(value: Any) -> Any:
    """Arrow fills the keys that only other rows have with nulls, which templates take for present."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
