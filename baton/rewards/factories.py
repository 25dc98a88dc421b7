"""Rewards that are made once from their `args`: classes, and functions that return the reward."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from baton.errors import ConfigError, nearest
from baton.user_code import Parameters, user_traceback


def is_factory(found: Callable[..., Any]) -> bool:
    returns = str(inspect.signature(found).return_annotation)
    return (
        isinstance(found, type) or re.match(r"(<class ')?(typing\.|collections\.abc\.)?Callable\b", returns) is not None
    )


def check_names(parameters: Parameters, given: dict[str, Any], key: str) -> None:
    for name in given:
        if name not in parameters.names and not parameters.takes_any:
            raise ConfigError(
                f"{key}.{name}: the function has no such parameter.{nearest(name, parameters.names)} "
                f"It has: {', '.join(parameters.names) or 'none'}."
            )


def with_booleans(parameters: Parameters, args: dict[str, Any]) -> dict[str, Any]:
    """`no` is text in a config, which a parameter that is a boolean would take for true."""
    words = dict.fromkeys(("yes", "on", "true"), True) | dict.fromkeys(("no", "off", "false"), False)
    given = {name: args[name] for name in parameters.booleans if isinstance(args.get(name), str)}
    return args | {name: words.get(word.lower(), word) for name, word in given.items()}


def make(factory: Callable[..., Any], args: dict[str, Any], key: str, built_in: bool) -> Any:
    parameters = Parameters(factory)
    check_names(parameters, args, f"{key}.args")
    if missing := [name for name in parameters.required if name not in args]:
        raise ConfigError(*(f"{key}.args.{name}: this reward needs it. Add it to the args." for name in missing))
    if built_in:
        return _validated(factory, args, key)
    try:
        made = factory(**with_booleans(parameters, args))
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{key}.args: making the reward from them failed.\n{user_traceback(error)}") from None
    if not callable(made):
        raise ConfigError(f"{key}.fn: called with its args, it must give a function, but gave {type(made).__name__}.")
    return made


def _validated(kind: Any, args: dict[str, Any], key: str) -> Any:
    """No message shows the value that was given, which may be a secret."""
    import pydantic

    try:
        return pydantic.TypeAdapter(kind).validate_python(args)
    except pydantic.ValidationError as error:
        problems = [
            f"{'.'.join(map(str, entry['loc']))}: {entry['msg'].replace('Input should be', 'expected')}."
            if entry["loc"]
            else entry["msg"].removeprefix("Value error, ")
            for entry in error.errors()
        ]
        raise ConfigError(*(f"{key}.args.{problem}" for problem in problems)) from None
