"""From a row to what the model is asked."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from baton.config.schema import DataConfig
from baton.errors import nearest
from baton.models.text.messages import BadRow, as_message, as_schemas, looks_like_messages, parse_cell
from baton.types import Message, Prompt, Row, TokenPrompt

TOOLS = "tools"  # the column with a row's own schemas
TASK = "task"  # the column with which a row of a mixture names its task
_FIELD = re.compile(r"\{\{([^{}]*)\}\}|\{([^\W\d][\w -]*)\}")


@dataclass
class Example:
    prompt: Prompt
    columns: Row  # the row, with `reference` and `answer` if it has a reference reply and no such columns
    tools: list[dict[str, Any]] = field(default_factory=list)
    reference: list[Message] = field(default_factory=list)  # the assistant's messages that ended the conversation


def make_example(row: Row, config: DataConfig) -> Example:
    """A conversation's last reply is the answer, so it goes to the rewards and not to the model."""
    example = Example(make_prompt(row, config), row, as_schemas(row.get(TOOLS)) or [])
    while isinstance(example.prompt, list) and example.prompt and example.prompt[-1]["role"] == "assistant":
        example.reference.insert(0, example.prompt.pop())
    if example.reference:
        reply = example.reference[-1]
        answer = [call["function"] for call in reply["tool_calls"]] if "tool_calls" in reply else reply["content"]
        example.columns = row | {name: answer for name in ("reference", "answer") if name not in row}
    return example


def with_task(row: Row, task: str | None) -> Row:
    """A row of a mixture has its task's name as a column, unless its data has a column of that name."""
    return row if task is None or TASK in row else row | {TASK: task}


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
        return _FIELD.sub(lambda m: _field_text(row, m[2]) if m[2] else m[0][1:-1], config.prompt_template)
    prompt = column(row, config.prompt_column)
    if isinstance(prompt, str) and looks_like_messages(prompt):
        prompt = parse_cell(prompt, "the prompt looks like a list of messages, but")
    if isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt):
        return TokenPrompt.of(prompt)
    if isinstance(prompt, list):
        return [as_message(message) for message in prompt]
    if not isinstance(prompt, str):
        raise BadRow(f"the column '{config.prompt_column}' must hold text or a list of messages or of token ids.")
    return prompt


def _field_text(row: Row, name: str) -> str:
    value = column(row, name)
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        raise BadRow(
            f"the column '{name}' holds messages, which data.prompt_template would paste in as Python text. "
            f"Use data.prompt_column: {name} instead."
        )
    return str(value)
