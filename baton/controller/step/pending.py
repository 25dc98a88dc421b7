"""What `session.submit` returns."""

import asyncio
import threading
from collections.abc import Callable, Generator
from typing import Any

from baton.controller.step.episodes import EpisodeView

Groups = list[list[EpisodeView]]


class Pending:
    """Groups that are being sampled."""

    def __init__(self, collect: Callable[[], Groups]) -> None:
        self._collect = collect
        self._groups: Groups | None = None
        self._collecting = threading.Lock()

    def result(self) -> Groups:
        with self._collecting:
            if self._groups is None:
                self._groups = self._collect()
            return self._groups

    def __await__(self) -> Generator[Any, None, Groups]:
        return asyncio.to_thread(self.result).__await__()
