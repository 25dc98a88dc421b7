"""The algorithm as four functions: its preset's, or the user's own. Each asks for its inputs by parameter name."""

from __future__ import annotations

from typing import Any

from baton import user_code
from baton.algorithms import advantages as estimators
from baton.algorithms import losses, normalizers
from baton.config.schema import Config
from baton.errors import BatonError, ConfigError, nearest

_BUILT_IN: dict[str, list[Any]] = {
    "advantage": [
        *(estimators.group_normalized, estimators.group_centered, estimators.leave_one_out),
        *(estimators.returns, estimators.gae),
    ],
    "loss": [losses.clipped, losses.sequence_clipped, losses.whole_clipped, losses.clipped_weight],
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


class Part:
    def __init__(self, kind: str, settings: dict[str, Any]) -> None:
        code, known = settings[kind], {function.__name__: function for function in _BUILT_IN[kind]}
        self._key = f"algorithm.{kind}"
        self.is_built_in = isinstance(code, str) and ":" not in code
        if self.is_built_in and code not in known:
            raise ConfigError(
                f"{self._key}: '{code}' is not built in ({', '.join(known)}).{nearest(code, known)} "
                "Name your own as file.py:function."
            )
        self._function = known[code] if self.is_built_in else user_code.load(code, self._key)
        self._parameters = user_code.Parameters(self._function)
        self.asks_for = self._parameters.names
        self._settings = {name: settings[name] for name in ("clip_low", "clip_high", "gamma", "lam", "max_tokens")}
        per_token = kind == "advantage" and "token_rewards" in self.asks_for
        self._parameters.check([*_INPUTS["token_advantage" if per_token else kind], *self._settings], self._key)

    def __call__(self, **inputs: Any) -> Any:
        """The result has the shape of the inputs. Another would be broadcast, and train on something else."""
        try:
            result = self._function(**self._parameters.pick(self._settings | inputs))
        except Exception as error:
            if self.is_built_in:
                raise
            raise BatonError(f"{self._key} failed.\n{user_code.user_traceback(error)}") from None
        shape = tuple(next(iter(inputs.values())).shape)
        if (found := getattr(result, "shape", None)) != shape:
            what = type(result).__name__ if found is None else f"shape {tuple(found)}"
            raise BatonError(f"{self._key} must return an array of its inputs' shape, {shape}, but returned {what}.")
        return result


class Algorithm:
    def __init__(self, config: Config) -> None:
        self.settings = config.algorithm.resolved()
        self.max_tokens = config.rollout.max_new_tokens * config.rollout.max_turns
        settings = vars(self.settings) | {"max_tokens": self.max_tokens}
        self.advantage, self.loss = Part("advantage", settings), Part("loss", settings)
        self.normalizer, self.kl = Part("normalizer", settings), Part("kl_estimator", settings)
        self.per_token = "token_rewards" in self.advantage.asks_for
        self.needs_values = self.per_token and "values" in self.advantage.asks_for
        self.kl_in_reward = bool(self.settings.kl_coef) and self.settings.kl_in == "reward"
        others = self.settings.needs_reference, self.settings.entropy_coef, self.settings.whiten, self.per_token
        # Whether an episode is known to have no gradient when its group gives it no advantage.
        self.may_skip = self.loss.is_built_in and not any(others)


def training_identity(config: Config) -> dict[str, str]:
    """What decides which tensors a checkpoint holds, by config key. Refuses parts that cannot be loaded."""
    lora = config.lora
    return {
        "train.optimizer": config.train.optimizer,
        "algorithm.advantage": "with a value model" if Algorithm(config).needs_values else "without a value model",
        "algorithm.kl_target": "adaptive" if config.algorithm.kl_target else "fixed",
        "lora": str(lora.rank and (lora.rank, lora.alpha, sorted(lora.targets))),
    }
