"""Packing named tensors into buckets of bytes, and the checksum that both ends take of them."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from baton.types import Receipt

BUCKET_BYTES = 128 << 20  # on GPUs. A sender holds two, and a larger tensor travels alone.
CPU_BUCKET_BYTES = 64 << 20

NamedWeight = tuple[list[str], Tensor]  # a tied tensor has several names
Allocate = Callable[[int, torch.device], Tensor]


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


def fill_buckets(
    weights: Iterable[NamedWeight], limit: int | None, shared: Allocate | None, wait: Callable[[], None]
) -> Iterator[tuple[list[Any], Tensor]]:
    """Copies tensors into the two halves of a buffer in turn, so that one is filled while the other is in flight.

    `wait` must return once no bucket is in flight, and the caller must call it before it sends the next. A tensor
    that is larger than a half travels alone. It goes out from where it lies, unless the memory must be `shared`.
    """
    allocate = shared or (lambda size, device: torch.empty(size, dtype=torch.uint8, device=device))
    buffer = torch.empty(0, dtype=torch.uint8)
    entries: list[Any] = []
    start = used = 0
    for names, tensor in weights:
        limit = limit or (BUCKET_BYTES if tensor.is_cuda else CPU_BUCKET_BYTES)
        half = _aligned(limit)
        if entries and used + tensor.nbytes > limit:
            yield entries, buffer[start : start + used]
            entries, start, used = [], half - start, 0
        entry = [names, list(tensor.shape), str(tensor.dtype).removeprefix("torch."), used]
        is_large = tensor.nbytes > limit
        if is_large and not shared:
            yield [entry], tensor.detach().contiguous().view(-1).view(torch.uint8)
            wait()  # so that two large tensors are never held at once
            continue
        if is_large:
            wait()
        if len(buffer) < (size := max(2 * half, tensor.nbytes)):
            del buffer  # so that the two are never held at once
            buffer = allocate(size, tensor.device)
        unpack([entry], buffer[0 if is_large else start :])[0][1].copy_(tensor)
        if is_large:
            yield [entry], buffer[: tensor.nbytes]
            wait()
        else:
            entries.append(entry)
            used += _aligned(tensor.nbytes)
    if entries:
        yield entries, buffer[start : start + used]


def unpack(entries: list[Any], data: Tensor) -> list[NamedWeight]:
    unpacked = []
    for names, shape, dtype_name, start in entries:
        dtype = getattr(torch, dtype_name)
        unpacked.append((names, data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)))
    return unpacked


def _aligned(size: int) -> int:
    return math.ceil(size / 16) * 16
