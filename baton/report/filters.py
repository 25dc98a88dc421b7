"""The menus that filter the episodes on the page. They work by CSS alone, so that the page still needs no script.

An episode, a group or a step is hidden when each of its episodes is rejected by some option that is chosen.
Users' text is only ever a label, and never part of a selector.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from baton.report.reading import Record, spread

_MAX_THRESHOLDS = 12


@dataclass
class Option:
    label: object
    passes: Callable[[Record], bool]
    classes: list[str] = field(default_factory=list)  # one for each kind of episode that it rejects


class Filters:
    """`menus` has those that can tell some of the episodes from others."""

    def __init__(self, episodes: Sequence[Record]) -> None:
        rewards = sorted({episode["reward"] for episode in episodes if isinstance(episode["reward"], int | float)})
        thresholds = spread(rewards, _MAX_THRESHOLDS)
        menus = {
            "Task": _each_value(episodes, "task"),
            "Reward at least": [Option(value, partial(_reward_is, operator.ge, value)) for value in thresholds],
            "Reward at most": [Option(value, partial(_reward_is, operator.le, value)) for value in thresholds],
            "Ending": _each_value(episodes, "ending"),
        }
        self.menus = {
            title: options
            for title, options in menus.items()
            if not all(option.passes(episode) for option in options for episode in episodes)
        }
        self._options = [option for options in self.menus.values() for option in options]
        self._classes = {kind: f"not-{number}" for number, kind in enumerate(dict.fromkeys(map(self._kind, episodes)))}
        for kind, name in self._classes.items():
            for place in kind:
                self._options[place].classes.append(name)
        self.conditions: dict[str, int] = {}  # a selector, and the mark of the elements that it hides

    def mark(self, episodes: Iterable[Record]) -> int:
        """For the element that holds these episodes. It adds to `conditions`, so those come last on the page."""
        classes = sorted({self._classes[self._kind(episode)] for episode in episodes})
        condition = "".join(f":has(.{name}:checked)" for name in classes)
        return self.conditions.setdefault(condition, len(self.conditions))

    def _kind(self, episode: Record) -> tuple[int, ...]:
        """The options that reject it."""
        return tuple(place for place, option in enumerate(self._options) if not option.passes(episode))


def _each_value(episodes: Sequence[Record], key: str) -> list[Option]:
    values = sorted({str(episode[key]) for episode in episodes if episode.get(key) is not None})
    return [Option(value, partial(_has, key, value)) for value in values]


def _has(key: str, value: str, episode: Record) -> bool:
    return episode.get(key) == value


def _reward_is(compare: Callable[[float, float], bool], threshold: float, episode: Record) -> bool:
    return isinstance(episode["reward"], int | float) and compare(episode["reward"], threshold)
