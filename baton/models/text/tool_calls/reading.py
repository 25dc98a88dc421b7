"""Finding the calls in a reply, with transformers' response parser."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import parse_response

from baton.models.text.messages import Schemas
from baton.models.text.thinking import COMMON_MARKS, skip_thinking
from baton.models.text.tool_calls.forms import FORMS, PASS_OVER, STRAY, Call, Form
from baton.models.text.tool_calls.schemas import typed
from baton.support.strict_json import read_json

PORTABLE_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's templates take no other id


@dataclass
class Parsed:
    """A reply, split into its text and its calls."""

    content: str
    calls: list[Call] = field(default_factory=list)
    problem: str | None = None  # why what looks like a call is not one; `content` is then the whole reply
    reasoning: dict[str, str] | None = None  # by message key, if the parser takes the thinking out of `content`
    ids: dict[int, str] = field(default_factory=dict)  # by a call's index: the id that the model itself gave it


def parse_calls(
    text: str, form_name: str, schemas: Schemas, marks: Mapping[str, str] = COMMON_MARKS, opened: str = ""
) -> Parsed:
    """Never raises. A call inside the model's thinking is not a call, even if the thinking never closes."""
    form = FORMS[form_name]
    start = max(skip_thinking(opened + text, form.beginnings, marks) - len(opened), 0)
    if not any(beginning in text[start:] for beginning in form.beginnings):
        return Parsed(text)
    try:
        message = parse_response(text[start:], _response_template(form, marks), prefix="")
        rest = "".join(message.get("content", []))
        answer = rest[skip_thinking(rest, form.marks, marks) :]
        if any(mark in answer for mark in form.marks):
            raise ValueError("it is unfinished, or a part of it is missing")
        found = [call for region in message.get("calls", []) for call in _calls_in(region, form, schemas)]
        calls = [checked_call(call) for call in found]
    except (ValueError, RecursionError) as error:
        return Parsed(text, problem=f"The tool call is malformed: {error.__cause__ or error}")
    if not calls:
        return Parsed(text)
    ids = {i: str(call["id"]) for i, call in enumerate(found) if PORTABLE_ID.fullmatch(str(call.get("id")))}
    return Parsed((text[:start] + rest).rstrip(), calls, ids=ids)


def checked_call(call: Any) -> Call:
    """Raises ValueError unless it is a name and arguments that can be written out as JSON again."""
    call = read_json(json.dumps(call, ensure_ascii=False))
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError('expected a JSON object with a "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = read_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be a JSON object")
    return call["name"], arguments


def _response_template(form: Form, marks: Mapping[str, str]) -> dict[str, Any]:
    calls = form.response_field()
    thinking = "|".join(rf"{re.escape(opening)}.*?(?:{re.escape(closing)}|\Z)" for opening, closing in marks.items())
    calls["open_pattern"] = f"(?:{thinking}){PASS_OVER}{form.opens}"
    content = {"repeats": True, "content_args": {"strip": False}}
    # The format demands an anchor in the prompt, but the parser is given only the reply.
    return {"start_anchor_pattern": r"\A", "fields": {"calls": calls, "content": content}}


def _calls_in(region: dict[str, Any], form: Form, schemas: Schemas) -> list[Any]:
    content = form.decode(region["content"]) if form.decode else region["content"]
    if form.parameters:
        if STRAY in content:
            raise ValueError(f"expected a parameter in its tags, not {content[STRAY]!r:.60}")
        content = typed(content, region["name"], schemas)
    if "name" in region:
        return [{"name": region["name"], "arguments": content, "id": region.get("id")}]
    return content if isinstance(content, list) and content else [content]
