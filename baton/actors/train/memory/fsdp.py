"""What FSDP2 needs so that a pass can be given up half way: a vote before its collective calls, and a clean start."""

from __future__ import annotations

from typing import Any

import torch

from baton.actors.train.parallel.agreement import agree
from baton.actors.train.policy import Policy


def vote_before_collectives(policy: Policy) -> None:
    """Hybrid sharding's all-reduce follows the reduce-scatter with nothing allocated between, so they share a vote."""
    for module in _sharded_modules(policy):
        from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

        reduction = _VoteBeforeCall if policy.mesh.shard.size > 1 else _VoteAfterAllocating
        module.set_custom_all_gather(_VoteBeforeCall(DefaultAllGather()))
        module.set_custom_reduce_scatter(reduction(DefaultReduceScatter()))


def forget_pass(policy: Policy) -> None:
    """Drops all that FSDP holds of a pass that an exception has ended. The device must be idle."""
    for module in _sharded_modules(policy):
        state = module._get_fsdp_state()
        if not state._is_root:  # before the first pass there is no root, and nothing to drop
            continue
        groups = [group for each in state._state_ctx.all_states if (group := each._fsdp_param_group)]
        if hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        else:
            _reset_by_hand(state, groups)
        # torch's reset keeps these. A whole gradient that was not yet reduced would be added to the next pass's.
        for parameter in (parameter for group in groups for parameter in group.fsdp_params):
            parameter.free_unsharded_param()
            if hasattr(parameter, "_unsharded_param"):
                parameter.unsharded_param.grad = None


def _reset_by_hand(root: Any, groups: list[Any]) -> None:
    """For torch before 2.13, which has no `reset_iter_state`."""
    idle = type(root._training_state).IDLE
    for state in root._state_ctx.all_states:
        state._training_state = idle
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False
    root._comm_ctx.lazy_init(root._device)  # this empties its buffers and its record of the forward pass
    for group in groups:
        group._training_state = idle
        group._all_gather_result = None
        group._all_reduce_state = None
        group._post_forward_indices.clear()
        group.reshard()


def _sharded_modules(policy: Policy) -> list[Any]:
    return [module for module in policy.modules() if hasattr(module, "set_custom_all_gather")]


class _VoteBeforeCall:
    """One of FSDP's collectives. FSDP has allocated both of its buffers by the time it makes the call."""

    def __init__(self, collective: Any) -> None:
        self._collective = collective

    def allocate(self, *arguments: Any, **options: Any) -> torch.Tensor:
        return self._collective.allocate(*arguments, **options)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        agree()
        return self._collective(*arguments, **options)


class _VoteAfterAllocating(_VoteBeforeCall):
    """With `shard_size: 1`, FSDP allocates a reduce-scatter's buffers, and then goes straight to the all-reduce."""

    def allocate(self, *arguments: Any, **options: Any) -> torch.Tensor:
        buffer = super().allocate(*arguments, **options)
        agree()
        return buffer
