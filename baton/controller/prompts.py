"""From rows to prompts."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from baton.config.schema import DataConfig
from baton.errors import nearest
from baton.types import Message, Prompt, TokenPrompt

if TYPE_CHECKING:
    from baton.controller.data import Row

_FIELD = re.compile(r"\{\{([^{}]*)\}\}|\{([^\W\d][\w -]*)\}")


class BadRow(ValueError):
    pass


def prompt_columns(config: DataConfig) -> list[str]:
    if config.prompt_template is None:
        return [config.prompt_column]
    return [match[2] for match in _FIELD.finditer(config.prompt_template) if match[2]]


def column(row: Row, name: str) -> Any:
    if name not in row:
        raise BadRow(f"there is no column '{name}'.{nearest(name, row)} The columns are: {', '.join(row)}.")
    if row[name] is None:
        raise BadRow(f"the column '{name}' is empty.")
    return row[name]


def make_prompt(row: Row, config: DataConfig) -> Prompt:
    """In a template `{name}` is a column and `{{name}}` is the text `{name}`. Other braces stay as they are."""
    if config.prompt_template is not None:
        return _FIELD.sub(lambda m: str(column(row, m[2])) if m[2] else m[0][1:-1], config.prompt_template)
    prompt = column(row, config.prompt_column)
    if isinstance(prompt, str) and re.match(r'\[\s*\{\s*"(role|content)"', prompt):  # messages in a CSV cell
        try:
            prompt = json.loads(prompt)
        except (ValueError, RecursionError):
            raise BadRow("the prompt looks like a list of messages, but is not valid JSON.") from None
    if isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt):
        return TokenPrompt.of(prompt)
    if isinstance(prompt, list):
        return [_message(message) for message in prompt]
    if not isinstance(prompt, str):
        raise BadRow(f"the column '{config.prompt_column}' must hold text or a list of messages or of token ids.")
    return prompt


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRow("each message must be an object with a role and a content.")
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "\n".join(str(part.get("text")) for part in content)
    if not isinstance(content, str):
        raise BadRow("a message's content must be text.")
    # Arrow fills the keys that only other messages have with nulls, which templates take for present.
    return {name: value for name, value in message.items() if value is not None} | {"content": content}
