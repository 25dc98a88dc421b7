"""Memory that processes on one host share. It has no name in /dev/shm, so a killed process leaves nothing behind."""

from __future__ import annotations

import os
import uuid
import weakref
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor


class HostHandle(NamedTuple):
    """What another process needs to open a HostBuffer."""

    path: str
    name: str  # unique, since a later buffer or another host may have the same path
    size: int

    def can_be_opened(self) -> bool:
        """It cannot from another host, container or user."""
        with suppress(OSError):
            return self.name in os.readlink(self.path) and os.access(self.path, os.R_OK | os.W_OK)
        return False

    def open(self) -> Tensor:
        return torch.from_file(self.path, shared=True, size=self.size, dtype=torch.uint8)


class HostBuffer:
    """Bytes that can be opened for as long as this object lasts. It needs Linux."""

    def __init__(self, size: int) -> None:
        name = f"baton-{uuid.uuid4().hex}"
        descriptor = os.memfd_create(name)
        weakref.finalize(self, os.close, descriptor)
        self.handle = HostHandle(f"/proc/{os.getpid()}/fd/{descriptor}", name, size)
        self.data = self.handle.open()
