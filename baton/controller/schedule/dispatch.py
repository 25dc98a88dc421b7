"""Hands groups to rollout replicas and puts their episodes back in order.

Groups wait here, oldest first, until a replica has room and weights that are recent enough. Each goes whole to the
least loaded one. When a replica is lost, its groups rejoin the queue at their old places.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from baton.types import Batch, Episode, GroupRequest, Stored


class WorkerLost(Exception):
    """A worker died, got stuck or raised. `raised` marks the last, which a restart is less likely to cure."""

    def __init__(self, name: str, reason: str, raised: bool = False) -> None:
        super().__init__(f"{name} {reason}")
        self.name = name
        self.raised = raised


class Replica(Protocol):
    @property
    def version(self) -> int | None:
        """None while it cannot serve."""

    async def generate(self, request: GroupRequest, finished: Callable[[list[Episode]], None]) -> list[Stored]:
        """Reports episodes as they finish, and returns where their transcripts are, in order. May raise WorkerLost."""


@dataclass
class _Block:
    step: int
    min_version: int
    missing: int  # episodes
    done: asyncio.Future[Batch]
    parts: dict[tuple[int, int], tuple[list[Episode], list[Stored]]] = field(default_factory=dict)


@dataclass(order=True)
class _Work:
    place: tuple[int, ...]
    request: GroupRequest = field(compare=False)
    block: _Block = field(compare=False)


class Dispatcher:
    """The queue of groups for one fleet's replicas. `capacity` is the episodes that each may play at once."""

    def __init__(self, replicas: Callable[[], Iterable[Replica]], capacity: int) -> None:
        self._replicas = replicas
        self._capacity = capacity
        self.may_split = True
        self._queue: list[_Work] = []
        self._load: Counter[Replica] = Counter()  # unfinished episodes
        self._tasks: set[asyncio.Task[None]] = set()
        self._blocks = itertools.count()
        self._pump_due = False
        self._idle = 0.0
        self._idle_since = time.perf_counter()

    def submit(self, requests: Sequence[GroupRequest], min_version: int) -> asyncio.Future[Batch]:
        """The future gives the block's episodes in group order. Cancelling it drops the groups still queued."""
        done = self._enqueue(requests, min_version)
        self.pump()
        return done

    def submit_each(self, requests: Sequence[GroupRequest], min_version: int) -> list[asyncio.Future[Batch]]:
        """A future for each group."""
        futures = [self._enqueue([request], min_version) for request in requests]
        self.pump()
        return futures

    def _enqueue(self, requests: Sequence[GroupRequest], min_version: int) -> asyncio.Future[Batch]:
        count = sum(len(request.indices) for request in requests)
        block = _Block(requests[0].step, min_version, count, asyncio.get_running_loop().create_future())
        number = next(self._blocks)
        for request in requests:
            heapq.heappush(self._queue, _Work((block.step, number, request.group, 0), request, block))
        return block.done

    def pump(self) -> None:
        """Sends what can be sent. To be called whenever a replica's version changes."""
        self._pump_due = False
        serving = {replica: version for replica in self._replicas() if (version := replica.version) is not None}
        while self._queue:
            if self._queue[0].block.done.cancelled():
                heapq.heappop(self._queue)
                continue
            needed = self._queue[0].block.min_version
            ready = [replica for replica, version in serving.items() if version >= needed]
            loads = [self._load.get(replica, 0) for replica in ready]
            if min(loads, default=self._capacity) >= self._capacity:
                return
            replica = ready[loads.index(min(loads))]
            work = heapq.heappop(self._queue)
            work = self._split(work, ways=loads.count(0) // (len(self._queue) + 1))
            self._load[replica] += len(work.request.indices)
            self._idle = self.idle_seconds()
            task = asyncio.create_task(self._run(work, replica))
            self._tasks.add(task)
            task.add_done_callback(self._ended)

    def idle_seconds(self) -> float:
        """The total time for which no replica had anything to do."""
        return self._idle + (0 if self._tasks else time.perf_counter() - self._idle_since)

    @property
    def is_idle(self) -> bool:
        return not self._queue and not self._tasks

    def close(self) -> None:
        self._queue.clear()
        for task in self._tasks:
            task.cancel()

    def _split(self, work: _Work, ways: int) -> _Work:
        """Leaves part of a group in the queue, if replicas would otherwise stand idle."""
        indices = work.request.indices
        size = math.ceil(len(indices) / max(ways, 1))
        if size >= len(indices) or not self.may_split:
            return work
        rest = replace(work.request, indices=indices[size:])
        heapq.heappush(self._queue, _Work((*work.place[:-1], indices[size]), rest, work.block))
        return _Work(work.place, replace(work.request, indices=indices[:size]), work.block)

    async def _run(self, work: _Work, replica: Replica) -> None:
        request, block = work.request, work.block
        episodes: list[Episode] = []

        def finished(new: list[Episode]) -> None:
            episodes.extend(new)
            self._load[replica] -= len(new)
            if not self._pump_due:  # one message finishes episodes of many groups
                self._pump_due = True
                asyncio.get_running_loop().call_soon(self.pump)

        try:
            transcripts = await replica.generate(request, finished)
            episodes.sort(key=lambda episode: episode.index)
            if [(e.group, e.index) for e in episodes] != [(request.group, index) for index in request.indices]:
                raise RuntimeError(f"A replica answered group {request.group} with other episodes than were asked for.")
        except WorkerLost:
            self._load.pop(replica, None)
            heapq.heappush(self._queue, work)
            return self.pump()
        except Exception as error:
            return None if block.done.done() else block.done.set_exception(error)
        block.parts[request.group, request.indices[0]] = episodes, transcripts
        block.missing -= len(episodes)
        if not block.missing and not block.done.done():
            batch = Batch(block.step, [], [])
            for place in sorted(block.parts):
                batch.episodes += block.parts[place][0]
                batch.transcripts += block.parts[place][1]
            block.done.set_result(batch)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._idle_since = time.perf_counter()
