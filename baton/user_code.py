"""Finding the user's functions and classes, and giving them the arguments that they ask for by name."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from baton import user_files
from baton.errors import ConfigError, nearest
from baton.types import Code


def load(code: Code, key: str) -> Any:
    """The object that `file.py:name` or `module:name` names. `key` is the config key, for errors."""
    if not isinstance(code, str):
        return code
    source, _, name = code.rpartition(":")
    if not source or not name:
        raise ConfigError(f"{key}: write '{code}' as file.py:name or module:name.")
    if source.endswith(".py") and not Path(source).is_file():
        raise ConfigError(f"{key}: there is no file {Path(source).absolute()}.")
    try:
        module = user_files.import_file(Path(source).resolve()) if source.endswith(".py") else _import_module(source)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{key}: importing {source} failed.\n{user_traceback(error)}") from None
    found = getattr(module, name, None)
    if not callable(found):
        defined = [other for other, value in vars(module).items() if callable(value)]
        raise ConfigError(f"{key}: {source} has no function or class '{name}'.{nearest(name, defined)}")
    return found


def _import_module(name: str) -> ModuleType:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return importlib.import_module(name)


def name_of(code: Code) -> str:
    if isinstance(code, str):
        return code.rpartition(":")[2]
    return getattr(getattr(code, "func", code), "__name__", type(code).__name__).strip("<>")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class RelayedError(Exception):
    """Stands for an exception in another process, which may not survive pickling."""

    traceback: str

    @classmethod
    def of(cls, type_name: str, message: str, traceback: str) -> "RelayedError":
        return type(type_name, (cls,), {"traceback": traceback})(message)


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not Baton's own."""
    if isinstance(error, RelayedError):
        return error.traceback
    frames = error.__traceback__
    ours = f"{Path(__file__).parent}/", "<frozen", importlib.__file__
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).strip()[-4000:]


class Parameters:
    """The names that a function asks for."""

    def __init__(self, function: Callable[..., Any], skip_self: bool = False) -> None:
        found = list(inspect.signature(function).parameters.values())
        if skip_self:
            found = found[1:]
        named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.booleans = [p.name for p in named if isinstance(p.default, bool) or p.annotation in (bool, "bool")]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in found)

    def pick(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return dict(offered) if self.takes_any else {name: offered[name] for name in self.names if name in offered}

    def check(self, offered: Collection[str], key: str, fix: str = "") -> None:
        if missing := [name for name in self.required if name not in offered]:
            raise ConfigError(
                f"{key}: nothing supplies the parameter '{missing[0]}'.{nearest(missing[0], offered)} "
                f"It can ask for: {', '.join(dict.fromkeys(offered))}.{fix}"
            )
