"""The menus that filter the episodes on the page. They work by CSS alone, so that the page still needs no script.

Each option has an id, and each episode lists the ids of the options that it passes. Users' text is only ever a label.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from baton.report.reading import Record, spread

_MAX_THRESHOLDS = 12


@dataclass
class Option:
    label: object
    passes: Callable[[Record], bool]
    id: str = ""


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
        self.options = [option for options in self.menus.values() for option in options]
        for number, option in enumerate(self.options):
            option.id = f"only-{number}"

    def passed_by(self, episode: Record) -> str:
        return " ".join(option.id for option in self.options if option.passes(episode))


def _each_value(episodes: Sequence[Record], key: str) -> list[Option]:
    values = sorted({str(episode[key]) for episode in episodes if episode.get(key) is not None})
    return [Option(value, partial(_has, key, value)) for value in values]


def _has(key: str, value: str, episode: Record) -> bool:
    return episode.get(key) == value


def _reward_is(compare: Callable[[float, float], bool], threshold: float, episode: Record) -> bool:
    return isinstance(episode["reward"], int | float) and compare(episode["reward"], threshold)
