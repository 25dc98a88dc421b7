"""The train ranks' groups. The ranks form two grids: one says who holds which weights, the other who sees which tokens.

With 8 ranks, `shard_size: 4` and `context_parallel: 2`:

    weights    shard ->       tokens   context ->
    replicate  0 1 2 3        data     0 1
        |      4 5 6 7          |      2 3
        v                       v      4 5
                                       6 7

A row talks in every layer, so it is made of consecutive ranks, which placement keeps on one node.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from baton.actors.train.parallel.collectives import all_reduce, rank, world_size


@dataclass(frozen=True)
class Group:
    """This rank's row or column of a grid: `size` ranks that are `stride` apart."""

    size: int
    stride: int = 1

    @property
    def rank(self) -> int:
        """This rank's place in the group."""
        return rank() // self.stride % self.size

    def process_group(self) -> dist.ProcessGroup:
        """The first call makes the group, and is collective over all ranks."""
        return _process_group(dist.group.WORLD, self.size, self.stride)

    def sum(self, values: Tensor) -> Tensor:
        """Collective over all ranks, and in place. It is for figures that every such group has alike.

        All ranks get the first group's sum. Each group's own could differ by rounding, and they decide things by it.
        """
        is_in_first_group = rank() == self.rank * self.stride
        return all_reduce(values if is_in_first_group else values.zero_())


class Mesh:
    """Names this rank's groups. Making one is collective. A process that is alone has only groups of one."""

    def __init__(self, shard_size: int | None = None, context_parallel: int = 1) -> None:
        self.replicate, self.shard = _grid(shard_size or world_size())  # hold the same shard; hold one whole copy
        self.data, self.context = _grid(context_parallel)  # have different episodes; share each micro-batch
        if self.context.size > 1:
            self.context.process_group()  # now, so that no pass has to make it

    def for_weights(self, device: torch.device) -> DeviceMesh:
        """Collective. What FSDP shards over."""
        if self.replicate.size == 1:
            return DeviceMesh.from_group(self.shard.process_group(), device.type, mesh_dim_names=("shard",))
        groups = [self.replicate.process_group(), self.shard.process_group()]
        ranks = torch.arange(world_size()).view(self.replicate.size, self.shard.size)
        return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replicate", "shard"))


def _grid(width: int) -> tuple[Group, Group]:
    """This rank's column and row."""
    if world_size() == 1:
        return Group(1), Group(1)
    assert world_size() % width == 0, "the config's rules refuse a row that does not divide train.replicas"
    return Group(world_size() // width, stride=width), Group(width)


@cache
def _process_group(world: Any, size: int, stride: int) -> dist.ProcessGroup:
    """It has the world's backend and time limit. `init_device_mesh` would keep neither for ranks that share a GPU."""
    if size == world.size():
        return world
    members = torch.arange(world.size()).view(-1, size, stride).mT.reshape(-1, size)
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    mine, _ = dist.new_subgroups_by_enumeration(members.tolist(), timeout=world._get_backend(device).options._timeout)
    # NCCL takes its memory at a group's first call. For some groups that would be at the peak of a backward pass.
    dist.all_reduce(torch.zeros(1, device=device), group=mine)
    return mine
