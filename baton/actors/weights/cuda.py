"""The two things that a link needs from CUDA: an NCCL group that can fail alone, and memory that can be shared."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_VARIABLE_LOCK = threading.Lock()  # a train rank opens its links on several threads


def nccl_group(store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """A group whose failure raises RuntimeError in the thread that waits on it, and harms nothing else.

    By default torch's watchdog thread ends the whole process when any group fails or is aborted. A group in blocking
    mode has no watchdog, whatever TORCH_NCCL_ASYNC_ERROR_HANDLING says. The trainers' own groups keep theirs.
    """
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _blocking_mode():
        group = dist.ProcessGroupNCCL(store, rank, size, options)
    # Connecting cannot be aborted. Left until the first transfer, it would hang training if the peer died just then.
    group.eager_connect_single_device(torch.device("cuda", device.index or 0))
    return group


@contextmanager
def _blocking_mode() -> Iterator[None]:
    """A group reads the variable once, as it is constructed."""
    with _VARIABLE_LOCK:
        before = os.environ.get(_BLOCKING_WAIT)
        os.environ[_BLOCKING_WAIT] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_BLOCKING_WAIT]
            else:
                os.environ[_BLOCKING_WAIT] = before


def without_expandable_segments(settings: str) -> str:
    """The same settings of torch's allocator, with that option off."""
    return re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)


def shareable_buffer(size: int, device: torch.device) -> Tensor:
    """Bytes that another process can open through CUDA IPC.

    Opening an expandable segment needs the right to trace its owner, which containers seldom give.
    """
    settings = _allocator_settings()
    plain = without_expandable_segments(settings)
    if plain == settings:
        return torch.empty(size, dtype=torch.uint8, device=device)
    _say_once("expandable_segments is off for the buffers that carry weights to an engine on the same GPU.")
    torch._C._accelerator_setAllocatorSettings(plain)  # all of them, since it resets any option that is left out
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def _allocator_settings() -> str:
    """Older versions of torch cannot be asked."""
    live = getattr(torch._C, "_accelerator_getAllocatorSettings", str)()
    return live or next(filter(None, map(os.environ.get, ALLOCATOR_VARIABLES)), "")


@cache
def _say_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
