"""Calling a user's step function, and reporting what goes wrong in it."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from baton import user_code
from baton.controller.signals import LoopThread, Stopped
from baton.errors import BatonError, ConfigError, RolledBack, StepFailed, StepRefused
from baton.types import Code

_PACKAGE = f"{Path(user_code.__file__).parent}/"


def load_step(code: Code) -> Callable[[Any], Any]:
    function = user_code.load(code, "train.step")
    try:
        inspect.signature(function).bind("session")
    except TypeError:
        raise ConfigError("train.step: the function must take one argument, as in def step(session).") from None
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError("train.step: the function is called once for each step, so it cannot be a generator.")
    return function


@contextmanager
def own_step(code: Code) -> Iterator[Callable[[Any], None]]:
    """An async step runs on one event loop for the whole run, so its clients and tasks outlast a step."""
    function = load_step(code)
    loop: LoopThread | None = None

    def call(session: Any) -> None:
        nonlocal loop
        try:
            if inspect.isawaitable(outcome := function(session)):
                loop = loop or stack.enter_context(closing(LoopThread("step")))
                loop.run(outcome)
        except (StepRefused, ConfigError) as error:
            raise StepFailed(f"train.step failed at step {session.step}.\n{_users_frames(error)}{error}") from None
        except (BaseExceptionGroup, Exception, SystemExit) as error:
            if isinstance(error, BaseExceptionGroup) and error.subgroup(Stopped):  # from a TaskGroup
                raise Stopped from None
            if isinstance(error, BatonError) and not isinstance(error, RolledBack):
                raise
            raise StepFailed(f"train.step failed at step {session.step}.\n{user_code.user_traceback(error)}") from None

    with ExitStack() as stack:
        yield call


def _users_frames(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(_PACKAGE) and "/concurrent/futures/" not in f.filename]
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(own)])
