"""Offloading under NCCL, and context parallelism with the GPU's attention kernels."""

import pytest
import reference
import tiny
import torch
from backend_suite import LR, make_episodes, on_ranks, start, train_on, weights_of
from preset_suite import check_case

from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.actors.train.parallel.sharding import local_shard

pytestmark = tiny.needs_gpu
DEVICE = "cuda"


def offloaded_steps(folder, scratch):
    check_case("ppo", folder, DEVICE, 4096, scratch, offload=True)  # a critic and a reference are offloaded too

    episodes = make_episodes(reference.load(folder), [[0.0, 1.0, 0.5]])
    runs = [start(folder, DEVICE, "bfloat16", optimizer="adamw", lr=1e-3, offload=each) for each in (True, False)]
    (offloaded, learner), (resident, other_learner) = runs
    train_on(other_learner, episodes)
    assert save_tensors(resident.tensors(), f"{scratch}/resident", lambda: None) is None
    load_tensors(offloaded.tensors(), f"{scratch}/resident", lambda: None)
    assert reference.largest_difference(weights_of(offloaded), weights_of(resident)) == 0
    norms = [train_on(each, episodes, 2).metrics["grad_norm"] for each in (learner, other_learner)]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)
    assert all(local_shard(tensor).is_cpu for tensor in offloaded.tensors().values())
    assert all(tensor.device.type == DEVICE for tensor in weights_of(offloaded).values())


def test_one_rank_trains_with_its_weights_on_the_host(model_folder):
    on_ranks(1, offloaded_steps, model_folder(), backend="nccl")


def shared_step(folder, episodes, scratch):
    backend, learner = start(folder, DEVICE, context_parallel=2)
    metrics = train_on(learner, episodes).metrics
    return metrics, {name: tensor.cpu().numpy() for name, tensor in weights_of(backend).items()}


def test_two_context_ranks_on_one_card_make_the_plain_update_for_a_long_tree(model_folder):
    model = reference.load(model_folder())
    episodes = make_episodes(model, [[0.0, 1.0, 0.2]], lengths=(900, 801, 700))
    (metrics, weights), _ = on_ranks(2, shared_step, model_folder(), episodes)
    reference.sgd_step(model, episodes, LR)
    assert metrics["microbatches"] == 1
    assert metrics["logprob_error/max"] < 1e-3
    weights = {name: torch.from_numpy(array) for name, array in weights.items()}
    assert reference.largest_difference(weights, model.state_dict()) < 1e-4
