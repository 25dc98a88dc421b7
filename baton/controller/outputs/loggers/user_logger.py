"""A logger of the user's own: any class with `log_metrics(step, metrics)`. docs/watching.md lists its other methods."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from baton import user_code
from baton.controller.outputs.loggers.interface import Logger, Record, RunInfo
from baton.errors import ConfigError

_METHODS = {
    "open": ("run",),
    "log_metrics": ("step", "metrics"),
    "rewind": ("step",),
    "log_samples": ("columns",),
    "log_event": ("step", "kind", "message"),
    "log_status": ("status",),
    "log_report": ("path",),
    "close": (),
}


class UserLogger(Logger):
    """The class is checked at once, but made on the logger's thread, since its constructor may connect to something."""

    def __init__(self, kind: Any, args: dict[str, Any], key: str) -> None:
        self.title = user_code.name_of(kind)
        self._kind = kind
        self._args = args
        self._instance: Any = None
        if not inspect.isclass(kind) or not hasattr(kind, "log_metrics"):
            raise ConfigError(f"{key}: {self.title} must be a class with the method log_metrics(self, step, metrics).")
        try:
            inspect.signature(kind).bind(**args)
        except TypeError as error:
            raise ConfigError(f"{key}.args: these do not fit {self.title}: {error}.") from None
        for name, parameters in _METHODS.items():
            if hasattr(kind, name) and not _can_call(kind, name, parameters):
                form = f"def {name}({', '.join(('self', *parameters))})"
                raise ConfigError(f"{key}: {self.title}.{name} must have the form `{form}`, and not be async.")

    def open(self, run: RunInfo, say: Callable[[str], None]) -> str:
        if self._instance is None:
            self._instance = self._kind(**self._args)
        destination = self._call("open", run)
        return f"{run.id} {destination}" if isinstance(destination, str) else run.id

    def log_metrics(self, records: Sequence[Record]) -> None:
        for record in records:
            self._call("log_metrics", record.step, dict(record.metrics))

    def rewind(self, step: int) -> None:
        self._call("rewind", step)

    def log_samples(self, columns: dict[str, list[Any]]) -> None:
        self._call("log_samples", columns)

    def log_event(self, step: int, kind: str, message: str) -> None:
        self._call("log_event", step, kind, message)

    def log_status(self, status: str) -> None:
        self._call("log_status", status)

    def log_report(self, path: Path) -> None:
        self._call("log_report", path)

    def close(self) -> None:
        self._call("close")

    def _call(self, name: str, *arguments: Any) -> Any:
        method = getattr(self._instance, name, None)
        return method(*arguments) if method else None


def _can_call(kind: type, name: str, parameters: Sequence[str]) -> bool:
    method = getattr(kind, name)
    takes_self = inspect.isfunction(inspect.getattr_static(kind, name, None))
    try:
        inspect.signature(method).bind(*["self"] * takes_self, *parameters)
    except TypeError:
        return False
    return not user_code.is_async(method)
