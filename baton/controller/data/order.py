"""The order of one task's rows: pass after pass, with those that `data.sampler` skips or revisits."""

from __future__ import annotations

import base64
import zlib
from collections import deque
from typing import Any

import numpy as np

from baton.config.schema import DataConfig


class RowOrder:
    """Gives the task's next row, without end. `state` is all that a checkpoint needs to go on with the same rows."""

    def __init__(
        self, config: DataConfig, usable: np.ndarray, seed: int, task: str | None, state: dict[str, Any]
    ) -> None:
        """`usable` are the numbers of the rows, in rising order."""
        self._shuffle = config.shuffle
        self._sampler = config.sampler
        self._usable = usable
        self._seed = seed
        self._stream = [] if task is None else [zlib.crc32(task.encode())]  # so that tasks are shuffled apart
        self._pass: tuple[int, np.ndarray] | None = None  # the number and the order of the current one
        self._cursor: int = state.get("cursor", 0)  # rows gone by in all passes, skipped ones included
        self._drawn: int = state.get("drawn", 0)

        state = state if self._sampler.is_on else {}
        self._skips = _unpacked(state["skips"]) if "skips" in state else np.zeros(usable[-1] + 1, np.uint8)  # by row
        self._queue = deque(map(tuple, state.get("queue", [])))  # to revisit: the draw from which it is due, the row
        self._revisited = set(state.get("revisited", []))  # rows whose next result is that of a revisit

    def next_row(self) -> int:
        self._drawn += 1
        if self._queue and self._queue[0][0] <= self._drawn:
            _, row = self._queue.popleft()
            self._revisited.add(row)
            return row
        while self._skips[row := self._advance()]:
            self._skips[row] -= 1
        return row

    def observe(self, row: int, pass_rate: float) -> None:
        """A revisit never leads to another, so hard rows take at most about half of the draws."""
        sampler = self._sampler
        was_revisit = row in self._revisited
        self._revisited.discard(row)
        is_too_easy = sampler.skip_above is not None and pass_rate > sampler.skip_above
        is_too_hard = pass_rate < (sampler.skip_below or 0)
        self._skips[row] = sampler.skip_passes if is_too_easy or is_too_hard else 0
        if pass_rate < (sampler.revisit_below or 0) and not self._skips[row] and not was_revisit:
            self._queue.append((self._drawn + sampler.revisit_after + 1, row))

    def metrics(self) -> dict[str, float]:
        if not self._sampler.is_on:
            return {}
        skipped = int(np.count_nonzero(self._skips)) / len(self._usable)
        return {"sampler/skipped": skipped, "sampler/to_revisit": len(self._queue)}

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"cursor": self._cursor, "drawn": self._drawn}
        if self._sampler.is_on:
            state["skips"] = base64.b64encode(zlib.compress(self._skips.tobytes(), level=1)).decode()
            state["queue"] = list(map(list, self._queue))
            state["revisited"] = sorted(self._revisited)
        return state

    def _advance(self) -> int:
        number, place = divmod(self._cursor, len(self._usable))
        self._cursor += 1
        if not self._shuffle:
            return int(self._usable[place])
        if self._pass is None or self._pass[0] != number:
            self._pass = number, np.random.default_rng([self._seed, number, *self._stream]).permutation(self._usable)
        return int(self._pass[1][place])


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).copy()
