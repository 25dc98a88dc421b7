"""Finds out what a chat template does with tools, by giving it small conversations."""

import json
import re
from collections.abc import Callable
from typing import Any

from baton.models.text.messages import Schemas
from baton.models.text.thinking import REASONING_KEYS
from baton.models.text.tool_calls.forms import FORMS
from baton.models.text.tool_calls.history import with_arguments_as_text
from baton.types import Message

Request = tuple[list[Message], dict[str, Any]]  # messages, and the other arguments of `ChatFormat.render`
Listing = Callable[[list[Message], Schemas], Request]  # gives a template the tools

_SYSTEM_PROMPT = "You are a helpful assistant that can call functions."
_QUESTION = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "ANSWER"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_WITH_REFERENCE = _PARAMETERS | {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"title": "TARGET"}}}
_REASONING = dict.fromkeys(REASONING_KEYS, "THOUGHT")


def as_argument(name: str) -> Listing:
    return lambda messages, schemas: (messages, {name: schemas})


def _in_system_message(key: str, entry: Callable[[dict[str, Any]], Any]) -> Listing:
    def listing(messages: list[Message], schemas: Schemas) -> Request:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": _SYSTEM_PROMPT}, *messages]
        tools = json.dumps([entry(schema) for schema in schemas], ensure_ascii=False)
        return [messages[0] | {key: tools}, *messages[1:]], {}

    return listing


_LISTINGS = [
    as_argument("tools"),
    as_argument("xml_tools"),  # SmolLM3
    _in_system_message("tools", lambda schema: schema["function"]),  # Phi-4-mini
    _in_system_message("functions", lambda schema: schema),  # OLMo 3 Think
]


class TemplateProbe:
    """What one template can render. `render` is `ChatFormat.render`, and `source` is the template's text.

    Attributes:
        listing: how it takes the tools, if it does.
        rewrites_schemas: it shows them in a notation of its own, which follows no references.
        form: the name of its form of call, if Baton knows that.
        writes_form: it can write a message's `tool_calls` in that form.
        arguments_as_text: it takes a call's arguments only as JSON text.
        result_role: the role under which it shows a result that follows no `tool_calls`, if it has one.
    """

    def __init__(self, render: Callable[..., str], source: str) -> None:
        self._render = render
        self.listing = next((way for way in _LISTINGS if "SCHEMA" in self._listed(way, _PARAMETERS)), None)
        self.rewrites_schemas = self.listing is not None and "TARGET" not in self._listed(self.listing, _WITH_REFERENCE)
        self.arguments_as_text = "VALUE" not in self._text(_round("VALUE"))

        # Twice, because DeepSeek-R1's template writes only the first turn's calls properly.
        twice = self._with_calls([*_round("VALUE"), *_round("OTHER")])
        written = [name for name, form in FORMS.items() if len(re.findall(form.written, twice)) > 1]
        hinted = [name for name, form in FORMS.items() if re.search(form.clue, source, re.S)]
        self.form = next(iter(written + hinted), None)
        self.writes_form = bool(written)

        writes_calls = "VALUE" in twice
        self.one_call_a_message = writes_calls and "OTHER" not in self._with_calls(_round("VALUE", "OTHER"))
        self.needs_portable_ids = writes_calls and not self._with_calls(_round("VALUE", id_prefix="a_longer_id"))
        call, result = _round("VALUE")
        with_remark = self._with_calls([call | _REASONING | {"content": "REMARK"}, result])
        self.has_text_before_calls = "REMARK" in with_remark.partition("VALUE")[0]
        thoughts = self._with_calls([call | _REASONING, result]) + self._text([_ANSWER | _REASONING], reply=False)
        self.reads_reasoning = "THOUGHT" in thoughts
        self.takes_empty_reply = bool(self._text([_ANSWER | {"content": ""}, _QUESTION]))
        roles = ["tool", "environment"] if "environment" in source else ["tool"]  # some templates echo any role
        self.result_role = next((role for role in roles if self._shows_results_as(role)), None)

    def _shows_results_as(self, role: str) -> bool:
        result = {"role": role, "content": "RESULT"}
        return self._text([_ANSWER, result, result, _ANSWER, result]).count("RESULT") >= 3

    def _with_calls(self, following: list[Message]) -> str:
        return self._text(list(map(with_arguments_as_text, following)) if self.arguments_as_text else following)

    def _listed(self, listing: Listing, parameters: dict[str, Any]) -> str:
        messages, options = listing([_QUESTION], [_schema(parameters)])
        return self._try(messages, **options)

    def _text(self, following: list[Message], reply: bool = True) -> str:
        """What comes after the question."""
        return self._try([_QUESTION, *following], tools=[_schema(_PARAMETERS)], reply=reply).partition("QUESTION")[2]

    def _try(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._render(messages, **options)
        except Exception:  # a template may raise anything for a conversation that it does not support
            return ""


def _round(*values: str, id_prefix: str = "abcdefgh") -> list[Message]:
    """A reply with a call for each value, and their results."""
    calls = []
    results: list[Message] = []
    for i, value in enumerate(values):
        function = {"name": "probe", "arguments": {"x": value}}
        calls.append({"id": f"{id_prefix}{i}", "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": f"{id_prefix}{i}", "name": "probe", "content": "RESULT"})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _schema(parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "probe", "description": "SCHEMA", "parameters": parameters}}
