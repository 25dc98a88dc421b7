"""Plain values as JSON. Decoding builds only the types named here, so the other side cannot choose their behaviour."""

import collections
import importlib
import sys
from collections.abc import Callable
from typing import Any

_SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}
_MAPPINGS: dict[str, Any] = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict, "dict": dict}
# Values that their text gives exactly: the module, and how the class reads the text. They are imported on first use.
_FROM_TEXT = {
    "Decimal": ("decimal", "__call__"),
    "Fraction": ("fractions", "__call__"),
    "complex": ("builtins", "__call__"),
    "datetime": ("datetime", "fromisoformat"),
    "date": ("datetime", "fromisoformat"),
    "time": ("datetime", "fromisoformat"),
}


def encode(value: Any, other: Callable[[Any], list[Any]]) -> Any:
    """A list in the result is a tag and its fields. `other` encodes what is not a plain value."""
    kind = type(value)
    if value is None or isinstance(value, bool | int | float | str):
        return other(value) if hasattr(kind, "__members__") else value  # an Enum's members are objects
    for name, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            items = [encode(item, other) for item in value]
            return ["namedtuple", list(kind._fields), items] if hasattr(kind, "_fields") else [name, items]
    for name, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            return [name, [[encode(key, other), encode(item, other)] for key, item in value.items()]]
    if isinstance(value, bytes | bytearray):
        return ["bytearray" if isinstance(value, bytearray) else "bytes", value.hex()]
    if kind is range:
        return ["range", value.start, value.stop, value.step]
    if kind.__name__ in _FROM_TEXT and kind.__module__ == _FROM_TEXT[kind.__name__][0]:
        return [kind.__name__, str(value)]
    if (kind.__module__, kind.__name__) == ("datetime", "timedelta"):
        return ["timedelta", value.days, value.seconds, value.microseconds]
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        return ["array", encode(value.ravel().tolist(), other), list(value.shape), value.dtype.str]
    if numpy and isinstance(value, numpy.generic):
        return encode(value.item(), other)
    return other(value)


def decode(data: Any, other: Callable[[list[Any]], Any]) -> Any:
    if isinstance(data, dict):
        raise ValueError("Not an encoded value.")
    if not isinstance(data, list):
        return data
    tag, *fields = data
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(item, other) for item in fields[0])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({decode(key, other): decode(item, other) for key, item in fields[0]})
    if tag in _FROM_TEXT:
        module, method = _FROM_TEXT[tag]
        kind = getattr(importlib.import_module(module), tag)
        return kind(str(fields[0])) if method == "__call__" else getattr(kind, method)(fields[0])
    match tag:
        case "namedtuple":  # its fields' names cannot start with an underscore
            return collections.namedtuple("namedtuple", fields[0], rename=True)(*decode(["list", fields[1]], other))
        case "bytes":
            return bytes.fromhex(fields[0])
        case "bytearray":
            return bytearray.fromhex(fields[0])
        case "range":
            return range(*fields)
        case "timedelta":
            return importlib.import_module("datetime").timedelta(*fields)
        case "array":
            return importlib.import_module("numpy").array(decode(fields[0], other), str(fields[2])).reshape(fields[1])
    return other(data)
