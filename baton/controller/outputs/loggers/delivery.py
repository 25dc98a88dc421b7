"""Calling one logger from a thread of its own. While it is slow or down, its calls queue up and training goes on.

The training side only ever puts jobs in the queue. It waits for the thread in two places, each with a time limit:
for MLflow's first attempt to open, and at the end of the run. Jobs run in order, so a rewind comes after the steps
that it undoes, and before those that replace them.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from baton.controller.outputs.loggers.interface import Logger, Record, RunInfo
from baton.controller.outputs.loggers.ledger import Ledger
from baton.errors import one_line

Job = Callable[[], object]

_RETRY_SECONDS = 2.0
_TRIES = 3  # of a call that fails while the destination is up
_MAX_POSTPONED = 1000


class Delivery:
    """One logger's queue, thread and ledger. All methods but `join` return at once."""

    def __init__(
        self, logger: Logger, run: RunInfo, ledger_path: Path, say: Callable[[str], None], is_required: bool = False
    ) -> None:
        """The caller reports the `refusal` of a logger that `is_required`. Any other's is a warning."""
        self.logger = logger
        self.first_attempt_done = threading.Event()
        self.refusal: BaseException | None = None  # why the logger could not be opened, if that was no outage
        self._run = run
        self._ledger_path = ledger_path
        self._say = say
        self._is_required = is_required
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._postponed: list[Job] = []
        self._postponed_records: list[Record] = []
        self._give_up_at: float | None = None
        self._is_closing = threading.Event()
        self._is_abandoned = False
        self._is_unreachable = False
        self._warned_of_refusal = False
        self._thread = threading.Thread(target=self._drain, name=f"logger {logger.title}", daemon=True)
        self._thread.start()

    def call(self, job: Job) -> None:
        """For what is not sent again by a later process, such as samples and events."""
        self._queue.put(partial(self._send_or_postpone, job))

    def log_metrics(self, record: Record) -> None:
        self._queue.put(partial(self._send_records, [record]))

    def catch_up(self, history: Sequence[Record]) -> None:
        """Makes the logger agree with `history`, which is all that the run folder has now, in the order of steps."""
        self._queue.put(partial(self._catch_up, history))

    def close(self, status: str, report: Path | None, patience: float) -> None:
        """An outage that lasts for `patience` more seconds ends the delivery."""
        self.call(partial(self.logger.log_status, status))
        if report:  # after the status, which should not wait for an artifact store
            self.call(partial(self.logger.log_report, report))
        self._queue.put(self._retry_postponed)
        self.call(self.logger.close)
        self._queue.put(None)
        self._give_up_at = time.monotonic() + patience
        self._is_closing.set()

    def join(self, deadline: float) -> None:
        """After this the logger gets no further call, since another run may open the same folder."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._abandon("has not taken everything")

    def _drain(self) -> None:
        with suppress(_Abandoned):
            self._send(self._open, waits=True)
            if self.refusal:
                return
            for job in iter(self._queue.get, None):
                job()

    def _open(self) -> None:
        destination = self.logger.open(self._run, self._say)
        received = self.logger.records_received()
        self._stop_if_abandoned()
        self._ledger = Ledger(self._ledger_path, destination, received)

    def _catch_up(self, history: Sequence[Record]) -> None:
        self._postponed_records = []  # those that survive are in the history, and not in the ledger
        if self._ledger.is_new:
            self._send(lambda: self._ledger.add([record for record in history if self.logger.holds(record)]), True)
            self._ledger.is_new = False
        if (outdated := self._ledger.first_outdated_step(history)) is not None:
            self._send(partial(self.logger.rewind, outdated - 1), waits=True)
            self._ledger.rewind(outdated - 1)
        self._send_records(self._ledger.unsent(history))

    def _send_records(self, records: Sequence[Record]) -> None:
        for batch in self._batches(records):
            if self._send(partial(self.logger.log_metrics, batch), waits=True):
                self._ledger.add(batch)
            else:
                self._postponed_records = [*self._postponed_records, *batch][-_MAX_POSTPONED:]

    def _send_or_postpone(self, job: Job) -> None:
        if not self._send(job, waits=False):
            self._postponed = [*self._postponed, job][-_MAX_POSTPONED:]

    def _retry_postponed(self) -> None:
        """One more try for each. The user has been told of them."""
        for batch in self._batches(self._postponed_records):
            self._stop_if_abandoned()
            with suppress(Exception, SystemExit):
                self.logger.log_metrics(batch)
                self._stop_if_abandoned()
                self._ledger.add(batch)
        for job in self._postponed:
            self._stop_if_abandoned()
            with suppress(Exception, SystemExit):
                job()

    def _batches(self, records: Sequence[Record]) -> list[Sequence[Record]]:
        size = self.logger.records_per_call
        return [records[start : start + size] for start in range(0, len(records), size)]

    def _send(self, job: Job, waits: bool) -> bool:
        """Tries until the job succeeds, is refused, or has failed several times while the destination was up.

        Where the logger cannot tell whether that is up, a job that `waits` takes it to be down, and any other to be up.
        Returns whether the job succeeded.
        """
        failures = 0
        pause = _RETRY_SECONDS
        while True:
            self._stop_if_abandoned()
            error = self._attempt(job)
            self._stop_if_abandoned()
            if error is None:
                self._is_unreachable = False
                return True
            is_outage = self.logger.is_outage(error)
            is_up = is_outage and job != self._open and self.logger.answers()
            if is_up or (is_up is None and not waits):
                failures += 1
            elif is_outage:
                self._note_outage(error)
            if not is_outage or failures >= _TRIES:
                self._warn_of_refusal(error)
                return False
            time.sleep(_RETRY_SECONDS)
            self._is_closing.wait(pause - _RETRY_SECONDS)
            pause = max(_RETRY_SECONDS, min(2 * pause, self.logger.longest_pause))

    def _attempt(self, job: Job) -> BaseException | None:
        try:
            job()
        except (Exception, SystemExit) as error:  # each logger has its own
            if job == self._open and not self.logger.is_outage(error):
                self.refusal = error
            return error
        finally:
            self.first_attempt_done.set()
        return None

    def _note_outage(self, error: BaseException) -> None:
        if not self._is_unreachable:
            self._is_unreachable = True
            self._say(
                f"{self.logger.title} cannot be reached. Training goes on, and its metrics will follow. "
                f"{one_line(error)}"
            )
        if self._give_up_at and time.monotonic() > self._give_up_at:
            self._abandon("is still unreachable")
            raise _Abandoned

    def _warn_of_refusal(self, error: BaseException) -> None:
        title = self.logger.title
        if self.refusal:
            if not self._is_required:
                self._say(f"Warning: {title} cannot be opened, so training goes on without it. {one_line(error)}")
        elif not self._warned_of_refusal:
            self._warned_of_refusal = True
            self._say(f"{title} refused something, which the run folder still has. {one_line(error)}")

    def _abandon(self, why: str) -> None:
        self._is_abandoned = True
        self._say(f"{self.logger.title} {why}. Run the same command again to send it the rest.")

    def _stop_if_abandoned(self) -> None:
        if self._is_abandoned:
            raise _Abandoned


class _Abandoned(BaseException):
    """Ends a delivery's thread."""
