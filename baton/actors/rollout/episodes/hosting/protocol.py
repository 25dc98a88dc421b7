"""What a replica and an episode worker say to each other. A seat is one episode's stay in one worker."""

from typing import Any, NamedTuple

BEAT_SECONDS = 0.1
FRAME = "baton_seat_"  # with a seat's number, it names the frame from which the worker calls that episode's code


class Call(NamedTuple):
    """Calls a method of the seat's `Calls`."""

    seat: int
    number: int
    method: str
    arguments: tuple[Any, ...]


class Cancel(NamedTuple):
    """Nobody waits for the seat's call any more."""

    seat: int


class Leave(NamedTuple):
    seat: int


class Answer(NamedTuple):
    number: int
    value: Any
    error: tuple[str, str, str] | None  # the exception's type, message and traceback


class Beat(NamedTuple):
    """How the worker is doing."""

    stuck_threads: list[int]  # on which an async function has not awaited since the last beat
    hogs: set[int]  # the seats whose blocking call has used much CPU time, which slows every other thread
    has_abandoned_call: bool  # one that timed out is still running
