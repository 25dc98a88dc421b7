"""Communication between the train ranks. Each function also works in a process that has no process group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from baton.actors.train.parallel.agreement import agree
from baton.errors import BatonError, StepRefused


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def all_reduce(values: torch.Tensor, op: str = "SUM") -> torch.Tensor:
    """In place, over all ranks. A sum over episodes or shards belongs to a group of the mesh instead."""
    if world_size() == 1:
        return values
    if values.is_cpu and dist.get_backend() == "nccl":  # they come from offloaded weights, which NCCL cannot reach
        return values.copy_(all_reduce(values.cuda(), op))
    agree()
    dist.all_reduce(values, getattr(dist.ReduceOp, op))
    return values


def all_to_all(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> list[torch.Tensor]:
    """Sends `tensor[r]` to the group's rank r, and returns what each rank sent to this one, in the same shapes.

    Apart from FSDP's, this is the only collective inside a pass. It has all its buffers before it sends anything.
    """
    outgoing = [tensor.contiguous() for tensor in tensors]
    incoming = [tensor.new_empty(tensor.shape) for tensor in outgoing]
    agree()
    for received, sent in zip(incoming, outgoing):
        dist.all_to_all_single(received, sent, group=group)
    return incoming


def first_failure(message: str | None, device: torch.device) -> str | None:
    """Collective. The message of the lowest rank that has one."""
    if world_size() == 1:
        return message
    source = int(all_reduce(torch.tensor(world_size() if message is None else rank(), device=device), "MIN"))
    if source == world_size():
        return None
    messages = [message]
    dist.broadcast_object_list(messages, source)
    return messages[0]


@contextmanager
def refusing_together(device: torch.device) -> Iterator[None]:
    """Collective. If the block raises a BatonError on any rank, every rank raises StepRefused with its message.

    The block must make no collective call, because a rank that has raised would be missing from it.
    """
    message = None
    try:
        yield
    except BatonError as error:
        message = str(error)
    if (message := first_failure(message, device)) is not None:
        raise StepRefused(message)
