"""Sending weights from one train rank to the ranks of one rollout replica, in bounded buckets.

Each replica has a link of its own, so one that dies breaks no other. Headers travel over gloo. The bytes travel over
gloo between CPUs, over NCCL between GPUs, and through CUDA IPC to a rank on the sender's own GPU, since NCCL refuses
two ranks on one device.
"""

from __future__ import annotations

import hashlib
import json
import math
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.actors.threads import half_the_threads
from baton.actors.weights.cuda import nccl_group, shareable_buffer
from baton.errors import WeightUpdateError
from baton.types import Receipt

BUCKET_BYTES = 256 << 20  # on GPUs. A larger tensor travels alone.
CPU_BUCKET_BYTES = 16 << 20  # small enough to stay in the processor's cache between copies

_CLOSED: list[Link] = []  # kept, because freeing a gloo group blocks until its last operation has timed out

NamedWeight = tuple[list[str], Tensor]  # a tied tensor has several names


@dataclass(frozen=True)
class Address:
    """Where a link's rendezvous store listens."""

    host: str
    port: int


def host_store(host: str, timeout: float) -> tuple[dist.TCPStore, Address]:
    """A rendezvous on a port that is bound before it is published, and on `host` alone."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    wait = timedelta(seconds=timeout)
    store = dist.TCPStore(
        host, port, is_master=True, timeout=wait, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, Address(host, port)


def join_store(address: Address, timeout: float) -> dist.TCPStore:
    return dist.TCPStore(address.host, address.port, timeout=timedelta(seconds=timeout))


class Checksum:
    """A checksum of named tensors' bits. It uses integer sums, which are the same in any order and on any device."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, names: list[str], tensor: Tensor) -> None:
        integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
        self._sums |= dict.fromkeys(names, tensor.view(integer).sum(dtype=integer))

    def receipt(self, version: int) -> Receipt:
        sums = sorted((name, int(total)) for name, total in self._sums.items())
        return Receipt(version, hashlib.sha256(json.dumps(sums).encode()).hexdigest()[:16])


class Link:
    """A process group for weights: rank 0 sends, and the others receive. All ranks must construct it together."""

    def __init__(self, store: Any, rank: int, size: int, host: str, device: torch.device, timeout: float) -> None:
        wait = timedelta(seconds=timeout)
        self._store = store
        self._rank = rank
        self._device = device
        options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = wait
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        self._gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, options)
        store.set(f"device/{rank}", str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "")
        gpus = [store.get(f"device/{other}") for other in range(size)]
        self._uses_gpus = all(gpus)
        self.uses_ipc = self._uses_gpus and gpus[0] in gpus[1:]
        self._shares_gpu = self._uses_gpus and rank > 0 and gpus[rank] == gpus[0]
        nccl_ranks = [other for other in range(size) if other == 0 or gpus[other] != gpus[0]]
        self._nccl: Any = None
        if self._uses_gpus and len(nccl_ranks) > 1 and rank in nccl_ranks:
            nccl_store = dist.PrefixStore("nccl", store)
            self._nccl = nccl_group(nccl_store, nccl_ranks.index(rank), len(nccl_ranks), device, wait)
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def send(self, header: dict[str, Any], data: Tensor | None = None) -> None:
        if data is not None and self.uses_ipc:
            torch.cuda.synchronize(self._device)
            handle = data.untyped_storage()._share_cuda_()[1:]
            header = header | {"ipc": [{"hex": item.hex()} if isinstance(item, bytes) else item for item in handle]}
        encoded = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
        self._broadcast(torch.tensor([len(encoded)]))
        self._broadcast(encoded)
        if data is None:
            return
        if not self._uses_gpus:
            self._broadcast(data.cpu())
            return
        self._wait(self._gloo.barrier())  # a receiver that has died shows here, where NCCL would wait for it
        if self._nccl:
            self._nccl.broadcast(data, 0).wait()
        self._wait(self._gloo.barrier())  # the receivers are done with the buffer

    @half_the_threads()
    def receive(self, load: Callable[[list[NamedWeight]], None]) -> int:
        """Calls `load` on each bucket, whose tensors last only for that call. Returns the sender's version."""
        failure: Exception | None = None
        while "version" not in (header := self._receive_header()):
            data = self._receive_data(header)
            try:
                if failure is None:
                    load(_unpack(header["tensors"], data.to(self._device)))
            except Exception as error:  # keep reading, so that the sender is not left waiting
                failure = error
            del data
            if self._uses_gpus:
                torch.cuda.synchronize(self._device)
                self._wait(self._gloo.barrier())
        self._buffer = torch.empty(0, dtype=torch.uint8)
        if failure is not None:
            raise WeightUpdateError(f"The engine could not load version {header['version']}: {failure}") from failure
        return header["version"]

    def close(self) -> None:
        """From any thread. Ends a wait on the link, which gloo itself does not always do when the peer dies."""
        if self not in _CLOSED:
            _CLOSED.append(self)
            if self._nccl:
                self._nccl.abort()

    def _wait(self, work: Any) -> None:
        while not work.is_completed():
            if self in _CLOSED:
                raise RuntimeError("the link was closed")
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=0.2))
        work.wait()

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._wait(self._gloo.broadcast(tensor, 0))
        return tensor

    def _receive_header(self) -> dict[str, Any]:
        size = int(self._broadcast(torch.zeros(1, dtype=torch.int64)))
        return json.loads(self._broadcast(torch.empty(size, dtype=torch.uint8)).numpy().tobytes())

    def _receive_data(self, header: dict[str, Any]) -> Tensor:
        size = header["bytes"]
        if self._uses_gpus:
            self._wait(self._gloo.barrier())
        if self._shares_gpu:
            handle = [bytes.fromhex(item["hex"]) if isinstance(item, dict) else item for item in header["ipc"]]
            storage = torch.UntypedStorage._new_shared_cuda(self._device.index or 0, *handle)
            return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)[:size]
        if len(self._buffer) < size:
            del self._buffer  # so that the two are never held at once
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device if self._uses_gpus else "cpu")
        if self._uses_gpus:
            self._nccl.broadcast(self._buffer[:size], 0).wait()
            return self._buffer[:size]
        return self._broadcast(self._buffer[:size])


@half_the_threads()
def send_weights(
    weights: Iterable[NamedWeight], version: int, links: dict[int, Link], bucket_bytes: int | None = None
) -> tuple[Receipt, list[int]]:
    """Sends on every link. Returns what was sent, and the keys of the links that broke on the way.

    `weights` is read to its end even with no links, because gathering a sharded tensor takes every train rank.
    """
    checksum = Checksum()
    broken = list[int]()

    def send(header: dict[str, Any], data: Tensor | None = None) -> None:
        for key in links.keys() - broken:
            try:
                links[key].send(header, data)
            except RuntimeError:
                broken.append(key)
                links[key].close()  # or a broadcast that was under way would keep the GPU waiting

    for entries, data in _buckets(weights, bucket_bytes, shared=any(link.uses_ipc for link in links.values())):
        for names, tensor in _unpack(entries, data):
            checksum.add(names, tensor)
        send({"tensors": entries, "bytes": len(data)}, data)
    send({"version": version})
    return checksum.receipt(version), broken


def _buckets(weights: Iterable[NamedWeight], limit: int | None, shared: bool) -> Iterator[tuple[list[Any], Tensor]]:
    """Copies tensors into one buffer, which is used again for the next bucket.

    A tensor that is larger goes out from where it lies, unless the bytes must be `shared` through CUDA IPC.
    """
    entries: list[Any] = []
    buffer = torch.empty(0, dtype=torch.uint8)
    used = 0
    for names, tensor in weights:
        limit = limit or (BUCKET_BYTES if tensor.is_cuda else CPU_BUCKET_BYTES)
        if entries and used + tensor.nbytes > limit:
            yield entries, buffer[:used]
            entries = []
            used = 0
        entry = [names, list(tensor.shape), str(tensor.dtype).removeprefix("torch."), used]
        if tensor.nbytes > limit and not shared:
            yield [entry], tensor.detach().contiguous().view(-1).view(torch.uint8)
            continue
        if len(buffer) < (size := max(limit, tensor.nbytes)):
            del buffer  # so that the two are never held at once
            buffer = shareable_buffer(size, tensor.device) if shared else tensor.new_empty(size, dtype=torch.uint8)
        entries.append(entry)
        _unpack([entry], buffer)[0][1].copy_(tensor)
        used += math.ceil(tensor.nbytes / 16) * 16  # keeps each tensor aligned
    if entries:
        yield entries, buffer[:used]


def _unpack(entries: list[Any], data: Tensor) -> list[NamedWeight]:
    unpacked = []
    for names, shape, dtype_name, start in entries:
        dtype = getattr(torch, dtype_name)
        unpacked.append((names, data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)))
    return unpacked


def receive_into(model: torch.nn.Module, link: Link) -> Receipt:
    """Loads an update of every weight into a transformers model."""
    return receive_tensors(model.state_dict(keep_vars=True), link)


@torch.no_grad()
def receive_tensors(targets: dict[str, Tensor], link: Link) -> Receipt:
    """Copies an update into the tensors of the same names. The receipt is read back from those that are parameters.

    Buffers arrive in float32, and a model may hold one in its own dtype, so theirs is of what arrived.
    """
    missing = set(targets)
    checksum = Checksum()

    def load(bucket: list[NamedWeight]) -> None:
        for names, tensor in bucket:
            if unknown := [name for name in names if name not in targets or targets[name].shape != tensor.shape]:
                raise KeyError(f"its model has no tensor {unknown[0]} of shape {list(tensor.shape)}")
            for target in {targets[name] for name in names}:
                target.copy_(tensor)
                held = target.to(tensor.dtype) if isinstance(target, torch.nn.Parameter) else tensor
                checksum.add([name for name in names if targets[name] is target], held)
            missing.difference_update(names)

    version = link.receive(load)
    if missing:
        raise WeightUpdateError(f"Version {version} of the weights lacks {', '.join(sorted(missing)[:5])}.")
    return checksum.receipt(version)
