"""Looking through the references and unions in a tool's JSON schema."""

import json
from typing import Any

from baton.models.text.messages import Schemas
from baton.models.text.tool_calls.literals import python_value
from baton.support.strict_json import read_json

_UNIONS = ("anyOf", "oneOf", "allOf")
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_NODES = 10_000  # references that use each other can expand exponentially


def typed(arguments: dict[str, str], tool: str, schemas: Schemas) -> dict[str, Any]:
    """For a form that has no quotes, where only the schema can tell the number 7 from the text 7."""
    function: dict[str, Any] = next((entry["function"] for entry in schemas if entry["function"]["name"] == tool), {})
    types = parameter_types(function)
    return {name: _as_one_of(text, types.get(name, [])) for name, text in arguments.items()}


def parameter_types(function: dict[str, Any]) -> dict[str, list[str]]:
    """The JSON types that each of a tool's parameters may have."""
    root = _mapping(function.get("parameters"))
    properties = _mapping(_resolved(root, root).get("properties"))
    return {name: _types(schema, root) for name, schema in properties.items()}


def simplified(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema for a template that rewrites it in a notation of its own, and knows only the basic keywords."""
    function = schema["function"]
    root = _mapping(function.get("parameters"))
    nodes = 0

    def simplify(node: Any, inside: tuple[Any, ...]) -> dict[str, Any]:
        nonlocal nodes
        nodes += 1
        node = dict(_mapping(node))
        types = _types(node, root)
        others = [name for name in types if name != "null"]
        choices = [choice for key in _UNIONS for choice in _list(node.pop(key, None)) if choice != {"type": "null"}]
        if len(choices) == 1:
            node = _mapping(choices[0]) | node
        if (reference := node.get("$ref")) and reference not in inside and nodes < _MOST_NODES:
            node = _resolved(node, root)
            inside = (*inside, reference)
        if others:
            node["type"] = others[0] if len(others) == 1 else others
        if "null" in types:
            node["nullable"] = True
        if "enum" in node and not isinstance(node.get("default", ""), str):  # gpt-oss's template takes it for text
            node["default"] = json.dumps(node["default"])
        if "items" in node:
            node["items"] = simplify(node["items"], inside)
        if "properties" in node:
            node["properties"] = {name: simplify(part, inside) for name, part in _mapping(node["properties"]).items()}
        return {key: value for key, value in node.items() if key not in ("$ref", "$defs", "definitions")}

    parameters = {"type": "object", "properties": {}} | simplify(root, ())
    return schema | {
        "function": function | {"description": function.get("description") or "", "parameters": parameters}
    }


def _as_one_of(text: str, types: list[str]) -> Any:
    if not set(types) - {"string"}:
        return text
    try:
        value = read_json(json.dumps(python_value(text)))
    except (ValueError, RecursionError):
        return text
    found = _JSON_TYPES[type(value)]
    fits = found in types or (found == "integer" and "number" in types)
    return value if "string" not in types or (fits and found != "string") else text


def _types(schema: Any, root: dict[str, Any]) -> list[str]:
    found: list[Any] = []
    followed = set()
    pending = [schema]
    while pending:
        node = _mapping(pending.pop(0))
        declared = node.get("type")
        found += declared if isinstance(declared, list) else [declared]
        values = [node["const"]] if "const" in node else _list(node.get("enum"))
        found += [] if declared else [_JSON_TYPES.get(type(value)) for value in values]
        found += ["null"] if node.get("nullable") else []
        pending += [choice for key in _UNIONS for choice in _list(node.get(key))]
        if isinstance(reference := node.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            pending.append(_target(reference, root))
    return list(dict.fromkeys(name for name in found if isinstance(name, str)))


def _resolved(node: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    return _target(node["$ref"], root) | node if isinstance(node.get("$ref"), str) else node


def _target(reference: str, root: dict[str, Any]) -> dict[str, Any]:
    """What a pointer such as `#/$defs/Point` names. One that leads out of the schema, or nowhere, names nothing."""
    document, *path = reference.split("/")
    node = root if document == "#" else {}
    for key in path:
        node = _mapping(node.get(key.replace("~1", "/").replace("~0", "~")))
    return node


def _mapping(value: Any) -> dict[str, Any]:
    """A client or a data set may put anything in a schema."""
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
