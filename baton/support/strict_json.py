"""Reading JSON that a client or a model wrote, in bounded time and memory."""

import json
from typing import Any

import numpy as np
from pydantic_core import from_json

MAX_NESTING = 64
MAX_CONTAINERS = 100_000  # objects and lists
MAX_STRINGS = 400_000
_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]")


def read_json(text: str | bytes) -> Any:
    """Strict JSON, which can be written out again and tokenised. Raises ValueError."""
    data = text.encode() if isinstance(text, str) else text
    check_size(data)
    value = from_json(data, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    return value


def check_size(data: bytes) -> None:
    """Counts what parsing would build. Two bytes of JSON make a Python object of thirty times their size."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * MAX_STRINGS:
        raise ValueError(f"JSON may hold at most {MAX_STRINGS:,} strings")
    structure = b"".join(unescaped.split(b'"')[::2]).replace(b"{", b"[").replace(b"}", b"]")
    brackets = structure.translate(None, _ALL_BUT_BRACKETS)
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ValueError(f"JSON may hold at most {MAX_CONTAINERS:,} objects and lists")
    depths = np.where(np.frombuffer(brackets, np.uint8) == ord("["), 1, -1).cumsum()
    if depths.max(initial=0) > MAX_NESTING:
        raise ValueError(f"JSON may nest at most {MAX_NESTING} levels")
