"""A step function's `state` and logged metrics. Both must come back from JSON exactly as they went in."""

from collections.abc import Mapping
from typing import Any

from baton.controller.step.pending import Pending
from baton.errors import StepRefused
from baton.types import Metrics

_MAX_DEPTH = 100


def snapshot(value: Any, path: str = "state", depth: int = 0) -> Any:
    """A deep copy. It refuses what a checkpoint would give back changed, such as a tuple or a number as a key."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):  # numpy's float64 is one
        return float(value)
    if isinstance(value, Pending):  # its rows are drawn again
        return None
    if depth > _MAX_DEPTH:
        raise StepRefused(f"session.{path:.80}... is nested more than {_MAX_DEPTH} deep, or holds itself.")
    if type(value) is list:
        return [snapshot(item, f"{path}[{place}]", depth + 1) for place, item in enumerate(value)]
    if type(value) is not dict:
        raise StepRefused(
            f"session.{path} is of type {type(value).__name__}, which a checkpoint could not give back as it is. Use "
            "plain dicts, lists, text, numbers, booleans and None."
        )
    for key in value:
        if type(key) is not str:
            raise StepRefused(f"session.{path} has the key {key!r:.60}, which would come back as text. Use str(key).")
    return {key: snapshot(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()}


def as_metrics(logged: Any) -> Metrics:
    if not isinstance(logged, Mapping):
        raise StepRefused(f"log() takes a mapping from names to numbers, not {logged!r:.60}.")
    metrics = {}
    for name, value in logged.items():
        if not isinstance(name, str) or not name:
            raise StepRefused(f"A metric's name must be text, not {name!r:.60}.")
        try:
            metrics[name] = value.__float__()  # float() would also read text
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise StepRefused(f"The metric '{name}' must be one number, not {value!r:.60}.") from None
    return metrics
