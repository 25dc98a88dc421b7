"""Environments as TRL has them: `reset(**row)`, public methods as tools, and an optional `get_reward()`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton.actors.rollout.episodes.tools import Toolbox
from baton.actors.rollout.episodes.user_calls import UserThread
from baton.config.schema import RolloutConfig
from baton.errors import ConfigError
from baton.user_code import Parameters, user_traceback


def takes_turns(found: Any) -> bool:
    """A guess at whether it is Baton's own kind of environment. One of TRL's may have a tool that is called `step`."""
    if not isinstance(found, type) or not (step := getattr(found, "step", None)):
        return False
    documented = "Args:" in (inspect.getdoc(step) or "")
    return "reply" in Parameters(step).names or not (documented or hasattr(found, "get_reward"))


@dataclass
class LiveEnvironment:
    """An instance of an environment whose methods are tools, and the thread that all of its calls run on."""

    instance: Any
    thread: UserThread
    reusable: bool = True  # false once a call has failed or may still be running


class ToolEnvironment:
    """One factory and its instances. As in TRL, an instance is made once and reset for each episode."""

    def __init__(self, factory: Callable[..., Any], key: str, config: RolloutConfig, toolbox: Toolbox) -> None:
        if needed := Parameters(factory).required:
            raise ConfigError(f"{key}: it is made without arguments, but needs '{needed[0]}'. Take that in reset.")
        try:
            kind: Any = factory if isinstance(factory, type) else type(factory())
        except Exception as error:
            raise ConfigError(f"{key}: making an environment failed.\n{user_traceback(error)}") from None
        if not callable(getattr(kind, "reset", None)):
            raise ConfigError(f"{key}: expected a class with a method step(reply), or with reset and tools.")
        self.factory = factory
        self._idle = list[LiveEnvironment]()
        self.reset = Parameters(kind.reset, skip_self=True)
        self.scores = hasattr(kind, "get_reward")
        self.toolbox = toolbox.copy()
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_") and name not in ("reset", "get_reward"):
                self.toolbox.add(name, method, f"{key}.{name}", owner=kind)
        if self.toolbox.schemas and config.max_turns == 1:
            raise ConfigError(f"rollout.max_turns: with 1 turn the tools of {key} would never run. Use 2 or more.")

    def reuse(self) -> LiveEnvironment | None:
        """An instance that no episode is using, if there is one."""
        return self._idle.pop() if self._idle else None

    def release(self, live: LiveEnvironment) -> None:
        if live.reusable:
            self._idle.append(live)
        else:
            live.thread.close()
