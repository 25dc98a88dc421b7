"""The algorithm as four functions: its preset's, or the user's own. Each asks for its inputs by parameter name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

from baton import user_code
from baton.algorithms import advantages as estimators
from baton.algorithms import losses, normalizers
from baton.config.algorithm import AlgorithmConfig
from baton.config.schema import Config, RolloutConfig
from baton.errors import ConfigError, StepRefused, nearest
from baton.types import Code

_BUILT_IN: dict[str, list[Any]] = {
    "advantage": [
        estimators.group_normalized,
        estimators.group_centered,
        estimators.leave_one_out,
        estimators.returns,
        estimators.gae,
    ],
    "loss": [
        losses.clipped,
        losses.sequence_clipped,
        losses.whole_clipped,
        losses.clipped_weight,
        losses.cross_entropy,
    ],
    "normalizer": [normalizers.tokens, normalizers.episodes, normalizers.constant, normalizers.sums],
    "kl_estimator": [losses.k1, losses.k2, losses.k3],
}
_INPUTS = {
    "advantage": ["rewards", "groups", "lengths"],
    "token_advantage": ["token_rewards", "values"],
    "loss": ["logprobs", "old_logprobs", "advantages", "sequences"],
    "normalizer": ["lengths"],
    "kl_estimator": ["logprobs", "reference_logprobs"],
}
_FROZEN_INPUTS = ["reference_logprobs", "teacher_logprobs"]  # each costs a pass, so a loss must ask for it by name
_SETTINGS = ["clip_low", "clip_high", "gamma", "lam", "max_tokens"]


class Part:
    """One of the algorithm's functions. Calling it passes on the inputs and settings that it asks for."""

    def __init__(self, kind: str, code: Code, key: str, settings: Mapping[str, Any]) -> None:
        """`key` names the function in error messages."""
        self.key = key
        self._kind = kind
        self._settings = dict(settings)
        self.is_built_in = isinstance(code, str) and ":" not in code
        self._function = _built_in(kind, str(code), key) if self.is_built_in else user_code.load(code, key)
        if not callable(self._function):
            raise ConfigError(f"{key}: expected a built-in name, file.py:function or a function, but got {code!r}.")
        self._parameters = user_code.Parameters(self._function)
        self.asks_for = set(self._parameters.names)
        self._check_parameters()

    def _check_parameters(self) -> None:
        per_token = self._kind == "advantage" and "token_rewards" in self.asks_for
        self._parameters.check([*_INPUTS["token_advantage" if per_token else self._kind], *_SETTINGS], self.key)

    def __call__(self, **inputs: Any) -> Any:
        """The result must have the inputs' shape, since any other would be broadcast without an error."""
        shape = tuple(next(iter(inputs.values())).shape)
        try:
            result = self._function(**self._parameters.pick(self._settings | inputs))
        except Exception as error:
            if self.is_built_in:
                raise
            raise StepRefused(f"{self.key} failed.\n{user_code.user_traceback(error)}") from None
        if (found := getattr(result, "shape", None)) != shape:
            what = type(result).__name__ if found is None else f"shape {tuple(found)}"
            raise StepRefused(f"{self.key} must return an array of its inputs' shape, {shape}, but returned {what}.")
        return result


class Loss(Part):
    """A per-token loss, which may also ask for the frozen models' log-probs and for a step's own columns."""

    def __init__(self, code: Code, key: str, settings: Mapping[str, Any], columns: Collection[str] = ()) -> None:
        self._columns = list(columns)
        super().__init__("loss", code, key, settings)
        if self._parameters.takes_any:
            self.asks_for.update(_INPUTS["loss"], columns)
        # Any other loss is supervised: it needs no rewards, and does not depend on how its tokens were sampled.
        self.is_policy_gradient = bool(self.asks_for & {"advantages", "old_logprobs"})

    def with_columns(self, columns: Collection[str]) -> Loss:
        """The same function. Its file is not read again, since it may have been edited since the run began."""
        loss = copy.copy(self)
        loss._columns = list(columns)
        loss._check_parameters()
        if self._parameters.takes_any:
            loss.asks_for = self.asks_for | set(columns)
        return loss

    def _check_parameters(self) -> None:
        supplied = [*_INPUTS["loss"], *_FROZEN_INPUTS, *_SETTINGS]
        for name in self._columns:
            if name in supplied:
                raise ConfigError(f"{self.key}: Baton supplies '{name}' itself. Give the column another name.")
        fix = " Anything else must be passed to `session.train` as a column."
        self._parameters.check([*supplied, *self._columns], self.key, fix)
        for name in self._columns:
            if name not in self.asks_for and not self._parameters.takes_any:
                raise ConfigError(
                    f"{self.key}: it has no parameter '{name}', so that column would be ignored."
                    f"{nearest(name, self.asks_for)} It asks for: {', '.join(self._parameters.names)}."
                )


def _built_in(kind: str, name: str, key: str) -> Callable[..., Any]:
    known = {function.__name__: function for function in _BUILT_IN[kind]}
    if name not in known:
        raise ConfigError(
            f"{key}: '{name}' is not built in ({', '.join(known)}).{nearest(name, known)} "
            "Name your own as file.py:function."
        )
    return known[name]


class Algorithm:
    """The config's algorithm, with its preset filled in and its four functions loaded and checked."""

    def __init__(self, algorithm: AlgorithmConfig, rollout: RolloutConfig) -> None:
        self.settings = algorithm.resolved()
        self.max_tokens = rollout.token_budget
        values = vars(self.settings) | {"max_tokens": self.max_tokens}
        self._offered = {name: values[name] for name in _SETTINGS}
        self.advantage = self._part("advantage")
        self.loss = Loss(self.settings.loss, "algorithm.loss", self._offered)
        if not self.loss.is_built_in and self.settings.name != "sft":  # it stands in for an RL preset's loss
            self.loss.is_policy_gradient = True
        self.normalizer = self._part("normalizer")
        self.kl = self._part("kl_estimator")
        self.per_token = "token_rewards" in self.advantage.asks_for
        self.needs_values = self.per_token and "values" in self.advantage.asks_for
        self.kl_in_reward = bool(self.settings.kl_coef) and self.settings.kl_in == "reward"

    def step_loss(self, code: Code | None, columns: Collection[str]) -> Loss:
        """The loss that one step asks for; None is the config's. Raises ConfigError for a missing or unused column."""
        if code is not None:
            return Loss(code, f"The loss '{user_code.name_of(code)}'", self._offered, columns)
        return self.loss.with_columns(columns)

    def _part(self, kind: str) -> Part:
        return Part(kind, getattr(self.settings, kind), f"algorithm.{kind}", self._offered)


def training_identity(config: Config) -> dict[str, str]:
    """What decides which tensors a checkpoint holds, by config key. Refuses parts that cannot be loaded."""
    lora = config.lora
    targets = [] if lora.targets == "all-linear" else sorted(lora.targets)
    needs_values = Algorithm(config.algorithm, config.rollout).needs_values
    return {
        "train.optimizer": config.train.optimizer,
        "algorithm.advantage": "with a value model" if needs_values else "without a value model",
        "algorithm.kl_target": "adaptive" if config.algorithm.kl_target else "fixed",
        "lora": str(lora.rank and (lora.rank, lora.alpha, targets)),
    }
