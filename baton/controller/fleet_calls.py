"""Blocking calls on a run's fleet. Each ends with its result, with a stop, or with a rollback to a checkpoint."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from baton.controller.checkpoints.store import Checkpoint
from baton.controller.fleet.supervision import Fleet
from baton.controller.recovery import Recovery
from baton.controller.schedule.dispatch import WorkerLost
from baton.controller.signals import ControllerLoop, Stopped, first_of, unless_stopped
from baton.errors import WORKER_LOST, BatonError, RolledBack, StepRefused

T = TypeVar("T")
Work = Callable[[Fleet], Awaitable[T]]
_STOP_SECONDS = 5


class FleetCalls:
    """After a trainer is lost, every call raises RolledBack until the run has asked for `starting_checkpoint`."""

    def __init__(self, loop: ControllerLoop, recovery: Recovery) -> None:
        self._loop = loop
        self._recovery = recovery
        self._healing = threading.Lock()
        self._is_down = True  # there is no fleet that can be used
        self._restarted_from: Checkpoint | None = None
        self._restart_cause = WORKER_LOST
        self._fatal: BatonError | None = None  # why no further call can work
        self.postpone_stop = False  # the step has made its update, so a stop waits for the step to end

    @property
    def fleet(self) -> Fleet:
        return self._recovery.fleet

    @property
    def are_usable(self) -> bool:
        return not (self._is_down or self._restarted_from or self._fatal)

    def starting_checkpoint(self) -> Checkpoint:
        """Starts a fleet if there is none, and returns the checkpoint that it holds. The run must go on from that."""
        self._start_if_down()
        assert self._restarted_from is not None
        start, self._restarted_from = self._restarted_from, None
        self._restart_cause = WORKER_LOST
        self.postpone_stop = False
        return start

    def run_unless_stopped(self, work: Work[T]) -> T:
        """A signal cancels the work, unless the stop is postponed."""

        async def unless_stopped_now(fleet: Fleet) -> T:
            return await (work(fleet) if self.postpone_stop else unless_stopped(self._loop.stop, work(fleet)))

        return self._run(unless_stopped_now)

    def run_to_completion(self, work: Work[T]) -> T:
        """A signal lets the work finish."""
        return self._run(lambda fleet: first_of(work(fleet), self._kill_replicas_after_stop(fleet)))

    def run_model(self, work: Work[T | None]) -> T:
        """For passes of the trainers' model. A signal ends them between two passes, unless the weights have changed."""
        with self.changing_weights():
            return self.run_to_completion(lambda fleet: self._unless_abandoned(fleet, work))

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        """If the block is cut short, the weights may not be those of any recorded step. So they are given up."""
        try:
            yield
        except (StepRefused, RolledBack):
            raise
        except BatonError as error:
            self._fatal = error
            raise
        except KeyboardInterrupt:  # a second signal
            self._is_down = True
            raise

    def check(self) -> None:
        """Raises RolledBack if the fleet is no longer the one that the run was using."""
        self._start_if_down()
        if self._restarted_from:
            raise RolledBack(self._restarted_from.step, self._restart_cause)

    def roll_back(self, cause: str) -> None:
        """Gives up the fleet for one that holds the newest checkpoint, and raises RolledBack."""
        self._restart_cause = cause
        self._is_down = True
        self.check()

    def close(self) -> None:
        self._fatal = self._fatal or BatonError("The session is closed.")
        self._loop.run(self._recovery.close())

    def _run(self, work: Work[T]) -> T:
        self.check()
        fleet = self.fleet
        try:
            return self._loop.run(self._recovery.watching(work))
        except WorkerLost as failure:
            with self._healing:  # an async step may have several calls waiting
                if fleet is self.fleet and self.are_usable:
                    self._is_down = True
                    self._heal(self._recovery.account_for(failure))
        self.check()
        raise RolledBack(self.fleet.trainers.version)

    def _start_if_down(self) -> None:
        with self._healing:
            if self._fatal:
                raise self._fatal
            if self._is_down:
                self._restarted_from = self._heal(self._recovery.start())
                self._is_down = False

    def _heal(self, work: Awaitable[T]) -> T:
        try:
            return self._loop.run(unless_stopped(self._loop.stop, work))
        except BatonError as error:
            self._fatal = error
            raise

    async def _unless_abandoned(self, fleet: Fleet, work: Work[T | None]) -> T:
        if self.postpone_stop:
            stop = asyncio.Event()
        elif (stop := self._loop.stop).is_set():
            raise Stopped

        async def abandon_on_stop() -> None:
            await stop.wait()
            while True:  # the ranks may not have begun yet
                await fleet.trainers.abandon()
                await asyncio.sleep(0.5)

        if (result := await first_of(work(fleet), abandon_on_stop())) is None:
            raise Stopped
        return result

    async def _kill_replicas_after_stop(self, fleet: Fleet) -> None:
        """The save needs no replica, so one that is stuck must not use up the platform's grace period."""
        await self._loop.stop.wait()
        await asyncio.sleep(_STOP_SECONDS)
        if self._loop.stop_is_final:
            fleet.kill_replicas()
        await asyncio.Future()
