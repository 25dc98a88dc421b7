"""Putting a policy on the train ranks' devices: FSDP2, mixed precision and activation checkpointing."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from baton.actors.train.lora import add_adapters
from baton.actors.train.parallel.collectives import world_size
from baton.actors.train.policy import Policy
from baton.config.schema import Config, ModelConfig
from baton.models.loading import load_model, restore_float32


def load_model_as_policy(config: ModelConfig, temperature: float, key: str = "model.name") -> Policy:
    """On the CPU. With several ranks the weights stay mapped from their files, until each rank copies out its shard."""
    policy = Policy(load_model(config, torch.float32 if world_size() == 1 else "auto", key), temperature).probe()
    restore_float32(policy.model)
    return policy


def load_policy(config: Config) -> Policy:
    """The model to train, on the CPU, with its adapters and activation checkpointing."""
    policy = load_model_as_policy(config.model, config.rollout.temperature)
    if config.lora.rank:
        add_adapters(policy.model, config.lora, config.model, config.seed)
    if config.train.activation_checkpointing:
        for layer in layers(policy):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return policy


def layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The repeated blocks: the members of the outermost module lists."""
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in layers(child)]


def shard(policy: Policy, device: torch.device, dtype: torch.dtype) -> Policy:
    """Gives the policy float32 master weights on `device`, and makes it compute in `dtype`."""
    if world_size() == 1 and dtype == torch.float32:
        return policy.to(device)
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    assert dist.group.WORLD is not None, "sharding and mixed precision need a process group, even of one rank"
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in layers(policy):
        fully_shard(_in_float32(layer), mesh=mesh, mp_policy=precision, reshard_after_forward=world_size() > 1)
    # The root stays gathered through a pass, which is what lets the policy call the output head by itself.
    fully_shard(_in_float32(policy), mesh=mesh, mp_policy=precision, reshard_after_forward=False)
    return policy


def reshard(policy: Policy) -> None:
    """Puts the sharded master weights back. A forward pass with no backward leaves gathered copies in their place."""
    for module in policy.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def _in_float32(module: torch.nn.Module) -> torch.nn.Module:
    for parameter in module.parameters():
        if parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()
    return module


def full_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Collective. A parameter gathered from every rank's shard, or the parameter itself if it is not sharded."""
    tensor = tensor.detach().to(dtype)
    if world_size() == 1 or not hasattr(tensor, "full_tensor"):
        return local_shard(tensor)
    if tensor.is_cuda and dist.get_backend() == "gloo":
        return _gather_over_gloo(local_shard(tensor), len(tensor))
    return tensor.full_tensor()


def _gather_over_gloo(mine: torch.Tensor, rows: int) -> torch.Tensor:
    """For ranks that share a GPU. They use gloo, on which `DTensor.full_tensor` does not support CUDA tensors."""
    rows_per_rank = math.ceil(rows / world_size())
    gathered = mine.new_empty(rows_per_rank * world_size(), *mine.shape[1:])
    padding = mine.new_zeros(rows_per_rank - len(mine), *mine.shape[1:])
    dist.all_gather(list(gathered.split(rows_per_rank)), torch.cat([mine, padding]))
    return gathered[:rows]


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
