"""Sending weights from one train rank to the ranks of one rollout replica, in bounded buckets.

Each replica has a link of its own, so one that dies breaks no other. Headers travel over gloo. Between CPUs the
bytes go through shared memory on one host, and over gloo otherwise. Between GPUs they go over NCCL, and through CUDA
IPC to a rank on the sender's own GPU, since NCCL refuses two ranks on one device.
"""

from __future__ import annotations

import json
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.actors.threads import half_the_threads
from baton.actors.weights.buckets import Allocate, Checksum, NamedWeight, fill_buckets, unpack
from baton.actors.weights.cuda import nccl_group, shareable_buffer
from baton.actors.weights.host_memory import HostBuffer, HostHandle
from baton.errors import WeightUpdateError
from baton.types import Receipt

_KEPT_BYTES = 256 << 20  # shared host memory up to this size lasts between updates, since first touching it is slow
_CLOSED: list[Link] = []  # kept, because freeing a gloo group blocks until its last operation has timed out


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
        self.uses_host_memory = not any(gpus) and _share_a_host(store, rank, size, host)
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._host_buffer: HostBuffer | None = None  # the sender's
        self._opened: tuple[HostHandle, Tensor] | None = None  # a receiver's view of that

    def host_buffer(self, size: int) -> HostBuffer:
        buffer = self._host_buffer
        if buffer is None or buffer.handle.size < size:
            buffer = self._host_buffer = HostBuffer(size)
        return buffer

    def send(self, header: dict[str, Any], data: Tensor | None = None) -> None:
        """Returns once the receivers no longer need `data`."""
        if data is not None and self.uses_ipc:
            torch.cuda.synchronize(self._device)
            handle = data.untyped_storage()._share_cuda_()[1:]
            header = header | {"ipc": [{"hex": item.hex()} if isinstance(item, bytes) else item for item in handle]}
        encoded = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
        self._broadcast(torch.tensor([len(encoded)]))
        self._broadcast(encoded)
        if data is None:
            if self._host_buffer and self._host_buffer.handle.size > _KEPT_BYTES:
                self._host_buffer = None
            return
        if self.uses_host_memory:
            self._wait(self._gloo.barrier())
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
                    load(unpack(header["tensors"], data.to(self._device)))
            except Exception as error:  # keep reading, so that the sender is not left waiting
                failure = error
            del data
            if self._uses_gpus:
                torch.cuda.synchronize(self._device)
            if self._uses_gpus or self.uses_host_memory:
                self._wait(self._gloo.barrier())
        self._buffer = torch.empty(0, dtype=torch.uint8)
        if self._opened and self._opened[0].size > _KEPT_BYTES:
            self._opened = None
        if failure is not None:
            raise WeightUpdateError(f"The engine could not load version {header['version']}: {failure}") from failure
        return header["version"]

    def close(self) -> None:
        """From any thread. Ends a wait on the link, which gloo itself does not always do when the peer dies."""
        if self not in _CLOSED:
            _CLOSED.append(self)
            self._host_buffer = None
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
        place = slice(header["offset"], header["offset"] + size)  # in memory that is shared
        if self.uses_host_memory:
            if not self._opened or self._opened[0] != HostHandle(*header["host"]):
                self._opened = HostHandle(*header["host"]), HostHandle(*header["host"]).open()
            return self._opened[1][place]
        if self._uses_gpus:
            self._wait(self._gloo.barrier())
        if self._shares_gpu:
            handle = [bytes.fromhex(item["hex"]) if isinstance(item, dict) else item for item in header["ipc"]]
            storage = torch.UntypedStorage._new_shared_cuda(self._device.index or 0, *handle)
            return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)[place]
        if len(self._buffer) < size:
            del self._buffer  # so that the two are never held at once
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device if self._uses_gpus else "cpu")
        if self._uses_gpus:
            self._nccl.broadcast(self._buffer[:size], 0).wait()
            return self._buffer[:size]
        return self._broadcast(self._buffer[:size])


def _share_a_host(store: Any, rank: int, size: int, host: str) -> bool:
    """Collective. Whether every rank has the sender's address, and can open its memory."""
    if rank == 0:
        try:
            trial = HostBuffer(1)
            store.set("trial", json.dumps([host, trial.handle]))
        except (AttributeError, OSError, RuntimeError):  # it is not Linux, or a container forbids it
            store.set("trial", json.dumps([None, None]))
    senders_host, handle = json.loads(store.get("trial"))
    store.set(f"shares/{rank}", "yes" if senders_host == host and HostHandle(*handle).can_be_opened() else "")
    return all([store.get(f"shares/{other}") for other in range(size)])  # noqa: C419, the trial must outlast them all


@half_the_threads()
def send_weights(
    weights: Iterable[NamedWeight], version: int, links: dict[int, Link], bucket_bytes: int | None = None
) -> tuple[Receipt, list[int]]:
    """Sends on every link. Returns what was sent, and the keys of the links that broke on the way.

    A bucket is gathered while the one before it is in flight. `weights` is read to its end even with no
    links, because gathering a sharded tensor takes every train rank.
    """
    checksum = Checksum()
    broken = list[int]()
    in_flight: list[Future[None]] = []
    in_use: HostBuffer | None = None  # held here too, since the link that owns it may close before the others

    def send(header: dict[str, Any], data: Tensor | None = None) -> None:
        for key in links.keys() - broken:
            try:
                links[key].send(header, data)
            except RuntimeError:
                broken.append(key)
                links[key].close()  # or a broadcast that was under way would keep the GPU waiting

    def wait() -> None:
        if in_flight:
            in_flight.pop().result()

    def in_host_memory(size: int, device: torch.device) -> Tensor:
        nonlocal in_use
        in_use = on_this_host[0].host_buffer(size)
        return in_use.data

    on_this_host = [link for link in links.values() if link.uses_host_memory]
    shared: Allocate | None = in_host_memory if on_this_host else None
    if any(link.uses_ipc for link in links.values()):
        shared = shareable_buffer
    with ThreadPoolExecutor(1, "weights") as sending:
        for entries, data in fill_buckets(weights, bucket_bytes, shared, wait):
            for names, tensor in unpack(entries, data):
                checksum.add(names, tensor)
            header = {"tensors": entries, "bytes": len(data), "offset": data.storage_offset()}
            if in_use:
                header["host"] = in_use.handle
            wait()
            in_flight.append(sending.submit(send, header, data))
            del data, tensor  # or they would keep a buffer that is being replaced
        wait()
    send({"version": version})
    return checksum.receipt(version), broken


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
