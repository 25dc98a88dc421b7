"""Packages that only some runs need."""

from importlib.util import find_spec

from baton.errors import ConfigError


def require(module: str, extra: str, key: str) -> None:
    """Refuses the config `key` with the line that installs `module`, if it is missing."""
    if find_spec(module) is None:
        raise ConfigError(f"""{key} needs the package {extra}. In Baton's folder, run: pip install ".[{extra}]\"""")
