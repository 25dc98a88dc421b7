"""The config keys in which two runs differ."""

import json
from dataclasses import MISSING, is_dataclass
from typing import Any

from baton.config.load import config_keys
from baton.config.save import flatten
from baton.report.reading import SavedRun


def config_differences(run: SavedRun, other: SavedRun) -> list[tuple[str, str, str]]:
    """Each key with its two values. A key that one run is too old to have counts as having its default there."""
    first, second = _leaves(run.config), _leaves(other.config)
    keys = list(first | second)
    sections = {key[:place] for key in keys for place, character in enumerate(key) if character == "."}
    # A key that is a value in one run and a section in the other is not missing there: its entries have rows.
    defaults = {key: value for key, value in _defaults().items() if key not in sections}
    differences = []
    for key in keys:
        values = [config.get(key, defaults.get(key, MISSING)) for config in (first, second)]
        if values[0] != values[1] and key != "output_dir":
            differences.append((key, _shown(values[0]), _shown(values[1])))
    return differences


def _leaves(tree: dict[str, Any]) -> dict[str, Any]:
    """An empty list or section is the same as one that is left out."""
    return {key: value for key, value in flatten(tree).items() if value not in ([], {})}


def _defaults() -> dict[str, Any]:
    defaults = {
        key: field.default if field.default_factory is MISSING else field.default_factory()
        for key, field in config_keys()
    }
    return _leaves({key: value for key, value in defaults.items() if value is not MISSING and not is_dataclass(value)})


def _shown(value: Any) -> str:
    return "not set" if value is MISSING else json.dumps(value, ensure_ascii=False, default=str)
