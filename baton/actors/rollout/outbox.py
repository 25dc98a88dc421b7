"""Batches a replica's finished episodes into few messages to the controller.

A message costs the controller about a millisecond whatever its size, and a step may have thousands of episodes.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from baton.types import Episode, GroupRequest, Transcript

_LINGER_SECONDS = 0.02  # for which a complete request waits for others to share its message
RunGroup = Callable[[GroupRequest], AsyncGenerator[list[tuple[Episode, Transcript]], None]]


@dataclass
class Results:
    """One message from a replica. A ticket is the key under which the controller submitted a request."""

    episodes: dict[int, list[Episode]] = field(default_factory=dict)  # newly finished, by their request's ticket
    complete: dict[int, int] = field(default_factory=dict)  # by ticket: where its transcripts start in the bundle


class Outbox:
    """Runs requests, and holds their results until an eighth of the replica's `capacity` episodes have finished.

    Results also go out when this replica has nothing left to do for a step, and soon after a request is complete,
    since the trainers may be waiting for it.
    """

    def __init__(self, run_group: RunGroup, capacity: int) -> None:
        self._run_group = run_group
        self._batch_size = max(1, capacity // 8)
        self._results = Results()
        self._bundle = list[Transcript]()
        self._running: Counter[int] = Counter()  # requests, by step
        self._tasks: set[asyncio.Task[None]] = set()
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._failure: Exception | None = None

    def start(self, requests: dict[int, GroupRequest]) -> None:
        for ticket, request in requests.items():
            self._running[request.step] += 1
            task = asyncio.create_task(self._run(ticket, request))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def take(self) -> tuple[Results, list[Transcript]]:
        """Waits for results. With them come the transcripts of the requests that they complete, each in index order."""
        await self._due.wait()
        if self._failure:
            raise self._failure
        self._due.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        taken = self._results, self._bundle
        self._results = Results()
        self._bundle = []
        return taken

    async def _run(self, ticket: int, request: GroupRequest) -> None:
        transcripts: dict[int, Transcript] = {}
        try:
            async with aclosing(self._run_group(request)) as group:
                async for finished in group:
                    transcripts |= {episode.index: transcript for episode, transcript in finished}
                    self._results.episodes.setdefault(ticket, []).extend(episode for episode, _ in finished)
                    if sum(map(len, self._results.episodes.values())) >= self._batch_size:
                        self._due.set()
            self._results.complete[ticket] = len(self._bundle)
            self._bundle += [transcripts[index] for index in request.indices]
            self._timer = self._timer or asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._due.set)
        except Exception as error:
            self._failure = self._failure or error
        self._running -= Counter([request.step])
        if self._failure or not self._running[request.step]:
            self._due.set()
