"""Writing a rank's part of a checkpoint while it trains on.

The train thread copies the shards to the host, and another thread writes that snapshot. Neither makes a collective
call, and the writing thread touches no device, so it cannot get in the way of a step or a weight transfer.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch

from baton.actors.train.parallel.shard_files import Shard, own_shards, write_shards
from baton.actors.train.parallel.shard_index import Index

_ALIGNMENT = 64  # bytes, for each shard's place in the snapshot
_SHARE_OF_FREE_MEMORY = 0.5  # the most that a node's snapshots may take
# A container's memory limit and its statistics, under cgroup v2 and v1, and those that count what cannot be reclaimed.
_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", ("anon", "shmem")),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", ("total_rss", "total_shmem")),
)


class BackgroundWriter:
    """One rank's saves, one at a time. It keeps the snapshot's memory, which is much faster to fill a second time."""

    written: Future[Index | str]  # of the latest save: this rank's part of the index, or what went wrong

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._last_heartbeat: float | None = None
        self.written = self._thread.submit(dict)

    def stalled_for(self) -> float:
        return 0.0 if (heartbeat := self._last_heartbeat) is None else time.monotonic() - heartbeat

    def reserve(self, tensors: dict[str, torch.Tensor], ranks_on_node: int) -> None:
        """Gets the snapshot's memory ready in the background. A page takes longer to touch first than to copy."""
        if not len(self._memory) and self._allocate(own_shards(tensors), ranks_on_node):
            self._thread.submit(self._memory.numpy().fill, 0)

    def wait(self) -> None:
        """Until the background thread has nothing left to do."""
        self._thread.submit(lambda: None).result()

    def begin(
        self, tensors: dict[str, torch.Tensor], folder: str, ranks_on_node: int, heartbeat: Callable[[], None]
    ) -> bool:
        """Returns once the tensors may change. False means that a snapshot had no room, so the file is written."""
        self.wait()  # it may still be using the same memory
        shards = own_shards(tensors)
        if not self._allocate(shards, ranks_on_node):
            self.written = Future()
            self.written.set_result(write_shards(shards, folder, heartbeat))
            return False
        self.written = self._thread.submit(self._write, self._snapshot(shards, heartbeat), folder)
        return True

    def _allocate(self, shards: list[Shard], ranks_on_node: int) -> bool:
        """Returns whether there is memory for their snapshot."""
        size = sum(map(_padded_size, shards))
        if size > len(self._memory):
            if size * ranks_on_node > _SHARE_OF_FREE_MEMORY * free_host_memory():
                return False
            self._memory = torch.from_numpy(np.empty(size, np.uint8))  # numpy asks for huge pages, which fill faster
        return True

    def _snapshot(self, shards: list[Shard], heartbeat: Callable[[], None]) -> list[Shard]:
        copies = []
        start = 0
        for shard in shards:
            values = shard.values
            place = self._memory[start : start + values.nbytes].view(values.dtype).view(values.shape)
            copies.append(replace(shard, values=place.copy_(values)))
            start += _padded_size(shard)
            heartbeat()
        return copies

    def _write(self, snapshot: list[Shard], folder: str) -> Index | str:
        self._heartbeat()
        try:
            return write_shards(snapshot, folder, self._heartbeat)
        finally:
            self._last_heartbeat = None

    def _heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()


def free_host_memory() -> int:
    """In bytes, within the limit of the container if there is one."""
    free = psutil.virtual_memory().available
    for limit, statistics, held in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # there is no such file, or the limit is "max"
            used = dict(line.split() for line in Path(statistics).read_text().splitlines())
            free = min(free, int(Path(limit).read_text()) - sum(int(used[name]) for name in held))
    return free


def _padded_size(shard: Shard) -> int:
    return shard.values.nbytes + -shard.values.nbytes % _ALIGNMENT
