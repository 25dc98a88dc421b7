"""What a reward reports: a score for each episode, and extras beside it."""

import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sized
from typing import Any, cast

MAX_EXTRA_CHARACTERS = 16 << 10

Result = tuple[float | None, dict[str, Any]]


class ResultCollector:
    """Gathers what one call of a reward returns and logs for `count` episodes. The `log_` methods follow TRL's."""

    def __init__(self, count: int, takes_group: bool) -> None:
        self._takes_group = takes_group
        self._extras: list[dict[str, Any]] = [{} for _ in range(count)]
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns.setdefault(column, []).extend(values)

    def results(self, returned: Any) -> list[Result]:
        count = len(self._extras)
        if self._takes_group and (not isinstance(returned, Sized) or len(returned) != count):
            raise TypeError(f"A reward that takes `completions` must return a list of {count}, not {returned!r:.100}.")
        means = {name: [sum(values) / len(values)] * count for name, values in self._metrics.items()}
        for name, values in (means | self._columns).items():
            if len(values) != count:
                raise TypeError(f"log_extra needs {count} values for '{name}', one per completion, not {len(values)}.")
            for extras, value in zip(self._extras, values):
                extras[name] = value
        results = []
        for value, extras in zip(cast(Iterable[Any], returned) if self._takes_group else [returned], self._extras):
            if isinstance(value, Mapping) and "score" in value:
                extras |= {name: other for name, other in value.items() if name != "score"}
                value = value["score"]
            results.append((as_score(value), {str(name): _as_json(other) for name, other in extras.items()}))
        return results


def as_score(value: Any) -> float | None:
    """None and NaN both mean that the function could not score this episode."""
    if getattr(value, "shape", None) == ():  # a NumPy or torch scalar
        value = value.item()
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or math.isinf(value):
        hint = ""
        if callable(value):
            hint = " If this function makes the reward, set `factory: true` beside its `fn`."
        elif isinstance(value, Mapping):
            hint = " A dict needs the key 'score'."
        raise TypeError(f"A reward must be a finite number or None, but this one is {value!r:.100}.{hint}")
    return None if math.isnan(value) else float(value)


def _as_json(value: Any) -> Any:
    """An extra that is huge or is not JSON becomes text, so that the episode keeps its score."""
    try:
        text = json.dumps(value, default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))
    except (TypeError, ValueError):
        return str(value)[:MAX_EXTRA_CHARACTERS]
    if len(text) > MAX_EXTRA_CHARACTERS:
        return (value if isinstance(value, str) else text)[:MAX_EXTRA_CHARACTERS]
    return json.loads(text, parse_constant=lambda _: None)
