"""The loss that a step asks for: checked in the controller, and made fit to travel to the trainers."""

from __future__ import annotations

import sys
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from ray import cloudpickle

from baton import user_code, user_files
from baton.algorithms.parts import Algorithm
from baton.errors import ConfigError, StepRefused, one_line
from baton.types import Code


class ChosenLoss(NamedTuple):
    code: Code | None  # None is the config's
    is_policy_gradient: bool  # it is right only for episodes that recent weights sampled
    needs_rewards: bool


class Losses:
    """Checks each step's loss against the run's config, with the code that the trainers use."""

    def __init__(self, algorithm: Algorithm, has_teacher: bool) -> None:
        self._algorithm = algorithm
        self._has_teacher = has_teacher
        self._load = cache(lambda name: user_code.load(name, "loss"))  # so that editing the file changes no run

    def choose(self, loss: Code | None, columns: Collection[str], has_advantages: bool) -> ChosenLoss:
        if not (loss is None or isinstance(loss, str) or callable(loss)):
            raise StepRefused(f"`loss` is a built-in name or a function, not {loss!r:.60}.")
        try:
            if isinstance(loss, str) and ":" in loss:
                loss = self._load(loss)
            checked = self._algorithm.step_loss(loss, columns)
        except ConfigError as error:
            raise StepRefused(str(error)) from None
        if callable(loss):
            _check_portable(loss)
        inputs = checked.asks_for
        if has_advantages and "advantages" not in inputs:
            raise StepRefused(f"{checked.key} does not ask for `advantages`, so they would have no effect.")
        if "teacher_logprobs" in inputs and not self._has_teacher:
            raise StepRefused(f"{checked.key} asks for `teacher_logprobs`, and the config names no `teacher`.")
        return ChosenLoss(
            loss,
            is_policy_gradient=checked.is_policy_gradient,
            needs_rewards="advantages" in inputs and not has_advantages and not self._algorithm.settings.teacher_coef,
        )


def _check_portable(function: Code) -> None:
    """A function from a user's file travels by value, because a trainer on another node may not have the file."""
    for name, module in sys.modules.copy().items():  # other threads may be importing
        if name.startswith(f"{user_files.__name__}."):
            cloudpickle.register_pickle_by_value(module)
    try:
        cloudpickle.dumps(function)
    except Exception as error:  # each object that cannot be pickled has its own
        raise StepRefused(
            f"The loss cannot be sent to the trainers. {one_line(error)}\n"
            "It must not refer to the session or to episodes. Pass what it needs as columns."
        ) from None
