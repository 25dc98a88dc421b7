"""Importing Composer, and building the algorithms, callbacks and schedulers that the config names."""

import importlib
import importlib.util
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType
from typing import Any

from baton import user_code
from baton.config.schema import ComposerConfig
from baton.errors import ConfigError, nearest, one_line

# Composer imports these whether or not they are used. It needs neither to train a language model.
_OPTIONAL = {
    "torchvision": ["transforms", "transforms.functional", "datasets", "models", "models.resnet", "ops", "utils"],
    "mcli": [],
}
_SUBPACKAGES = {"algorithms": "algorithms", "callbacks": "callbacks", "schedulers": "optim"}


class _MissingModule(ModuleType):
    """Stands in for a package that is not installed while Composer is imported. Using any of its names raises."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        package = self.__name__.partition(".")[0]

        def refuse(*arguments: Any, **options: Any) -> None:
            raise ConfigError(f"train.composer: a part that is named there needs {package}, which is not installed.")

        return type(name, (), {"__init__": refuse})


@cache
def import_composer() -> Any:
    if importlib.util.find_spec("composer") is None:
        raise ConfigError("train.backend: Composer is not installed. docs/clusters.md says how to install it.")
    for name in ("torchmetrics", "transformers.modeling_utils"):  # these must look for the real torchvision first
        importlib.import_module(name)
    stand_ins = _missing_modules()
    sys.modules.update(stand_ins)
    # Imported on the main thread, Composer takes over SIGTERM and SIGINT. On another, it only logs that it could not.
    engine_log = logging.getLogger("composer.core.engine")
    engine_log.disabled = True
    try:
        with ThreadPoolExecutor(1) as thread:
            for subpackage in _SUBPACKAGES.values():
                thread.submit(importlib.import_module, f"composer.{subpackage}").result()
    finally:
        engine_log.disabled = False
        for name in stand_ins:
            del sys.modules[name]
    return sys.modules["composer"]


def _missing_modules() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}
    for package, submodules in _OPTIONAL.items():
        if importlib.util.find_spec(package) is not None:
            continue
        modules[package] = _MissingModule(package)
        for name in (f"{package}.{submodule}" for submodule in submodules):
            parent, _, child = name.rpartition(".")
            modules[name] = _MissingModule(name)
            setattr(modules[parent], child, modules[name])
    return modules


def build_parts(config: ComposerConfig) -> dict[str, list[Any]]:
    """A name is one of Composer's classes, as `GradientClipping` or `gradient_clipping`, or `file.py:Class`."""
    composer = import_composer()
    parts: dict[str, list[Any]] = {kind: [] for kind in _SUBPACKAGES}
    for kind, subpackage in _SUBPACKAGES.items():
        known = {name: part for name, part in vars(getattr(composer, subpackage)).items() if isinstance(part, type)}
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
