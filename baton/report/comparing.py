"""The config keys in which two runs differ."""

import json
from dataclasses import MISSING
from typing import Any

from baton.config.load import config_keys
from baton.config.save import flatten
from baton.report.reading import SavedRun


def config_differences(run: SavedRun, other: SavedRun) -> list[tuple[str, str, str]]:
    """Each key with its two values. A key that one run is too old to have counts as having its default there."""
    first, second = flatten(run.config), flatten(other.config)
    defaults = _defaults()
    keys = list(first | second)
    sections = {key[:place] for key in keys for place, character in enumerate(key) if character == "."}
    differences = []
    for key in keys:
        values = [config.get(key, MISSING) for config in (first, second)]
        if key in sections:  # in one run only, whose entries there have rows of their own
            values = [value or MISSING for value in values]
        else:
            values = [defaults.get(key, MISSING) if value is MISSING else value for value in values]
        if values[0] != values[1] and key != "output_dir":
            differences.append((key, _shown(values[0]), _shown(values[1])))
    return differences


def _defaults() -> dict[str, Any]:
    return {
        key: field.default if field.default_factory is MISSING else field.default_factory()
        for key, field in config_keys()
        if field.default is not MISSING or field.default_factory in (list, dict)
    }


def _shown(value: Any) -> str:
    return "not set" if value is MISSING else json.dumps(value, ensure_ascii=False, default=str)
