"""A configured reward: its name, the arguments that it asks for, and what its result means."""

import math
import numbers
from collections.abc import Collection, Iterable, Sequence, Sized
from typing import Any, cast

from baton import user_code
from baton.config.schema import RewardConfig
from baton.errors import ConfigError, nearest
from baton.rewards.builtin import BUILT_IN
from baton.rewards.conventions import Played, convention_for
from baton.types import GroupRequest

OWN_SCORES = ("environment", "agent")


def reward_names(configs: Sequence[RewardConfig]) -> list[str]:
    """Distinct names: a function that is used twice is `f` and `f_2`."""
    names: list[str] = []
    for config in configs:
        name = base = config.name or user_code.name_of(config.fn)
        count = 1
        while name in names or name in OWN_SCORES:
            name = f"{base}_{(count := count + 1)}"
        names.append(name)
    return names


def reward_weights(configs: Sequence[RewardConfig]) -> dict[str, float]:
    return {name: config.weight for name, config in zip(reward_names(configs), configs)}


class Reward:
    def __init__(self, config: RewardConfig, key: str) -> None:
        if isinstance(config.fn, str) and ":" not in config.fn and config.fn not in BUILT_IN:
            raise ConfigError(
                f"{key}.fn: '{config.fn}' is not a built-in reward ({', '.join(BUILT_IN)})."
                f"{nearest(config.fn, BUILT_IN)} Name your own as file.py:function."
            )
        self._config, self._key = config, key
        built_in = BUILT_IN.get(config.fn) if isinstance(config.fn, str) else None
        self.function = built_in or user_code.load(config.fn, f"{key}.fn")
        self._parameters = user_code.Parameters(self.function)
        convention = convention_for(self._parameters.names)
        self._offer, self.takes_group = convention.offer, convention.takes_group
        self.is_async = user_code.is_async(self.function)

    def check(self, columns: Collection[str]) -> None:
        for name in self._config.args:
            if name not in self._parameters.names and not self._parameters.takes_any:
                hint = nearest(name, self._parameters.names)
                raise ConfigError(f"{self._key}.args.{name}: the function has no such parameter.{hint}")
        self._parameters.check([*self._offer, *columns, *self._config.args], self._key)

    @property
    def required_columns(self) -> list[str]:
        return [name for name in self._parameters.required if name not in (*self._offer, *self._config.args)]

    def arguments(self, request: GroupRequest, played: Played) -> dict[str, Any]:
        columns = {name: [value] * len(played) if self.takes_group else value for name, value in request.data.items()}
        offered = {name: find(request, played) for name, find in self._parameters.pick(self._offer).items()}
        return self._parameters.pick(columns | offered | self._config.args)

    def scores(self, result: Any, count: int) -> list[float | None]:
        """What the function returned for `count` episodes, as one score for each."""
        if not self.takes_group:
            return [as_score(result["score"] if isinstance(result, dict) and "score" in result else result)]
        if not isinstance(result, Sized) or len(result) != count:
            raise TypeError(f"A reward that takes `completions` must return a list of {count}, not {result!r:.100}.")
        return [as_score(value) for value in cast(Iterable[Any], result)]


def load_rewards(configs: Sequence[RewardConfig]) -> list[Reward]:
    return [Reward(config, f"rewards.{i}") for i, config in enumerate(configs)]


def as_score(value: Any) -> float | None:
    """None and NaN both mean that the function could not score this episode."""
    if getattr(value, "shape", None) == ():  # a NumPy or torch scalar
        value = value.item()
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or math.isinf(value):
        raise TypeError(f"A reward must be a finite number or None, but this one is {value!r:.100}.")
    return None if math.isnan(value) else float(value)
