"""How a config key is declared."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

Code = str | Callable[..., Any]  # file.py:name or module:name; from Python, also the object itself


def key(default: Any, meaning: str, **limits: Any) -> Any:
    metadata = {"description": meaning, **limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)
