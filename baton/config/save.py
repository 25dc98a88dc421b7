"""The config as it may be shown: in the run folder and in MLflow, without secrets."""

import dataclasses
import os
import re
from typing import Any

from baton.config.schema import Config

_SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|credentials?|auth|authorization|cookie|headers)$", re.I)
_NOT_SECRET = re.compile(r"(answer|column|score|sort)_key$")
_URL_PASSWORD = re.compile(r"(?<=://)(?:(?P<user>[^/:@\s]*:)[^@\s]*|[^/:@\s]{16,})@")  # or a token as the user


def public_tree(config: Config) -> dict[str, Any]:
    """The config as YAML data that loads again. Each secret becomes a reference to an environment variable."""
    return _public(config, "")


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not tree or not isinstance(tree, dict | list):
        return {prefix[:-1]: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {key: leaf for name, value in items for key, leaf in flatten(value, f"{prefix}{name}.").items()}


def without_passwords(text: str, stand_in: str = "***") -> str:
    return _URL_PASSWORD.sub(lambda match: f"{match['user'] or ''}{stand_in}@", text)


def _public(value: Any, name: str, secret: bool = False) -> Any:
    secret = secret or bool(_SECRET_NAME.search(name) and not _NOT_SECRET.search(name))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _public(item, str(key), secret) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item, name, secret) for item in value]
    if callable(value):
        return f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', type(value).__name__)}"
    if secret and type(value) in (str, int) and not re.fullmatch(r"\s*|<.*>|\[.*\]", str(value)):  # not </think>
        holders = [variable for variable, held in os.environ.items() if held == str(value)]
        return f"${{env:{name if name in holders or not holders else holders[0]}}}"
    if not isinstance(value, str):
        return value if isinstance(value, int | float | None) else repr(value)
    for variable, held in os.environ.items():  # a secret that came in by reference, under any name
        if len(held) >= 12 and _SECRET_NAME.search(variable) and held in value:
            return f"${{env:{variable}}}".join(_public(part, name) for part in value.split(held))
    holder = re.sub(r"\W", "_", name.upper()) + "_PASSWORD"
    return without_passwords(re.sub(r"\$\{[^{}]*\}", r"$\g<0>", value), f"${{env:{holder}}}")
