"""Baton trains language models with reinforcement learning.

The names in `__all__`, the command line, the config keys and the run folder are public. Every submodule is private.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from baton.errors import BatonError, ConfigError, RolledBack
from baton.types import TrainResult

if TYPE_CHECKING:
    from baton.controller.session import Session

__all__ = ["BatonError", "ConfigError", "RolledBack", "Session", "TrainResult", "train"]


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    step: "Callable[[Session], Any] | str | None" = None,
) -> TrainResult:
    """Train, or resume the run in `output_dir`.

    `config` is a YAML file or a mapping of the same shape, in which functions and classes may stand for their names.
    `overrides` are `key=value` strings. `step` is your own step function, which is called with a `Session` once for
    each step. Raises ConfigError for a bad config or bad data, BatonError for a failed run and KeyboardInterrupt, after
    saving, when interrupted. Under a launcher, every process but the first ends in SystemExit.
    """
    from baton.commands import run_command
    from baton.config.load import load_config

    extra = None if step is None else {"train": {"step": step}}
    return run_command("train", load_config(config, overrides, extra=extra))


def __getattr__(name: str) -> Any:
    """`Session` is imported when it is first used, so that the command line and the actors start without it."""
    if name != "Session":
        raise AttributeError(f"module 'baton' has no attribute '{name}'")
    from baton.controller.session import Session

    return Session


def __dir__() -> list[str]:
    return __all__
