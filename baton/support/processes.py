"""How child processes are set up: their allocator, and the tie to their parent's life."""

import ctypes
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_MALLOC = (
    *("arena_max=1", "mmap_max=0", f"trim_threshold={1 << 40}"),  # keep freed memory, or each step faults it in again
    *("tcache_count=0", "mxfast=0"),  # cached small blocks keep freed ones from merging, wasting a third of the heap
    "hugetlb=1",
)
# For a process that keeps its tensors in main memory. glibc reads it as the process starts.
TENSOR_ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC)}


def die_with_parent() -> None:
    """Holds even if the parent is killed outright, or this process is spinning. Does nothing outside Linux."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def process_trees(pids: Iterable[int]) -> list[psutil.Process]:
    """These processes and all their descendants, each parent before its children."""
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            found += [root, *root.children(recursive=True)]
    return found


def kill_and_wait(processes: list[psutil.Process], timeout: float = 10) -> None:
    """Returns once none of them runs. Reaping them is left to their parents."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + timeout
    for process in processes:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
