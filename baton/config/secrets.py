"""Which values of a config must never be shown, and the references that stand in for them.

A value is a secret if it came in through `${env:...}`, or was typed under a key that holds credentials.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from baton.config.mcp import McpServerConfig
from baton.config.references import FromEnvironment, as_written
from baton.config.schema import Config
from baton.config.tasks import without_task
from baton.config.tree import KeyPath, leaves

# The only parts of a config in which credentials are typed. Prompts, column names and the like never hold any.
_OPEN_SECTIONS = re.compile(
    r"(env|rewards\.\d+\.args|rollout\.(engine_args|api_key|mcp_servers)|train\.composer|mlflow\.tracking_uri|loggers\.\d+\.args"
    r"|checkpoint\.(dir|export_dir))(\.|$)"
)
_CREDENTIAL_KEY = re.compile(
    r"api.?key|passw(or)?d|credential|authorization|cookie|(auth|access|api|bearer|hf).?token"
    r"|(secret|access|private).?key|(client|api|app).?secret|^(token|secret|auth)$",
    re.I,
)
_CREDENTIAL_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASS|PAT|KEY)$", re.I)
_PASSWORD_IN_TEXT = re.compile(
    r"(?P<before>://[^/:@\s]*:)(?!\$\{)[^@\s]+(?=@)"  # scheme://user:password@host
    r"|(?<=://)[^/:@\s${]{16,}(?=@)"  # scheme://token@host
    r"|(?P<field>\b(?:password|pwd|accountkey)=|[?&](?:token|sig|api_?key)=)(?!\$\{)[^;&\s]+"  # a connection string
    r"|(?P<scheme>\bBearer )(?=\S*\d)[\w.~+/=-]{8,}",  # a header inside other text
    re.I,
)
_SHORTEST_RECOGNISED = 8  # a shorter value could turn up in other text by chance


def shown_value(path: KeyPath, value: str | int) -> str | int:
    """The value as the saved config has it.

    A secret that was typed into the config becomes an optional reference, so the config loads without it too.
    """
    text = as_written(value) if isinstance(value, str) else ""
    if not _is_open(path):
        return text or value
    if _holds_credential(path, value) and not isinstance(value, FromEnvironment):
        name = str(path[-1]) if path[0] == "env" else _variable_name("_".join(map(str, path)))
        return f"${{env:{_variable_holding(str(value), name)}?}}"
    for name, held in _credential_variables():  # the shell or the user's program may have pasted one in
        text = text.replace(held, f"${{env:{name}?}}")
    return without_passwords(text, f"${{env:{_variable_name(str(path[-1]))}_PASSWORD?}}") or value


def with_flag(path: KeyPath, before: Any) -> KeyPath:
    """An MCP server's argument that comes after a flag such as `--api-key` is known by that flag."""
    is_flag = isinstance(before, str) and re.fullmatch(r"--[\w-]+", before)
    return (*path, before[2:]) if is_flag and _within_server(path)[:1] == ("args",) else path


def _within_server(path: KeyPath) -> KeyPath:
    return path[path.index("mcp_servers") + 2 :] if "mcp_servers" in path else ()


def without_passwords(text: str, stand_in: str = "***") -> str:
    """Hides the passwords in URLs and connection strings."""
    return _PASSWORD_IN_TEXT.sub(
        lambda match: (match["before"] or match["field"] or match["scheme"] or "") + stand_in, text
    )


class SecretFilter:
    """Takes a config's secrets out of text that may quote them, such as a traceback from the user's code."""

    def __init__(self, config: Config | McpServerConfig, at: KeyPath = ()) -> None:
        """`at` is the place of a section that is given alone."""
        found: set[str] = set()
        before = None
        for place, value in leaves(config, at):
            path = with_flag(place, before)
            before = value
            if isinstance(value, str) and _is_open(path):
                if isinstance(value, FromEnvironment):
                    found.update(value.parts)
                elif _holds_credential(path, value):
                    found.add(value)
        found.update(held for _, held in _credential_variables())
        self._secrets = sorted((text for text in found if len(text) >= _SHORTEST_RECOGNISED), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return without_passwords(text)


def _is_open(path: KeyPath) -> bool:
    return bool(_OPEN_SECTIONS.match(".".join(map(str, without_task(path)))))


def _holds_credential(path: KeyPath, value: Any) -> bool:
    path = without_task(path)
    if re.fullmatch(r"\s*|<.*>|\[.*\]", str(value)):  # empty, or a special token such as <eos>
        return False
    if path[0] == "env":
        return _names_credential(str(path[-1]), str(value))
    if within := _within_server(path):
        name = str(within[-1])
        if within[0] == "args" and (flag := re.match(r"(?:--)?([\w-]+)=", str(value))):
            name = flag[1]
        is_switch = within[0] == "args" and str(value).startswith("-") and "=" not in str(value)
        return within[0] == "headers" or (_names_credential(name.replace("-", "_"), str(value)) and not is_switch)
    is_header = len(path) > 1 and path[-2] == "headers" and isinstance(path[-1], str)
    return is_header or any(_CREDENTIAL_KEY.search(str(name)) for name in path)


def _names_credential(variable: str, value: str) -> bool:
    is_count = value.isdecimal() and len(value) < _SHORTEST_RECOGNISED
    return bool(_CREDENTIAL_KEY.search(variable) or (_CREDENTIAL_VARIABLE.search(variable) and not is_count))


def _credential_variables() -> Iterator[tuple[str, str]]:
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_RECOGNISED and _names_credential(name, value):
            yield name, value


def _variable_holding(secret: str, default: str) -> str:
    """The name of an environment variable that has this value now, or else `default`."""
    holders = [name for name, held in _credential_variables() if held == secret]
    return holders[0] if holders and default not in holders else default


def _variable_name(key: str) -> str:
    return re.sub(r"\W", "_", key.upper())
