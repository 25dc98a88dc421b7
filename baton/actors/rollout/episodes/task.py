"""The user's tools, environments and agent, loaded and checked."""

from collections.abc import Collection
from typing import Any

from baton import user_code
from baton.actors.rollout.episodes.hosting.choice import choose_host
from baton.actors.rollout.episodes.tool_environments import ToolEnvironment, takes_turns
from baton.actors.rollout.episodes.tools import Toolbox
from baton.config.schema import RolloutConfig
from baton.errors import ConfigError
from baton.user_code import Parameters

CHOICE = "environment"  # the column with which a row chooses among several environments


class Task:
    """What drives an episode's turns. The controller makes one to check it, and each replica makes one to run it."""

    def __init__(self, config: RolloutConfig, rewards_take_environments: bool = False) -> None:
        self.config = config
        self._toolbox = Toolbox.of(config)
        self.agent: Any = config.agent and user_code.load(config.agent, "rollout.agent")
        self.chooses = isinstance(config.environment, dict)
        self.environments: dict[str, Any] = {}  # each is a ToolEnvironment, or a class with step(reply)
        self._signatures = {"rollout.agent": Parameters(self.agent)} if self.agent else {}  # by config key
        self.notes: list[str] = list(self._toolbox.notes)
        named = config.environment if isinstance(config.environment, dict) else {"": config.environment}
        for name, code in named.items():
            if code is not None:
                key = f"rollout.environment.{name}".rstrip(".")
                kind = config.environment_kind
                kind = kind.get(name) if isinstance(kind, dict) else kind
                self.environments[name] = self._open(user_code.load(code, key), key, kind, config)
        self.in_processes = False  # whether its agent or environments run in worker processes
        if self.agent or self.environments:
            self.in_processes, note = choose_host(config, rewards_take_environments and self.lends_environments)
            self.notes.append(note)
        self._offered = ["row", "prompt"]
        if self.agent:
            self._offered += ["base_url", "model", "api_key", "messages"]

    def _open(self, found: Any, key: str, kind: str | None, config: RolloutConfig) -> Any:
        has_step = isinstance(found, type) and hasattr(found, "step")
        if kind == "turns" and not has_step:
            raise ConfigError(f"{key}: rollout.environment_kind is turns, which needs a class with step(reply).")
        if kind is None:
            kind = "turns" if takes_turns(found) else "tools"
            if has_step and "reply" not in Parameters(found.step).names:
                taken = "gets each reply" if kind == "turns" else "is a tool"
                self.notes.append(f"{key}: taking it that `step` {taken}. To choose, set rollout.environment_kind.")
        if kind == "turns":
            signatures = {key: Parameters(found)}
            if hasattr(found, "reset"):
                signatures[f"{key}.reset"] = Parameters(found.reset, skip_self=True)
        else:
            found = ToolEnvironment(found, key, config, self._toolbox)
            signatures = {f"{key}.reset": found.reset}
        if not self.chooses:  # each of several environments may need columns that only its own rows have
            self._signatures |= signatures
        return found

    async def close(self) -> None:
        await self._toolbox.close()

    def environment_for(self, row: dict[str, Any]) -> Any:
        return self.environments[row[CHOICE]] if self.chooses else self.environments.get("")

    def toolbox_for(self, row: dict[str, Any]) -> Toolbox:
        environment = self.environment_for(row)
        return environment.toolbox if isinstance(environment, ToolEnvironment) else self._toolbox

    def schemas_for(self, row: dict[str, Any], listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The model is shown the run's tools and those `listed` in the row. If both have a name, the row's wins."""
        schemas = [*self.toolbox_for(row).schemas, *listed]
        return list({schema["function"]["name"]: schema for schema in schemas}.values())

    @property
    def required_columns(self) -> list[str]:
        asked = [
            name for signature in self._signatures.values() for name in signature.required if name not in self._offered
        ]
        return [*asked, CHOICE] if self.chooses else asked

    @property
    def lends_environments(self) -> bool:
        """Whether rewards can ask for `environments`."""
        return any(isinstance(environment, ToolEnvironment) for environment in self.environments.values())

    @property
    def scores(self) -> bool:
        """Whether the agent or an environment can score an episode, with no reward function."""
        kinds = self.environments.values()
        return bool(self.agent) or any(not isinstance(kind, ToolEnvironment) or kind.scores for kind in kinds)

    def check(self, columns: Collection[str]) -> None:
        if self.chooses and CHOICE not in columns:
            raise ConfigError(f"rollout.environment: to choose among several, the data needs a column '{CHOICE}'.")
        for key, signature in self._signatures.items():
            signature.check([*self._offered, *columns], key)
