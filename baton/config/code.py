"""The config entries that can name the user's code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from baton.config.algorithm import PARTS
from baton.config.mcp import map_arguments
from baton.config.schema import Config, TaskConfig


def map_code(config: Config, change: Callable[[Any], Any]) -> Config:
    """The config with `change` applied to each entry that can name the user's code or template."""
    rollout, composer = config.rollout, config.train.composer
    parts = {
        kind: {change(name): arguments for name, arguments in getattr(composer, kind).items()}
        for kind in ("algorithms", "callbacks", "schedulers")
    }
    several = rollout.environment if isinstance(rollout.environment, dict) else {}
    environment = {name: change(code) for name, code in several.items()} or change(rollout.environment)
    task = {"environment": environment, "agent": change(rollout.agent)}
    task["mcp_servers"] = map_arguments(rollout.mcp_servers, change)
    return replace(
        config,
        model=replace(config.model, chat_template=change(config.model.chat_template)),
        rewards=[replace(reward, fn=change(reward.fn)) for reward in config.rewards],
        tasks={name: _map_task(config, name, change) for name in config.tasks},
        rollout=replace(rollout, tools=[change(tool) for tool in rollout.tools], **task),
        loggers=[replace(logger, name=change(logger.name)) for logger in config.loggers],
        algorithm=replace(config.algorithm, **{part: change(getattr(config.algorithm, part)) for part in PARTS}),
        train=replace(config.train, step=change(config.train.step), composer=replace(composer, **parts)),
    )


def _map_task(config: Config, name: str, change: Callable[[Any], Any]) -> TaskConfig:
    task = config.tasks[name]
    view = map_code(config.of_task(name), change)
    return replace(task, rewards=view.rewards, rollout={key: getattr(view.rollout, key) for key in task.rollout})
