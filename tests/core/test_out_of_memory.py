import numpy as np
import pytest
import torch
from backend_suite import as_batch, on_ranks
from memory_suite import (
    Trial,
    assert_same_step,
    check_every_pass,
    check_leaving,
    check_limits,
    check_updates,
    collect_faster,
    failing,
    state_of,
)
from post_training_suite import save_adapter
from torch._subclasses.fake_tensor import FakeTensorMode

from baton.actors.train.memory.host import HostCopy
from baton.actors.train.parallel.agreement import is_out_of_memory
from baton.actors.train.parallel.sharding import full_tensor


def test_one_rank_makes_the_same_update_after_running_out_of_memory(model_folder):
    check_updates(model_folder())


def test_experts_are_counted_once(model_folder):
    trial = Trial(model_folder("qwen3_moe"), algorithm={"minibatches": 2})
    with failing(trial.backend.policy) as passes:
        undisturbed = trial.step()
    assert "experts/idle" in undisturbed[0]
    for number in (1, len(passes) // 2):  # in the old log-probs of the second minibatch, and in the first update
        trial.restart()
        with failing(trial.backend.policy, [number]):
            assert_same_step(trial.step(), undisturbed, retries=1)


def test_the_cpus_own_error_is_recognised():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(too_large.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def check_starting_adapter(folder, adapter):
    """The reference of such a run is the policy with other adapters swapped in, and they must be swapped out again."""
    trial = Trial(folder, lora=adapter, algorithm={"kl_coef": 0.3})
    _, trained = trial.step()
    expected = trial.learner.logprobs(*as_batch(trial.episodes), "reference", 1.0)
    with failing(trial.backend.policy, [0], layer=1):
        found = trial.learner.logprobs(*as_batch(trial.episodes), "reference", 1.0)
    assert np.allclose(np.concatenate(found), np.concatenate(expected), atol=1e-5)
    torch.testing.assert_close(state_of(trial.learner), trained, rtol=0, atol=0)


def check_leaving_a_gpu(folder):
    """A DTensor that says it is on a GPU needs none. With its shard on the host, it is what a move must not leave."""
    sharded = next(iter(Trial(folder).backend.trained().values()))
    with FakeTensorMode():
        moved = torch.Tensor._make_wrapper_subclass(type(sharded), sharded.shape, device="cuda:0", requires_grad=True)
    moved._spec, moved._local_tensor = sharded._spec, sharded._local_tensor.clone()
    host = HostCopy(torch.device("cpu"))
    host.move_out([moved])
    assert moved.is_cpu and moved.requires_grad
    assert torch.equal(full_tensor(moved, torch.float32), full_tensor(sharded, torch.float32))


def on_two_ranks(folder, adapter, scratch):
    from torch.distributed.fsdp import FSDPModule

    collect_faster()
    check_updates(folder)
    check_every_pass(folder)
    check_limits(folder)
    check_starting_adapter(folder, adapter)
    check_leaving(folder, scratch)
    check_leaving_a_gpu(folder)
    check_updates(folder, shard_size=1, offload=True)
    if hasattr(FSDPModule, "reset_iter_state"):  # as before torch 2.13
        del FSDPModule.reset_iter_state
    check_updates(folder, activation_checkpointing=True, context_parallel=2)


@pytest.mark.slow
def test_two_ranks_survive_an_error_in_one_and_can_leave_their_devices(model_folder, tmp_path):
    on_ranks(2, on_two_ranks, model_folder(), save_adapter(model_folder(), tmp_path))
