"""Moving a train rank's state to the host's memory and back, so that a sampler on the same GPU can have the card."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64  # bytes, so that a tensor of any dtype can start where a storage's copy does


class HostCopy:
    """Holds tensors on the host while they are off the device. It lasts as long as the rank, and reuses its buffer.

    A tensor stays the same object, and reads and writes the host's copy meanwhile, so it can be sent, saved or loaded.
    Its storage on the device stays the same object too, at size 0, because FSDP has views of its own into it. So no
    pass may run until `move_back`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._copies: dict[torch.UntypedStorage, Tensor] = {}  # the bytes of each storage that was released
        self._moved: list[tuple[Tensor, Tensor]] = []  # each tensor, and what it was on the device
        self._sharded: list[Any] = []  # the DTensors among those that were given

    @property
    def is_in_use(self) -> bool:
        return bool(self._moved)

    def move_out(self, tensors: Iterable[Tensor]) -> None:
        """Does nothing if they are already out. Those on another device, such as offloaded weights, stay there."""
        if self.is_in_use:
            return
        tensors = list(tensors)
        shards = [shard for shard in dict.fromkeys(map(_own_shard, tensors)) if self._can_release(shard)]
        self._copies = self._make_room(list(dict.fromkeys(shard.untyped_storage() for shard in shards)))
        for storage, copy in self._copies.items():
            copy.copy_(_as_bytes(storage), non_blocking=True)
        self._wait_for_device()
        for shard in shards:
            self._moved.append((shard, shard.data))
            copy = self._copies[shard.untyped_storage()].view(shard.dtype)
            shard.data = copy.as_strided(shard.shape, shard.stride(), copy.storage_offset() + shard.storage_offset())
        self._sharded = [tensor for tensor in tensors if _own_shard(tensor) is not tensor]
        self._follow_shards()
        for storage in self._copies:
            storage.resize_(0)
        if self._device.type == "cuda":  # a workspace may lie in a large cached block, which it would keep on the card
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    def move_back(self) -> None:
        """Brings back what was written meanwhile too. Does nothing if no tensor is out."""
        if not self.is_in_use:
            return
        for storage, copy in self._copies.items():
            storage.resize_(copy.nbytes)
            _as_bytes(storage).copy_(copy, non_blocking=True)
        self._wait_for_device()
        for shard, on_device in self._moved:
            shard.data = on_device
        self._follow_shards()
        self._copies = {}
        self._moved = []
        self._sharded = []

    def _follow_shards(self) -> None:
        """A DTensor has a device of its own. If that is not its shard's, any view of it raises, even `detach`."""
        for tensor in self._sharded:
            tensor.data = type(tensor)(_own_shard(tensor).detach(), tensor._spec, requires_grad=False)

    def _can_release(self, shard: Tensor) -> bool:
        storage = shard.untyped_storage()
        return shard.device.type == self._device.type and storage.nbytes() > 0 and storage.resizable()

    def _make_room(self, storages: list[torch.UntypedStorage]) -> dict[torch.UntypedStorage, Tensor]:
        sizes = [storage.nbytes() + -storage.nbytes() % _ALIGNMENT for storage in storages]
        if sum(sizes) > len(self._buffer):
            self._buffer = torch.empty(sum(sizes), dtype=torch.uint8)
            if self._device.type == "cuda":
                _pin(self._buffer)
        parts = self._buffer[: sum(sizes)].split(sizes)
        return {storage: part[: storage.nbytes()] for storage, part in zip(storages, parts)}

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _own_shard(tensor: Tensor) -> Tensor:
    """The very object that a DTensor computes with. `to_local` may return another view of its storage."""
    return getattr(tensor, "_local_tensor", tensor)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _pin(buffer: Tensor) -> None:
    """In place. `pin_memory=True` would round the size up to a power of two, and never give the memory back."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)))
    storage = buffer.untyped_storage()  # the finalizer holds it, so that it is not freed while it is registered
    weakref.finalize(buffer, lambda: runtime.cudaHostUnregister(storage.data_ptr())).atexit = False
