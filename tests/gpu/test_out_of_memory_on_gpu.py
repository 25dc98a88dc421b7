"""A real out-of-memory error from torch's allocator, and a trainer that really gives up its card."""

import pytest
import tiny
import torch
from backend_suite import as_batch, on_ranks, weights_of
from memory_suite import Trial, state_of

from baton.actors.train.parallel.collectives import rank, world_size
from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.errors import StepRefused

pytestmark = tiny.needs_gpu
SIZES = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 4, "initializer_range": 0.02}
MIB = 2**20


def long_episodes(count, length):
    """16,000 tokens have gigabytes of activations, and the model's weights take a tenth of one."""
    episodes = []
    rows = torch.randint(2, 300, (count, length), generator=torch.Generator().manual_seed(0))
    for index, ids in enumerate(rows.tolist()):
        mask = [0] * 11 + [1] * (length - 11)
        sequence = {"token_ids": ids, "loss_mask": mask, "logprobs": [0.0] * length, "versions": [0] * length}
        episodes.append({"group": 0, "index": index, "reward": index % 3, "sequences": [sequence]})
    return episodes


def limit_last_rank(size):
    torch.cuda.empty_cache()
    if rank() == world_size() - 1:
        torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)


def survive(folder, dtype, scratch):
    trial = Trial(folder, device="cuda", dtype=dtype, max_tokens_per_microbatch=16384, max_grad_norm=None)
    trial.episodes = long_episodes(32, 500)
    before = on_host(trial.backend)
    assert "memory/retries" not in trial.step()[0]
    expected = on_host(trial.backend)
    peak = torch.cuda.max_memory_allocated()

    trial.restart()
    limit_last_rank(0.7 * peak)
    metrics, _ = trial.step()
    assert metrics["memory/retries"] >= 1
    found = on_host(trial.backend)
    assert (found - expected).norm() < (1e-3 if dtype == "float32" else 0.05) * (expected - before).norm()
    assert "memory/retries" not in trial.step()[0]

    trial.episodes = long_episodes(2, 4000)
    torch.cuda.empty_cache()
    limit_last_rank(torch.cuda.memory_reserved() + 20 * MIB)
    with pytest.raises(StepRefused, match="one sequence in each micro-batch"):
        trial.step()
    return metrics["memory/microbatch_tokens"]


def on_host(backend):
    return torch.cat([tensor.cpu().flatten() for tensor in weights_of(backend).values()])


@pytest.mark.parametrize(("ranks", "dtype"), [(1, "bfloat16"), (2, "float32")])
def test_a_real_error_in_one_rank_leaves_the_same_update(model_folder, record_property, ranks, dtype):
    sizes = on_ranks(ranks, survive, model_folder(**SIZES), dtype, backend="nccl" if ranks == 1 else "gloo")
    assert len(set(sizes)) == 1
    record_property("micro-batch tokens that fitted", sizes[0])


def leave(folder, dtype, scratch):
    settings = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "optimizer": "adamw", "lr": 1e-4}
    trial = Trial(folder, device="cuda", dtype=dtype, max_tokens_per_microbatch=4096, **settings)
    learner = trial.learner
    state = {name: tensor.cpu() for name, tensor in trial.step()[1].items()}
    weights = on_host(trial.backend)
    held = torch.cuda.memory_allocated()

    learner.leave_device()
    left = torch.cuda.memory_allocated()  # cuBLAS's workspaces
    assert held - left > 6 * weights.nbytes / world_size()  # two models with AdamW's state, and the reference
    assert torch.cuda.memory_reserved() < left + weights.nbytes
    torch.cuda.reset_peak_memory_stats()
    assert all(tensor.is_cuda for _, tensor in trial.backend.weights(torch.float32))
    assert save_tensors(learner.tensors(), scratch, lambda: None) is None
    load_tensors(learner.tensors(), scratch, lambda: None)
    assert torch.cuda.max_memory_allocated() - left < weights.nbytes / 2
    assert torch.equal(on_host(trial.backend), weights)

    learner.logprobs(*as_batch(trial.episodes), "reference", 1.0)
    back = state_of(learner)
    assert all(tensor.is_cuda for tensor in back.values())
    torch.testing.assert_close(back, state, rtol=0, atol=0, check_device=False)
    assert trial.step(step=2)[0]["grad_norm"] > 0
    return held / MIB, left / MIB


@pytest.mark.parametrize(("ranks", "dtype"), [(1, "float32"), (1, "bfloat16"), (2, "bfloat16")])
def test_a_trainer_gives_up_its_card_and_gets_its_state_back(model_folder, record_property, ranks, dtype):
    (held, left), *_ = on_ranks(ranks, leave, model_folder(**SIZES), dtype, backend="nccl" if ranks == 1 else "gloo")
    record_property("MiB on the card, before and after leaving", f"{held:.0f}, {left:.0f}")
