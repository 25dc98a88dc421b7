"""The forms in which model families write tool calls.

Each is a field of one of transformers' response templates, so its patterns are for the `regex` package, in which a dot
also matches a newline.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from baton.models.text.tool_calls.literals import GEMMA_QUOTE, gemma_object, json_objects, python_calls

Call = tuple[str, dict[str, Any]]  # a tool's name, and the arguments
STRAY = ""  # the key under which text that is no parameter is reported
PASS_OVER = "(*SKIP)(*FAIL)|"  # after a pattern: nothing is looked for inside what it matches

_json = partial(json.dumps, ensure_ascii=False)
# A string that is cut off must match too, or each escaped quote in it would start a new search to the reply's end.
_OUTSIDE_STRINGS = r'"(?:[^"\\]|\\.)*+"?' + PASS_OVER
_OUTSIDE_PYTHON_STRINGS = _OUTSIDE_STRINGS + _OUTSIDE_STRINGS.replace('"', "'")
_NAME = r"(?P<name>[^\s<>\[\]{}]++)"


@dataclass(frozen=True, kw_only=True)
class Form:
    """One family's way of writing calls: how to find them in a reply, how to read them, and how to write them."""

    opens: str  # where a call or a list of calls begins. It may capture `name` and `id`.
    closes: str | None = None  # without one, the reply's end closes it
    parameters: str | None = None  # for arguments in tags: a pattern that captures `key` and `value`
    decode: Callable[[str], Any] | None = None  # for arguments that are neither in tags nor JSON
    write: Callable[[list[Call]], str]
    marks: list[str] = field(default_factory=list)  # text that is only ever part of a call
    hint: str | None = None  # text that begins a call, but may also be ordinary text
    written: str  # a pattern for what a template of this form makes of a call to `probe`
    clue: str = "(?!)"  # a pattern in the source of a template that has this form, but cannot write a call
    stop: str | None = None  # the token that ends a turn with calls, where it is not the usual one

    @property
    def beginnings(self) -> list[str]:
        """A reply with none of these has no call."""
        return [*self.marks, self.hint] if self.hint else self.marks

    def response_field(self) -> dict[str, Any]:
        """Each region is parsed into its `content` and what `opens` captured."""
        captured = ["content", *re.findall(r"\(\?P<(\w+)>", self.opens)]
        region = {"open_pattern": self.opens, "repeats": True, "transform": {name: f"{{{name}}}" for name in captured}}
        if self.closes:
            region["close_pattern"] = self.closes
        if self.parameters:  # by itself, the parser would pass over a broken parameter in silence
            tags = rf"{self.parameters}|(?P<key>{STRAY})(?P<value>\S.*)"
            return region | {"content": "xml-inline", "content_args": {"tag_pattern": tags}}
        return region | {"content": "text" if self.decode else "json"}


def _each(layout: str, spell: Callable[[Any], str] = _json, gap: str = "") -> Callable[[list[Call]], str]:
    """Writes every call as `layout`, with NAME and ARGUMENTS filled in."""
    before, between, after = re.split("NAME|ARGUMENTS", layout)
    return lambda calls: gap.join(before + name + between + spell(arguments) + after for name, arguments in calls)


def _within(opening: str, write: Callable[[list[Call]], str], closing: str) -> Callable[[list[Call]], str]:
    return lambda calls: opening + write(calls) + closing


def _tags(layout: str) -> Callable[[dict[str, Any]], str]:
    return lambda arguments: "".join(
        layout.format(key, value if isinstance(value, str) else _json(value)) for key, value in arguments.items()
    )


def _keywords(spell: Callable[[Any], str]) -> Callable[[dict[str, Any]], str]:
    return lambda arguments: ", ".join(f"{key}={spell(value)}" for key, value in arguments.items())


def _gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _json(value)


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_objects = _each(_OBJECT, gap=", ")
_END_OF_FUNCTION = r"</function>\s*(?:</tool_call>|\Z)"
_HARMONY_HEADER = r"(?:[\w\s.]|<\|channel\|>|<\|constrain\|>)*"
_CALLS, _CALL, _SEP, _END_CALL, _END_CALLS = (
    f"<\N{FULLWIDTH VERTICAL LINE}tool▁{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
_DEEPSEEK_CALL = rf"(?:{_CALLS}\s*)?{_CALL}"
_DEEPSEEK_END = rf"{_END_CALL}\s*(?:{_END_CALLS})?"

# Where two would fit a template, the first is chosen.
FORMS = {
    "xml": Form(
        opens=rf"<tool_call>\s*<function=(?P<name>[^>]+)>(?=.*?{_END_OF_FUNCTION})",
        closes=_END_OF_FUNCTION,
        parameters=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)",
        write=_each(
            "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
            _tags("<parameter={}>\n{}\n</parameter>\n"),
            gap="\n",
        ),
        marks=["<tool_call>"],
        written=r"<tool_call>\s*<function=probe>",
    ),
    "hermes": Form(
        opens="<tool_call>",
        closes=_OUTSIDE_STRINGS + "</tool_call>",
        write=_each(f"<tool_call>{_OBJECT}</tool_call>"),
        marks=["<tool_call>"],
        written=r'<tool_call>\s*\{"name": ?"probe"',
        clue=r"xml_tools",
    ),
    "llama3": Form(
        opens=r'<\|python_tag\|>|\A\s*(?=\{(?=.*?"name")(?=.*?"(?:parameters|arguments)"))',
        decode=json_objects,
        write=_each('{"name": "NAME", "parameters": ARGUMENTS}', gap="; "),
        marks=["<|python_tag|>"],
        hint="{",
        written=r'\{"name": "probe", "parameters"',
    ),
    "harmony": Form(
        opens=rf"(?:\A|<\|start\|>|(?=<\|channel\|>)){_HARMONY_HEADER}?(?<!\w)to=(?:functions\.)?{_NAME}"
        r"(?:.*?<\|message\|>)?",
        closes=r"<\|end\|>|<\|call\|>",
        write=_each(
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
            gap="<|end|><|start|>assistant",
        ),
        hint="to=",
        written=r"to=functions\.probe",
        stop="<|call|>",
    ),
    "glm": Form(
        opens=rf"<tool_call>\s*{_NAME}(?=.*?</tool_call>)",
        closes=f"<arg_value>.*?</arg_value>{PASS_OVER}</tool_call>",
        parameters=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        write=_each(
            "<tool_call>NAME\nARGUMENTS</tool_call>",
            _tags("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"),
            gap="\n",
        ),
        marks=["<tool_call>"],
        written=r"<tool_call>probe\s*<arg_key>",
        stop="<|observation|>",
    ),
    "gemma4": Form(
        opens=rf"<\|tool_call>call:{_NAME}",
        closes=rf"{re.escape(GEMMA_QUOTE)}.*?{re.escape(GEMMA_QUOTE)}{PASS_OVER}<tool_call\|>",
        decode=gemma_object,
        write=_each("<|tool_call>call:NAMEARGUMENTS<tool_call|>", _gemma),
        marks=["<|tool_call>"],
        written=r"<\|tool_call>call:probe",
        stop="<|tool_response>",
    ),
    "deepseek_v3": Form(
        opens=rf"{_DEEPSEEK_CALL}function{_SEP}{_NAME}\s*```(?:json)?",
        closes=rf"{_OUTSIDE_STRINGS}```\s*{_DEEPSEEK_END}",
        write=_within(
            _CALLS, _each(f"{_CALL}function{_SEP}NAME\n```json\nARGUMENTS\n```{_END_CALL}", gap="\n"), _END_CALLS
        ),
        marks=[_CALLS, _CALL],
        written=f"{_CALLS}{_CALL}function{_SEP}probe",
        clue=f"{_SEP}.*```json",
    ),
    "deepseek_v31": Form(
        opens=_DEEPSEEK_CALL + _NAME + _SEP,
        closes=_OUTSIDE_STRINGS + _DEEPSEEK_END,
        write=_within(_CALLS, _each(f"{_CALL}NAME{_SEP}ARGUMENTS{_END_CALL}"), _END_CALLS),
        marks=[_CALLS, _CALL],
        written=f"{_CALLS}{_CALL}probe{_SEP}",
    ),
    "mistral": Form(
        opens=rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]",
        closes=_OUTSIDE_STRINGS + r"(?=\[TOOL_CALLS\])",
        write=_each("[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
        marks=["[TOOL_CALLS]"],
        written=r"\[TOOL_CALLS\]\s*probe",
    ),
    "mistral_list": Form(
        opens=r"\[TOOL_CALLS\]",
        closes=_OUTSIDE_STRINGS + r"(?=\[TOOL_CALLS\])",
        write=_within("[TOOL_CALLS][", _objects, "]"),
        marks=["[TOOL_CALLS]"],
        written=r'\[TOOL_CALLS\]\s*\[\{"name": ?"probe"',
    ),
    "lfm2": Form(
        opens=r"<\|tool_call_start\|>",
        closes=_OUTSIDE_PYTHON_STRINGS + r"<\|tool_call_end\|>",
        decode=python_calls,
        write=_within("<|tool_call_start|>[", _each("NAME(ARGUMENTS)", _keywords(repr), ", "), "]<|tool_call_end|>"),
        marks=["<|tool_call_start|>"],
        written=r"<\|tool_call_start\|>\[probe\(",
        clue=r"List of tools: (<\|tool_list_start\|>)?\[",
    ),
    "olmo3": Form(
        opens="<function_calls>",
        closes=_OUTSIDE_PYTHON_STRINGS + "</function_calls>",
        decode=python_calls,
        write=_within("<function_calls>", _each("NAME(ARGUMENTS)", _keywords(_json), "\n"), "</function_calls>"),
        marks=["<function_calls>"],
        written=r"<function_calls>probe\(",
        clue="<functions>.*<function_calls>",
    ),
    "phi4": Form(
        opens=r"<\|tool_call\|>",
        closes=_OUTSIDE_STRINGS + r"<\|/tool_call\|>",
        write=_within("<|tool_call|>[", _objects, "]<|/tool_call|>"),
        marks=["<|tool_call|>"],
        written=r'<\|tool_call\|>\[\{"name": ?"probe".*?<\|/tool_call\|>',
        clue=r"<\|tool\|>.*<\|/tool\|>",
    ),
    "granite": Form(
        opens=r"<\|tool_call\|>",
        write=_within("<|tool_call|>[", _objects, "]"),
        marks=["<|tool_call|>"],
        written=r'<\|tool_call\|>\[\{"name": ?"probe"',
        clue=r"<\|tool_call\|>.*<\|start_of_role\|>",
    ),
}
