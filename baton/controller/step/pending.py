"""What `session.submit` returns."""

import asyncio
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

from baton.controller.step.episodes import EpisodeView

Group = list[EpisodeView]
Groups = list[Group]


class Pending:
    """Groups that are being sampled."""

    def __init__(self, collect: Callable[[], Groups], finished: Callable[[set[int]], dict[int, Group]]) -> None:
        """`finished` waits for groups other than those whose numbers it is given."""
        self._collect = collect
        self._finished = finished
        self._groups: Groups | None = None
        self._collecting = threading.Lock()

    def result(self) -> Groups:
        with self._collecting:
            if self._groups is None:
                self._groups = self._collect()
            return self._groups

    def as_completed(self) -> Iterator[Group]:
        """Each group as soon as it is scored. `result` gives the same groups, in the order of their rows."""
        given: set[int] = set()
        while self._groups is None and (new := self._finished(given)):
            given |= new.keys()
            yield from new.values()
        yield from (group for number, group in enumerate(self.result()) if number not in given)

    def __await__(self) -> Generator[Any, None, Groups]:
        return asyncio.to_thread(self.result).__await__()
