"""What one logger has been sent, so that any later process can work out what it lacks."""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from baton.controller.outputs.loggers.interface import Record
from baton.support.storage import append_file, replace_file

Entry = tuple[int, int | None]  # a step, and the checksum of a record of it; or None, for a rewind to that step


class Ledger:
    """A file with a line for each record that was sent and for each rewind. Its first line names the destination.

    If the file cannot be written, training goes on, and the next process sends some records twice.
    """

    def __init__(self, path: Path, destination: str, received: int | None = None) -> None:
        """Only the first `received` records count as sent, if the destination knows how many arrived."""
        self._path = path
        self._checksums: defaultdict[int, list[int]] = defaultdict(list)
        entries = _read(path, destination)
        self.is_new = not entries
        kept = []
        count = 0
        for step, checksum in entries:
            if count == received:
                break
            kept.append((step, checksum))
            count += checksum is not None
        self._apply(kept)
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            replace_file(path, _lines([destination, *kept]))

    def add(self, records: Sequence[Record]) -> None:
        self._append([(record.step, _checksum(record)) for record in records])

    def rewind(self, step: int) -> None:
        self._append([(step, None)])

    def first_outdated_step(self, history: Sequence[Record]) -> int | None:
        """The first step of which something was sent that `history` does not have."""
        wanted = _checksums_by_step(history)
        outdated = (
            step
            for step, sent in self._checksums.items()
            if sum(sent) != sum(wanted[step]) and not set(sent) <= set(wanted[step])
        )
        return min(outdated, default=None)

    def unsent(self, history: Sequence[Record]) -> list[Record]:
        wanted = _checksums_by_step(history)
        incomplete = {step for step, checksums in wanted.items() if sum(checksums) != sum(self._checksums[step])}
        return [
            record
            for record in history
            if record.step in incomplete and _checksum(record) not in self._checksums[record.step]
        ]

    def _append(self, entries: list[Entry]) -> None:
        self._apply(entries)
        with suppress(OSError):
            append_file(self._path, _lines(entries))

    def _apply(self, entries: list[Entry]) -> None:
        for step, checksum in entries:
            if checksum is not None:
                self._checksums[step].append(checksum)
                continue
            for later in [other for other in self._checksums if other > step]:
                del self._checksums[later]


def _checksum(record: Record) -> int:
    """A sum, so that a line that was sent in two parts adds up to the whole. The run folder keeps no infinities."""
    finite = (item for item in record.metrics.items() if math.isfinite(item[1]))
    return sum(zlib.crc32(ascii(item).encode()) for item in finite)


def _checksums_by_step(records: Sequence[Record]) -> defaultdict[int, list[int]]:
    checksums = defaultdict(list)
    for record in records:
        checksums[record.step].append(_checksum(record))
    return checksums


def _lines(values: Sequence[object]) -> bytes:
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def _read(path: Path, destination: str) -> list[Entry]:
    """The entries, if they are this destination's. They end at a line that a crash cut short."""
    entries: list[Entry] = []
    with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        if json.loads(file.readline()) == destination:
            for step, checksum in map(json.loads, file):
                entries.append((step, checksum))
    return entries
