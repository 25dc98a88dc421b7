"""The result of planning: the settings that the actors get on top of the user's config, and what to tell the user."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from baton.config.schema import Config

GIB = 2**30
Settings = dict[str, Any]  # by dotted key, such as `train.offload`


@dataclass
class MemoryPlan:
    """It belongs to one placement, and is never saved, so a run that resumes on other cards is planned again."""

    settings: Settings = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why the run does not fit

    def apply(self, config: Config) -> Config:
        return with_settings(config, self.settings)


def with_settings(config: Config, settings: Settings) -> Config:
    for key, value in settings.items():
        config = _replaced(config, key, value)
    return config


def _replaced(section: Any, key: str, value: Any) -> Any:
    if isinstance(section, dict):  # there, null stands for a key that is left out
        others = {name: old for name, old in section.items() if name != key}
        return others if value is None else others | {key: value}
    name, _, rest = key.partition(".")
    return replace(section, **{name: _replaced(getattr(section, name), rest, value) if rest else value})


def as_overrides(settings: Settings) -> str:
    """As they would be typed on the command line."""
    return " ".join(f"{key}={'null' if value is None else str(value).lower()}" for key, value in settings.items())


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"
