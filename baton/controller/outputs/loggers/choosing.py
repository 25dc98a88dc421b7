"""From the entries of `loggers` to loggers, with every check that needs no connection."""

from typing import Any

import pydantic

from baton import user_code
from baton.config.loggers import LoggerConfig
from baton.config.schema import Config
from baton.config.secrets import without_passwords
from baton.controller.outputs.loggers.interface import Logger
from baton.controller.outputs.loggers.mlflow_logger import tracking_uri
from baton.controller.outputs.loggers.tensorboard_logger import TensorBoardLogger
from baton.controller.outputs.loggers.user_logger import UserLogger
from baton.controller.outputs.loggers.wandb_logger import WandbLogger
from baton.errors import ConfigError, nearest
from baton.support.extras import require

_BUILT_IN: dict[str, Any] = {"wandb": WandbLogger, "tensorboard": TensorBoardLogger}


def chosen_loggers(config: Config) -> dict[str, Logger]:
    """The loggers beside MLflow, none of them open yet, by the names of their ledgers. Raises every problem at once."""
    loggers: dict[str, Logger] = {}
    problems: list[str] = []
    for place, entry in enumerate(config.loggers):
        try:
            logger = _logger(entry, f"loggers.{place}")
        except ConfigError as error:
            problems += error.problems
            continue
        name = entry.name if entry.name in _BUILT_IN else f"own-{logger.title}"
        if name in loggers:
            problems.append(f"loggers.{place}: {logger.title} is in the list twice.")
        loggers[str(name)] = logger
    if problems:
        raise ConfigError(*problems)
    return loggers


def _logger(entry: LoggerConfig, key: str) -> Logger:
    if not isinstance(entry.name, str) or ":" in entry.name:
        return UserLogger(user_code.load(entry.name, key), entry.args, key)
    if entry.name == "mlflow":
        raise ConfigError(f"{key}: every run is logged to MLflow, so leave it out here. See mlflow.tracking_uri.")
    if entry.name not in _BUILT_IN:
        raise ConfigError(
            f"{key}: there is no logger '{entry.name}'.{nearest(entry.name, _BUILT_IN)} "
            "Use wandb, tensorboard or file.py:Class."
        )
    require(entry.name, entry.name, key)
    kind = _BUILT_IN[entry.name]
    known = user_code.Parameters(kind).names
    if unknown := [name for name in entry.args if name not in known]:
        raise ConfigError(
            f"{key}.args: {entry.name} takes no '{unknown[0]}'.{nearest(unknown[0], known)} "
            f"It takes: {', '.join(known)}."
        )
    try:
        logger = pydantic.TypeAdapter(kind).validate_python(entry.args)
    except pydantic.ValidationError as error:
        raise ConfigError(*(f"{key}.args.{each['loc'][0]}: {each['msg']}." for each in error.errors())) from None
    logger.check(key)
    return logger


def describe(config: Config) -> str:
    """Where the metrics will go, for `baton check`."""
    others = ", ".join(logger.title for logger in chosen_loggers(config).values())
    return f"MLflow: {without_passwords(tracking_uri(config))}" + (f"\nOther loggers: {others}" if others else "")
