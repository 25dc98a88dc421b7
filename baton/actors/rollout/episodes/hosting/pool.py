"""Gives each episode a seat in a worker process, and decides who is to blame when a worker is lost.

Episodes share `episode_workers` processes, so a death or a freeze may be the doing of any of them. The rules:

- An episode is blamed for a death only in a process that was started for it alone. Other lost episodes are replayed.
- An episode that the stacks name is replayed alone. So is every episode of its row, until one of them ends well.
- If the stacks name nobody, the episodes that were inside a call are split over two new processes, and so on.
- The rest return to the shared processes. After too many losses they are split as well, so the replays end.
- An episode that met a time limit while others held it up is lost too, and not blamed.
"""

import asyncio
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from baton.actors.rollout.episodes.hosting.remote import EpisodeWorker, Seat
from baton.actors.rollout.episodes.play import Play
from baton.config.schema import RolloutConfig
from baton.types import GroupRequest

_SHARED_LOSSES = 2  # how often an episode returns to the shared processes
_MOST_APART = 8  # processes that hold suspects


@dataclass
class _Suspects:
    """Episodes that share a process only with each other."""

    gate: asyncio.Semaphore  # limits the number of such processes
    worker: EpisodeWorker | None = None


@dataclass
class History:
    """What the pool remembers of one episode between its tries."""

    losses: int = 0
    suspects: _Suspects | None = None  # the ones that it is among


@dataclass
class _Death:
    """Where the suspects of one worker go."""

    named: set[int]  # seats
    gate: asyncio.Semaphore
    halves: dict[int, _Suspects] = field(default_factory=dict)  # by seat


class EpisodePool:
    """The worker processes of one task on one replica. They start when they are needed, and end with the event loop."""

    def __init__(self, config: RolloutConfig, hide_secrets: Callable[[str], str]) -> None:
        # Tools stay in the replica, so a worker neither imports them nor starts their servers.
        self._config = replace(config, tools=[], mcp_servers={}, api_key=None, run_in="threads")
        self._hide_secrets = hide_secrets
        self._workers: list[EpisodeWorker] = []
        self._gate = asyncio.Semaphore(max(_MOST_APART, config.episode_workers))
        self._memory_gate = asyncio.Semaphore(config.episode_workers)  # each of these processes may reach the limit
        self._bad_rows: dict[int, asyncio.Semaphore] = {}  # with the gate that their episodes pass
        self._deaths: WeakKeyDictionary[EpisodeWorker, _Death] = WeakKeyDictionary()
        self._closed = False

    def start(self) -> None:
        for _ in range(self._config.episode_workers):
            self._spawn()

    async def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.kill()
        if self._workers:
            await asyncio.wait([worker.ended for worker in self._workers], timeout=5)

    async def run(self, play: Play, history: History) -> bool:
        """Returns whether the play counts. If it does not, call again with a new play and the same history."""
        if self._closed:
            play.fail("The replica was closed.", blameless=True)
            return True
        worker = self._worker_for(play.request, history)
        seat = worker.take_seat()
        try:
            if not await asyncio.shield(worker.ready):
                return self._not_started(play, history, worker)
            if await _played_to_the_end(play, worker, seat):
                if not self._was_held_up(play, worker, seat):
                    self._judge_row(play, worker, seat)
                    return True
                if not worker.is_frozen:
                    self._return_or_isolate(history, _Suspects(self._gate))
                    return False
                await worker.stop_frozen()
                await asyncio.shield(worker.ended)
            return self._lost(play, history, worker, seat)
        finally:
            worker.leave(seat)

    def _worker_for(self, request: GroupRequest, history: History) -> EpisodeWorker:
        if self._bad_rows and (gate := self._bad_rows.get(_row_of(request))):
            return self._spawn(gate)
        if suspects := history.suspects:
            if suspects.worker is None or not suspects.worker.alive:
                suspects.worker = self._spawn(suspects.gate)
            return suspects.worker
        shared = [worker for worker in self._workers if worker.is_shared and worker.alive]
        fit = [worker for worker in shared if not worker.is_spent]
        wanted = self._config.episode_workers
        if all(worker.seats for worker in fit) and len(fit) < wanted and len(shared) < 2 * wanted:
            return self._spawn()
        # A stand-in gets no episodes once the older process has recovered, so that they share module state again.
        # If all are spent, the oldest get none, since a worker is replaced only once it is empty.
        responsive = [worker for worker in shared if not worker.is_frozen] or shared
        return min(fit[:wanted] or responsive[-wanted:], key=lambda worker: (worker.is_frozen, len(worker.seats)))

    def _spawn(self, gate: asyncio.Semaphore | None = None) -> EpisodeWorker:
        self._workers = [worker for worker in self._workers if not worker.ended.done()]
        self._workers.append(EpisodeWorker(self._config, gate))
        return self._workers[-1]

    def _not_started(self, play: Play, history: History, worker: EpisodeWorker) -> bool:
        history.losses += 1
        if history.losses <= _SHARED_LOSSES:
            return False
        advice = "If the code cannot be imported in another process, set rollout.run_in: threads."
        play.fail(f"A worker process did not start. {worker.ended.result()}\n{advice}", blameless=True)
        return True

    def _was_held_up(self, play: Play, worker: EpisodeWorker, seat: Seat) -> bool:
        """Whether it, or a call to its environment's methods, ran out of time while others took a tenth of that."""
        config = self._config
        if worker.hosted == 1:
            return False
        if play.episode.ending == "timeout":
            return seat.held_up > config.episode_timeout / 10
        return seat.held_up_in_cancelled_call > config.tool_timeout / 10

    def _judge_row(self, play: Play, worker: EpisodeWorker, seat: Seat) -> None:
        if play.episode.ending != "timeout":
            if self._bad_rows and not worker.is_shared:
                self._bad_rows.pop(_row_of(play.request), None)
        elif seat.number in worker.beat.hogs or (worker.is_frozen and worker.hosted == 1):
            self._bad_rows[_row_of(play.request)] = self._gate

    def _lost(self, play: Play, history: History, worker: EpisodeWorker, seat: Seat) -> bool:
        death = self._deaths.get(worker) or self._examine(worker)
        is_alone = not worker.is_shared and worker.hosted == 1
        if is_alone or seat.number in death.named:
            self._bad_rows[_row_of(play.request)] = death.gate
        if is_alone:
            play.fail(worker.ended.result())
        elif seat.number in death.named:
            history.suspects = _Suspects(death.gate)
        elif worker.is_shared and (death.named or not seat.in_call):
            self._return_or_isolate(history, death.halves[seat.number])
        else:
            history.suspects = death.halves[seat.number]
        return is_alone

    def _return_or_isolate(self, history: History, suspects: _Suspects) -> None:
        history.losses += 1
        if history.suspects or history.losses > _SHARED_LOSSES:
            history.suspects = suspects

    def _examine(self, worker: EpisodeWorker) -> _Death:
        """Runs once for each death, before any of its episodes has left."""
        assert worker.process is not None
        gate = self._memory_gate if worker.process.out_of_memory else self._gate
        death = self._deaths[worker] = _Death(worker.named_seats, gate)
        halves = _Suspects(gate), _Suspects(gate)
        for in_call in (True, False):
            numbers = [number for number, seat in worker.seats.items() if seat.in_call == in_call]
            for place, number in enumerate(numbers):  # neighbours stay together, since they tend to share a row
                death.halves[number] = halves[(2 * place >= len(numbers)) == in_call]
        if not self._closed:
            line = f"An episode worker was lost with {len(worker.seats)} episodes. {worker.ended.result()}"
            print(self._hide_secrets(line), file=sys.stderr, flush=True)
        return death


async def _played_to_the_end(play: Play, worker: EpisodeWorker, seat: Seat) -> bool:
    """False if the worker ended first."""
    playing = asyncio.create_task(play.run(seat))
    either: list[asyncio.Future[Any]] = [playing, worker.ended]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        if playing.cancel():
            await asyncio.wait([playing])
    if playing.cancelled():
        return False
    playing.result()
    return True


def _row_of(request: GroupRequest) -> int:
    """Row numbers will not do: training and held-out rows have the same ones, and a step's own rows have none."""
    return hash(repr((request.prompt, request.data)))
