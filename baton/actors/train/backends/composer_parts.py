"""Importing Composer, and building the algorithms, callbacks and schedulers that the config names."""

import importlib
import importlib.util
import signal
import sys
from functools import cache
from typing import Any
from unittest import mock

from baton import user_code
from baton.config.schema import ComposerConfig
from baton.errors import ConfigError, nearest, one_line

# Composer imports these whether or not they are used. It needs neither to train a language model.
_OPTIONAL = {
    "torchvision": ["transforms", "transforms.functional", "datasets", "models", "models.resnet", "ops", "utils"],
    "mcli": [],
}
_HOMES = {"algorithms": "algorithms", "callbacks": "callbacks", "schedulers": "optim"}


@cache
def import_composer() -> Any:
    if importlib.util.find_spec("composer") is None:
        raise ConfigError("train.backend: Composer is not installed. docs/clusters.md says how to install it.")
    for name in ("torchmetrics", "transformers.modeling_utils"):  # these must look for the real torchvision first
        importlib.import_module(name)
    missing = [name for name in _OPTIONAL if importlib.util.find_spec(name) is None]
    stand_ins = [*missing, *(f"{name}.{part}" for name in missing for part in _OPTIONAL[name])]
    sys.modules.update({name: mock.MagicMock(VisionDataset=object, Bottleneck=object) for name in stand_ins})
    try:
        with mock.patch.object(signal, "signal"):  # it would take over SIGTERM
            for home in _HOMES.values():
                importlib.import_module(f"composer.{home}")
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return sys.modules["composer"]


def build_parts(config: ComposerConfig) -> dict[str, list[Any]]:
    """A name is one of Composer's classes, as `GradientClipping` or `gradient_clipping`, or `file.py:Class`."""
    composer = import_composer()
    parts: dict[str, list[Any]] = {kind: [] for kind in _HOMES}
    for kind, home in _HOMES.items():
        known = {name: part for name, part in vars(getattr(composer, home)).items() if isinstance(part, type)}
        spellings = {name.lower().removesuffix("scheduler"): part for name, part in known.items()}
        for name, arguments in getattr(config, kind).items():
            key = f"train.composer.{kind}.{name}"
            plain = name.replace("_", "").lower().removesuffix("scheduler")
            part = user_code.load(name, key) if ":" in name else spellings.get(plain)
            if part is None:
                raise ConfigError(f"{key}: Composer has no such class.{nearest(name, known)}")
            try:
                parts[kind].append(part(**arguments or {}))
            except (TypeError, ValueError) as error:
                raise ConfigError(f"{key}: {one_line(error)}") from None
    return parts


def fsdp_settings(config: ComposerConfig) -> Any:
    import_composer()
    from composer.utils.parallelism import FSDP2Config

    known = sorted(FSDP2Config.settable_attrs() - {"device_mesh"})
    if unknown := [name for name in config.fsdp or {} if name not in known]:
        raise ConfigError(
            f"train.composer.fsdp.{unknown[0]}: not a setting of FSDP2Config, which has {', '.join(known)}."
        )
    return None if config.fsdp is None else FSDP2Config(**config.fsdp)
