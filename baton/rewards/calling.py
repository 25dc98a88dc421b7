"""A configured reward: its name, and the arguments that it asks for."""

from collections.abc import Collection, Sequence
from typing import Any

from baton import user_code
from baton.config.schema import RewardConfig
from baton.errors import ConfigError, nearest
from baton.rewards import answers, factories
from baton.rewards.builtin import BUILT_IN
from baton.rewards.conventions import COLUMN_WINS, Played, convention_for, ground_truth_path, lookup
from baton.rewards.model import RewardModel
from baton.rewards.remote import RemoteReward
from baton.rewards.results import ResultCollector
from baton.rewards.sandboxed import SandboxedReward
from baton.types import GroupRequest

RESERVED_NAMES = ("environment", "agent")  # the scores that an environment or an agent gives


def reward_names(configs: Sequence[RewardConfig]) -> list[str]:
    """Distinct names: a function that is used twice is `f` and `f_2`."""
    names: list[str] = []
    for config in configs:
        name = base = config.name or user_code.name_of(config.fn)
        count = 1
        while name in names or name in RESERVED_NAMES:
            count += 1
            name = f"{base}_{count}"
        names.append(name)
    return names


def reward_weights(configs: Sequence[RewardConfig]) -> dict[str, float]:
    return {name: config.weight for name, config in zip(reward_names(configs), configs)}


class Reward:
    """One entry of `rewards`, loaded: its function, its calling convention and where it has to run."""

    def __init__(self, config: RewardConfig, key: str) -> None:
        if isinstance(config.fn, str) and ":" not in config.fn and config.fn not in BUILT_IN:
            raise ConfigError(
                f"{key}.fn: '{config.fn}' is not a built-in reward ({', '.join(BUILT_IN)})."
                f"{nearest(config.fn, BUILT_IN)} Name your own as file.py:function."
            )
        self._config = config
        self._key = key
        self._args = config.args
        built_in = BUILT_IN.get(config.fn) if isinstance(config.fn, str) else None
        self.function: Any = built_in or user_code.load(config.fn, f"{key}.fn")
        if config.factory or factories.is_factory(self.function):
            self.function = factories.make(self.function, config.args, key, bool(built_in))
            self._args = {}
        self._built_in = bool(built_in)
        self._parameters = user_code.Parameters(self.function)
        self._args = factories.with_booleans(self._parameters, self._args)
        convention = convention_for(self._parameters.names)
        self._offer = convention.offer
        self.takes_group = convention.takes_group
        self.is_async = user_code.is_async(self.function)
        self.is_model = isinstance(self.function, RewardModel)
        self.is_remote = isinstance(self.function, RemoteReward)
        self.takes_environments = self.takes_group and self._mentions("environments")
        if self.is_remote:
            self.function.timeout = config.timeout
        if isinstance(self.function, SandboxedReward):
            self.function.fit_in(config.timeout)

    @property
    def runs_in_worker(self) -> bool:
        return not (self.is_model or self.is_remote or self.takes_environments)

    def check(self, columns: Collection[str], has_environments: bool = False) -> None:
        factories.check_names(self._parameters, self._args, f"{self._key}.args")
        factories.check_names(self._parameters, self._config.columns, f"{self._key}.columns")
        for name, path in self._config.columns.items():
            if path not in columns and path.partition(".")[0] not in columns:
                raise ConfigError(
                    f"{self._key}.columns.{name}: there is no column '{path}'.{nearest(path, columns)} "
                    f"The columns are: {', '.join(columns)}."
                )
        if self.takes_environments and not has_environments and "environments" in self._parameters.required:
            raise ConfigError(f"{self._key}: it asks for `environments`. Set rollout.environment to one of TRL's kind.")
        fix = f" To use a column of another name, set {self._key}.columns."
        self._parameters.check([*self._supplied, *columns], self._key, fix)
        if isinstance(self.function, SandboxedReward):
            self.function.check_run([*columns, *self._config.columns], self._key)

    @property
    def required_columns(self) -> list[str]:
        return [name for name in self._parameters.required if name not in self._supplied]

    def mapped_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row's values for parameters that have other names. Raises KeyError, with the path, for a missing one."""
        paths = {}
        for name in {"ground_truth", "ground_truths"} & self._offer.keys() & set(self._parameters.required):
            if name not in self._args:
                paths[name] = ground_truth_path(row)
        return {name: lookup(row, path) for name, path in (paths | self._config.columns).items()}

    @property
    def mapped_from(self) -> list[str]:
        """The columns that `columns` names."""
        return [name for path in self._config.columns.values() for name in (path, path.partition(".")[0])]

    @property
    def takes_extra_info(self) -> bool:
        return bool(
            self._parameters.pick(self._offer).keys() & {"extra_info", "extra_infos"} - self._config.columns.keys()
        )

    def remark_on(self, name: str, row: dict[str, Any]) -> str | None:
        """What the user should know before the run about how this reward, called `name`, treats the row."""
        if isinstance(self.function, SandboxedReward):
            return self.function.remark_on(name, row | self.mapped_columns(row), self._key)
        if not self.can_read_answer(row):
            return f"the answer is empty, or '{name}' cannot read it for certain (as with 3,5), so it gives no score."
        return None

    def can_read_answer(self, row: dict[str, Any]) -> bool:
        """False if this is a built-in reward that compares with `answer`, and could give the row no score."""
        if not (self._built_in and "answer" in self._parameters.names):
            return True
        answer = (row | self.mapped_columns(row) | self._args).get("answer")
        if self.function is answers.math:  # parsing every row's LaTeX would take minutes
            return answers.math_answer(answer) is not None
        return self.function("", answer) is not None

    def arguments(self, request: GroupRequest, played: Played, steps: int) -> dict[str, Any]:
        def spread(columns: dict[str, Any]) -> dict[str, Any]:
            return {name: [value] * len(played) if self.takes_group else value for name, value in columns.items()}

        offered = {name: find(request, played) for name, find in self._parameters.pick(self._offer).items()}
        offered = {
            name: value for name, value in offered.items() if name not in COLUMN_WINS or name not in request.data
        }
        if "trainer_state" in offered:
            offered["trainer_state"].max_steps = steps
        mapped = spread(self.mapped_columns(request.data))
        return self._parameters.pick(spread(request.data) | offered | mapped | self._args)

    def collector(self, count: int) -> tuple[ResultCollector, dict[str, Any]]:
        """A collector for one call, and the arguments with which the reward can log to it."""
        collector = ResultCollector(count, self.takes_group)
        loggers = {"log_metric": collector.log_metric, "log_extra": collector.log_extra}
        return collector, self._parameters.pick(loggers) if self.takes_group else {}

    @property
    def _supplied(self) -> list[str]:
        late = ("log_metric", "log_extra", "environments") if self.takes_group else ()
        return [*self._offer, *late, *self._args, *self._config.columns]

    def _mentions(self, name: str) -> bool:
        """Whether the function names it, as a parameter or as in `kwargs["environments"]`."""
        function = getattr(self.function, "func", self.function)
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        return name in self._parameters.names or (self._parameters.takes_any and name in getattr(code, "co_consts", ()))


def load_rewards(configs: Sequence[RewardConfig]) -> list[Reward]:
    return [Reward(config, f"rewards.{i}") for i, config in enumerate(configs)]
