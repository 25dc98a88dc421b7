"""Lets all train ranks leave a pass together when one of them runs out of memory.

A rank that raises in the middle of a pass would leave the others waiting in their next collective call. So, during an
attempt, the ranks vote before every such call, and once more at the end:

    rank 0    compute - vote - all-gather - compute --------- vote - raise
    rank 1    compute - vote - all-gather - out of memory --- vote - raise

A rank that has failed votes once, which meets whichever vote the others reach next. What must stay true:

- All ranks make the same number of votes, also where their collective calls are in different groups.
- Nothing is allocated on the device between a vote and its collective call.

Votes travel between the hosts, so none waits for the GPU, and each wait has the train group's time limit.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

# cuBLAS, cuDNN, Triton and torch's allocator for CPUs raise a plain RuntimeError.
_SIGNS = ("out of memory", "_STATUS_ALLOC_FAILED", "DefaultCPUAllocator: can't allocate memory")


class AttemptFailed(Exception):
    """Some rank ran out of memory. Every rank raises this at the same vote."""


class _State(Enum):
    CLOSED = auto()  # outside an attempt, or after its `commit`
    OPEN = auto()
    FAILED = auto()  # and all ranks know it


_state = _State.CLOSED  # not a thread's own, because the backward pass and Composer have other threads


@contextmanager
def attempt() -> Iterator[None]:
    """Collective. If any rank runs out of memory in the block before its `commit`, all raise AttemptFailed.

    On a rank that did, the exception's cause is the error that it met.
    """
    global _state
    _state = _State.OPEN
    try:
        yield
        commit()
    except Exception as error:
        if _state is _State.OPEN and is_out_of_memory(error):
            _any_rank(True)
            raise AttemptFailed from error
        if _state is _State.FAILED:  # a library may have wrapped the exception in its own
            raise AttemptFailed from None
        raise
    finally:
        _state = _State.CLOSED


def agree() -> None:
    """Comes right before each collective call that an attempt may make. Outside an attempt it does nothing."""
    global _state
    if _state is _State.OPEN and _any_rank(False):
        _state = _State.FAILED
    if _state is _State.FAILED:
        raise AttemptFailed


def commit() -> None:
    """Collective. The last vote of an attempt. It comes before anything that cannot be done twice."""
    global _state
    agree()
    _state = _State.CLOSED


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also true of an exception that was raised while such an error was being handled."""
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS):
        return True
    return is_out_of_memory(error.__context__)


def _any_rank(failed: bool) -> bool:
    """Collective."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return failed
    return _ballot_box(dist.group.WORLD).vote(failed)


class _BallotBox:
    """Counts votes in the train group's store. A gloo call would spin, which takes milliseconds on busy cores."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        shared: Any = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore("votes", shared.clone())  # a wait holds the connection, which NCCL also uses
        self._number = 0

    def vote(self, failed: bool) -> bool:
        """Waits for all ranks, and returns whether any has failed. The last to vote announces that, and tidies up."""
        self._number += 1
        tally, result = f"tally/{self._number}", f"result/{self._number}"
        base = self._ranks + 1  # the tally has two digits: the failures, and the votes
        failures, votes = divmod(self._store.add(tally, base * failed + 1), base)
        if votes < self._ranks:
            return int(self._store.get(result)) > 0
        self._store.set(result, str(failures))
        self._store.delete_key(tally)
        self._store.delete_key(f"result/{self._number - 1}")  # every rank has read it, since all have voted again
        return failures > 0


@cache
def _ballot_box(world: Any) -> _BallotBox:
    return _BallotBox(world.size())
