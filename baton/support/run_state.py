"""Reading `run.json`, which marks a folder as a run and holds its state."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from baton.errors import ConfigError

FORMAT = 1


def read_run_state(folder: Path) -> dict[str, Any] | None:
    """None if the folder is not a run. An OSError is left to the caller, for whom it may be a passing outage."""
    file = folder / "run.json"
    try:
        state = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        raise ConfigError(f"{file} is damaged.") from None
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ConfigError(f"{folder} was not written by this version of Baton. Upgrade Baton.")
    return state
