"""Decides `rollout.run_in`. Worker processes are the default, and code that would break there stays on threads."""

import io
import re
import site
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from baton import user_code
from baton.config.python_tool import PYTHON
from baton.config.schema import RolloutConfig
from baton.errors import ConfigError, one_line
from baton.types import Code

_IMPORTS_RAY = re.compile(rb"(?m)^[ \t]*(import|from) ray\b")
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), f"{Path(user_code.__file__).parent}/")


def choose_host(config: RolloutConfig, lent_to_rewards: bool) -> tuple[bool, str]:
    """Whether the agent or the environments run in worker processes, and a note that tells the user."""
    subject = "rollout.agent" if config.agent else "rollout.environment"
    several = config.environment if isinstance(config.environment, dict) else {"": config.environment}
    codes = [code for code in (config.agent, *several.values()) if code]
    on_threads = f"{subject} runs on threads of each replica"
    if config.run_in == "threads":
        return False, f"{on_threads}."
    if obstacle := "a reward takes `environments`" if lent_to_rewards else _why_not_pickled(codes):
        if config.run_in == "processes":
            raise ConfigError(f"rollout.run_in: {subject} cannot run in processes, because {obstacle}. Use threads.")
        return False, f"{on_threads}, because {obstacle}."
    if config.run_in == "auto":
        if any(tool != PYTHON for tool in config.tools):
            return False, (
                f"{on_threads}, because it may share state with rollout.tools. "
                "If it does not, set rollout.run_in: processes."
            )
        if any(_uses_ray(user_code.load(code, subject)) for code in codes):
            return False, f"{on_threads}, because it uses Ray, to which a worker process is not connected."
    count = config.episode_workers
    where = f"{subject} runs in {count} worker process{'es' * (count > 1)} for each replica."
    return True, where + " For threads, set rollout.run_in." * (config.run_in == "auto")


def _why_not_pickled(codes: list[Code]) -> str | None:
    try:
        cloudpickle.dumps(codes)
    except Exception as error:
        return f"it cannot be pickled ({one_line(error)})"
    return None


def _uses_ray(code: Any) -> bool:
    """Whether Ray is among what is pickled with it, or in the user's modules that it draws on."""
    pending = [code]

    class Looking(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> None:
            pending.append(value)

    with suppress(Exception):  # what is named by its file need not be picklable
        Looking(io.BytesIO()).dump(code)
    visited = {"__main__"}  # a replica has another `__main__`, and must decide the same
    while pending:
        value = pending.pop()
        name = _module_of(value)
        if name.partition(".")[0] == "ray" or (type(value) is CodeType and "ray" in value.co_names):
            return True
        if name not in visited and (path := _users_file(name)):
            visited.add(name)
            pending += vars(sys.modules[name]).values()
            with suppress(OSError):
                if _IMPORTS_RAY.search(Path(path).read_bytes()):  # perhaps inside a function
                    return True
    return False


def _module_of(value: Any) -> str:
    """It looks only at types, since the user's objects may do anything when asked for an attribute."""
    kind = type(value)
    if kind is ModuleType:
        return value.__name__
    return str(value.__module__ if issubclass(kind, type | FunctionType) else kind.__module__)


def _users_file(module: str) -> str | None:
    """The module's file, unless it belongs to Python, an installed package or Baton."""
    path = getattr(sys.modules.get(module), "__file__", None)
    return path if isinstance(path, str) and not path.startswith(_LIBRARIES) else None
