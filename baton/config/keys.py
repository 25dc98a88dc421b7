"""How a config key is declared."""

from dataclasses import field
from typing import Any


def key(default: Any, meaning: str, **limits: Any) -> Any:
    """A dataclass field with its line for docs/config.md and pydantic's limits. A callable `default` is a factory."""
    metadata = {"description": meaning, **limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)
