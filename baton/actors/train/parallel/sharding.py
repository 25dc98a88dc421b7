"""Putting a policy on the train ranks' devices: FSDP2, mixed precision, offloading and activation checkpointing."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from baton.actors.train.lora import add_adapters, base_name
from baton.actors.train.parallel.collectives import world_size
from baton.actors.train.parallel.mesh import Mesh
from baton.actors.train.policy import Policy
from baton.config.schema import Config, ModelConfig, TrainConfig
from baton.errors import ConfigError
from baton.models.loading import load_model, restore_float32, stays_in_float32

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13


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


def shard(policy: Policy, device: torch.device, dtype: torch.dtype, train: TrainConfig) -> Policy:
    """Collective. Spreads the policy over the ranks as `train` says, and makes it compute on `device` in `dtype`.

    Trained parameters get float32 master weights, and frozen ones are held in `dtype`.
    """
    policy.mesh = Mesh(train.shard_size, train.context_parallel)
    if policy.mesh.context.size > 1 and not policy.supports_packing:
        raise ConfigError(f"train.context_parallel: set it to 1. A model here must run {policy.path}.")
    on_gpu = device.type == "cuda"
    if world_size() == 1 and dtype == torch.float32 and not (train.offload and on_gpu):
        return policy.to(device)
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    assert dist.is_initialized(), "sharding, offloading and mixed precision need a process group, even of one rank"
    wrap = partial(
        fully_shard,
        mesh=policy.mesh.for_weights(device),
        mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=on_gpu) if train.offload else OffloadPolicy(),
    )
    held_in = _held_dtypes(policy.model, dtype)
    trained = [parameter.requires_grad for parameter in policy.parameters()]
    # A rank that holds all the master weights anyway keeps their cast copies for the backward pass.
    keeps_copies = policy.mesh.shard.size == 1 and all(trained) and not train.offload
    for layer in layers(policy):
        wrap(_cast(layer, held_in), reshard_after_forward=not keeps_copies)
    # The root stays gathered until the backward pass is over, since that calls the output head again.
    wrap(_cast(policy, held_in), reshard_after_forward=not any(trained))
    return policy


def reshard(policy: Policy) -> None:
    """Puts the sharded master weights back. A forward pass with no backward leaves gathered copies in their place."""
    for module in policy.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def _held_dtypes(model: torch.nn.Module, dtype: torch.dtype) -> dict[torch.Tensor, torch.dtype]:
    """FSDP wants one dtype only among trained parameters.

    Frozen vectors stay in float32 too. They cost next to nothing, and some checkpoints store them so, as decay rates.
    """
    held_in: dict[torch.Tensor, torch.dtype] = {}
    for name, parameter in model.named_parameters():
        is_exact = parameter.requires_grad or parameter.ndim < 2 or stays_in_float32(model, base_name(name) or name)
        held_in[parameter] = torch.float32 if is_exact else dtype
    return held_in


def _cast(module: torch.nn.Module, held_in: dict[torch.Tensor, torch.dtype]) -> torch.nn.Module:
    """Takes the module's parameters out of `held_in`, so that each whole one is freed as soon as it is sharded."""
    for parameter in module.parameters():
        if parameter in held_in:
            parameter.data = parameter.data.to(held_in.pop(parameter))
    return module


def full_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Collective. A parameter gathered from its shards, on the device that computes with it even if it is offloaded."""
    if not hasattr(tensor, "full_tensor"):
        return tensor.detach().to(dtype)
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    mine = local_shard(tensor.detach()).to(mesh.device_type, dtype)
    group = mesh.get_group(mesh.ndim - 1)  # of the ranks that hold one copy between them
    return mine if group.size() == 1 else _gather_rows(mine, len(tensor), group)


def _gather_rows(mine: torch.Tensor, rows: int, group: dist.ProcessGroup) -> torch.Tensor:
    """`DTensor.full_tensor` supports neither shards on the host under NCCL, nor shards on a GPU under gloo."""
    rows_per_rank = math.ceil(rows / group.size())
    gathered = mine.new_empty(rows_per_rank * group.size(), *mine.shape[1:])
    padding = mine.new_zeros(rows_per_rank - len(mine), *mine.shape[1:])
    _all_gather(gathered, torch.cat([mine, padding]), group)
    return gathered[:rows]


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
