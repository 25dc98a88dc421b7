"""The keys of an entry of `loggers`."""

from dataclasses import MISSING, dataclass
from typing import Any

from baton.config.keys import key
from baton.types import Code


@dataclass(kw_only=True)
class LoggerConfig:
    name: Code = key(MISSING, "`wandb`, `tensorboard` or `file.py:Class`. An entry may be just this.")
    args: dict[str, Any] = key(dict, "[Its arguments](watching.md#loggers), such as W&B's `project`.")
