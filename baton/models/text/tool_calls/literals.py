"""The notations for calls that transformers' content parsers do not read in full. Each raises ValueError."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

GEMMA_QUOTE = '<|"|>'
_PYTHON_TOKEN = re.compile(
    r"""(?P<string>(?P<quote>"{3}|'{3}|"|')(?:\\.|[^\\])*?(?:(?P=quote)|\\?\Z))"""
    r"|(?<![\w.-])(?P<name>[\w.-]+)(?=\s*[(=])"
    r"|\b(?P<constant>true|false|null)\b"
    r"|(?<=\))[\s;]+(?=[\w.-]+\()",  # between two calls with no comma
    re.S,
)
_CONSTANTS = {"true": "True", "false": "False", "null": "None"}


def json_objects(text: str) -> list[Any]:
    """JSON values, one after another, with space, commas or semicolons between them."""
    values = []
    rest = text.strip()
    while rest:
        value, length = json.JSONDecoder().raw_decode(rest)
        values.append(value)
        rest = rest[length:].lstrip(" \t\r\n,;")
    return values


def gemma_object(text: str) -> Any:
    """JSON with bare keys, and with strings that stand unescaped between quote tokens."""
    parts = text.split(GEMMA_QUOTE)
    if len(parts) % 2 == 0:
        raise ValueError("a string is not closed")
    for i, part in enumerate(parts):
        if i % 2:
            parts[i] = json.dumps(part)
        else:
            quoted = re.sub(r'(?<=[{,])([^{}\[\],:"]+):', lambda key: json.dumps(key[1].strip()) + ":", part)
            parts[i] = re.sub(r"\bNone\b(?=\s*[,\]}])", "null", quoted)
    return json.loads("".join(parts))


def python_calls(text: str) -> list[dict[str, Any]]:
    """Calls such as `f(a=1), g()`, in a list or one to a line. Nothing is evaluated."""
    text = text.strip()
    listed, names = _python_tree(text if text.startswith("[") else f"[{text}]")
    calls = []
    for call in listed.elts if isinstance(listed, ast.List) else [listed]:
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError("expected name(parameter=value, ...), with every parameter named")
        name = names.get(getattr(call.func, "id", ""))
        arguments = {names[str(keyword.arg)]: _constant(keyword.value) for keyword in call.keywords}
        calls.append({"name": name, "arguments": arguments})
    return calls


def python_value(text: str) -> Any:
    """A value in JSON's spelling or in Python's."""
    with suppress(ValueError):
        return json.loads(text)
    return _constant(_python_tree(text.strip())[0])


def _python_tree(text: str) -> tuple[ast.expr, dict[str, str]]:
    """The syntax tree, and the name that each placeholder in it stands for.

    A tool may be called `get-time` and a parameter `from`, which Python would not parse.
    """
    names: dict[str, str] = {}

    def respell(token: re.Match[str]) -> str:
        if token["name"]:
            placeholder = f"_{len(names)}"
            names[placeholder] = token["name"]
            return placeholder
        if string := token["string"]:
            with suppress(ValueError):  # JSON has escapes of its own
                return repr(json.loads(string))
            return string.replace("\n", "\\n")
        return _CONSTANTS.get(token["constant"], ",")

    try:
        return ast.parse(_PYTHON_TOKEN.sub(respell, text), mode="eval").body, names
    except (SyntaxError, MemoryError) as error:  # the second is the parser's answer to deep nesting
        raise ValueError(getattr(error, "msg", "it nests too deeply")) from None


def _constant(node: ast.expr) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(node)))
    except (ValueError, TypeError):
        raise ValueError("a value must be quoted text, a number, a boolean, None, a list or a dict") from None
