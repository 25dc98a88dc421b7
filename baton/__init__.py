"""Baton trains language models with reinforcement learning.

The names in `__all__`, the command line, the config keys and the run folder are public. Every submodule is private.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from baton.errors import BatonError, ConfigError
from baton.types import TrainResult

__all__ = ["BatonError", "ConfigError", "TrainResult", "train"]


def train(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> TrainResult:
    """Train, or resume the run in `output_dir`.

    `config` is a YAML file or a mapping of the same shape, in which functions and classes may stand for their names.
    `overrides` are `key=value` strings. Raises ConfigError for a bad config or bad data, BatonError for a failed run
    and KeyboardInterrupt, after saving, when interrupted. Under a launcher, every process but the first ends in
    SystemExit.
    """
    from baton.commands import run_command
    from baton.config.load import load_config

    return run_command("train", load_config(config, overrides))
