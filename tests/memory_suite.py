"""What every backend and layout must do when the last rank runs out of memory, and when it lends out its device."""

import gc
import itertools
import weakref
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import pytest
import reference
import torch
from backend_suite import as_batch, make_episodes, start, train_on, weights_of

from baton.actors.train import export
from baton.actors.train.parallel.collectives import rank, world_size
from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.actors.train.parallel.sharding import layers, local_shard, reshard
from baton.errors import BatonError, StepRefused

REWARDS = [[1.0, 0.0, 0.25, 0.5], [0.0, 2.0, 0.5, 1.0], [0.3, 0.1, 0.9, 0.0], [1.0, 0.2, 0.4, 0.0]]
TOKENS = 48
DEPEND_ON_PACKING = ("memory/", "microbatches", "tokens/packed", "composer/")


@cache
def episodes_of(folder):
    return make_episodes(reference.load(folder), REWARDS, lengths=(2, 12, 7, 3))


@cache
def reference_weights(folder):
    model = reference.load(folder)
    reference.sgd_step(model, episodes_of(folder), 0.1, clip=1.0)
    return model.state_dict()


def collect_faster():
    """For a rank's own process. Each retry runs the garbage collector, which then passes over the imports."""
    gc.freeze()


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@contextmanager
def failing(policy, passes=(), layer=0, backward=False):
    """On the last rank, the passes with these numbers fail half way through a layer. Yields each pass's activations.

    The backward pass fails after the layer's MLP has made its gradients, and before FSDP has reduced them.
    """
    seen = []

    def hook(module, inputs, output):
        if torch._C._current_graph_task_id() != -1:  # activation checkpointing is computing the layer again
            return
        seen.append(weakref.ref(output.untyped_storage()))
        if len(seen) - 1 in passes and rank() == world_size() - 1:
            output.register_hook(lambda _: run_out()) if backward else run_out()

    with layers(policy)[layer].self_attn.o_proj.register_forward_hook(hook):
        yield seen


def state_of(learner):
    return {name: local_shard(tensor).clone() for name, tensor in learner.tensors().items()}


def assert_same_step(found, expected, retries):
    """Each is a step's metrics and the state after it."""
    assert found[0].get("memory/retries", 0) == retries
    for name, value in expected[0].items():
        if not name.startswith(DEPEND_ON_PACKING):
            assert found[0][name] == pytest.approx(value, rel=1e-3, abs=1e-5), name
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=2e-5)


class Trial:
    """One learner that takes the same step again and again, from the same weights."""

    def __init__(self, folder, **settings):
        self._settings = {"max_tokens_per_microbatch": TOKENS, "lr": 0.1, "max_grad_norm": 1.0} | settings
        self._folder = folder
        self.episodes = episodes_of(folder)
        self.restart()

    def restart(self):
        self.backend, self.learner = start(self._folder, **self._settings)

    def step(self, **options):
        return train_on(self.learner, self.episodes, **options).metrics, state_of(self.learner)


def check_updates(folder, **settings):
    """An error in the forward pass, the backward pass and the last micro-batch leaves the reference's weights."""
    trial = Trial(folder, **settings)
    with failing(trial.backend.policy) as passes:
        undisturbed = trial.step()
    last = len(passes) - 1
    assert last > 0
    for number, layer, backward in [(0, 0, False), (1, 1, True), (last, 1, False), (last, 0, True)]:
        trial.restart()
        with failing(trial.backend.policy, [number], layer, backward) as passes:
            live_at_retry = []
            trial.backend.before_pass = lambda: live_at_retry.append(any(each() for each in passes[: number + 1]))  # noqa: B023
            disturbed = trial.step()
        assert_same_step(disturbed, undisturbed, retries=1)
        assert reference.largest_difference(weights_of(trial.backend), reference_weights(folder)) < 1e-5
        assert not live_at_retry[number + 1]
        assert disturbed[0]["memory/microbatch_tokens"] <= TOKENS // 2

    later, _ = trial.step()  # the size is remembered
    assert "memory/retries" not in later
    assert later["microbatches"] == disturbed[0]["microbatches"] > undisturbed[0]["microbatches"]


def check_every_pass(folder, **settings):
    """PPO with a reference and a teacher has every kind of pass, and updates that follow other updates."""
    algorithm = {"name": "ppo", "kl_coef": 0.1, "teacher_coef": 0.1, "minibatches": 2, "epochs": 2, "value_lr": 0.01}
    adam = {"optimizer": "adamw", "lr": 1e-3, "eps": 1e-3, "max_tokens_per_microbatch": 4096}
    trial = Trial(folder, algorithm=algorithm, teacher={"name": folder}, **adam | settings)
    undisturbed = trial.step()

    def policy_of(role):
        return trial.learner._critic.policy if role == "critic" else trial.learner._models.get(role).policy

    cases = [  # for each model, the number of its pass that fails
        {"policy": 1, "reference": 0, "teacher": 1, "critic": 0},  # before the updates
        {"policy": 4, "critic": 3},  # the policy's third update, and a later one of the critic's
    ]
    for case in cases:
        trial.restart()
        with ExitStack() as stack:
            for role, number in case.items():
                stack.enter_context(failing(policy_of(role), [number], layer=1, backward=number > 1))
            assert_same_step(trial.step(), undisturbed, retries=len(case))

    # The optimizer's state does not fit at first.
    trial.restart()
    calls, zeros_like = itertools.count(), torch.zeros_like

    def failing_zeros_like(tensor, **options):
        if isinstance(tensor, torch.nn.Parameter) and next(calls) == 5 and rank() == world_size() - 1:
            run_out()
        return zeros_like(tensor, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "zeros_like", failing_zeros_like)
        assert_same_step(trial.step(), undisturbed, retries=1)

    expected = trial.learner.logprobs(*as_batch(trial.episodes), "policy", 0.7)
    with failing(trial.backend.policy, [0]):
        found = trial.learner.logprobs(*as_batch(trial.episodes), "policy", 0.7)
    assert np.allclose(np.concatenate(found), np.concatenate(expected), atol=1e-5)
    assert trial.step()[0]["memory/retries"] == 1


def check_limits(folder, **settings):
    """A sequence that cannot fit is refused on all ranks, and an error in the user's loss is not blamed on it."""
    trial = Trial(folder, **settings)
    undisturbed = trial.step(loss="cross_entropy")
    trial.restart()
    advice = rf"(?s)one sequence in each.*train\.activation_checkpointing.*max_new_tokens.*rank {world_size() - 1}.*GiB"
    with failing(trial.backend.policy, range(100), backward=True), pytest.raises(StepRefused, match=advice):
        trial.step()

    calls = itertools.count()

    def loss(logprobs):
        return run_out() if next(calls) == 1 and rank() == world_size() - 1 else -logprobs

    disturbed = trial.step(loss=loss)
    assert disturbed[0]["memory/microbatch_tokens"] > TOKENS // 4  # the tries that were refused have not lowered it
    assert_same_step(disturbed, undisturbed, retries=1)

    trial = Trial(folder, algorithm={"epochs": 2}, **settings | {"max_tokens_per_microbatch": 4096})
    with failing(trial.backend.policy, range(1, 100)), pytest.raises(BatonError, match="already changed") as failure:
        trial.step()
    assert not isinstance(failure.value, StepRefused)


def check_leaving(folder, scratch, **settings):
    """While the state is on the host it can be sent, exported, saved and loaded, and training goes on bit for bit."""
    options = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "optimizer": "adamw", "lr": 1e-3} | settings
    stays, leaves, resumes = (Trial(folder, **options) for _ in range(3))
    leaves.learner.leave_device()  # before any pass, as at the start of a run
    torch.testing.assert_close(leaves.step()[1], stays.step()[1], rtol=0, atol=0)

    learner = leaves.learner
    models = [leaves.backend.policy, learner._critic.policy, learner._models.reference.policy]
    for model in models:
        reshard(model)
    held = [*learner.tensors().values(), *(parameter for model in models for parameter in model.parameters())]
    storages = [local_shard(tensor).untyped_storage() for tensor in held if tensor.ndim]
    if settings.get("backend") == "composer":  # on CPUs, weights that it does not shard stay mapped from their files
        storages = [storage for storage in storages if storage.resizable()]
    sizes = [storage.nbytes() for storage in storages]
    buffer = learner._host._buffer.data_ptr()
    learner.leave_device()
    learner.leave_device()
    assert sum(sizes) > 0 == sum(storage.nbytes() for storage in storages)
    assert learner._host._buffer.data_ptr() == buffer
    assert reference.largest_difference(weights_of(leaves.backend), weights_of(stays.backend)) == 0
    assert list(export.model_files(leaves.backend, leader=True)) == list(export.model_files(stays.backend, leader=True))
    assert leaves.backend.weights_are_finite()
    assert save_tensors(learner.tensors(), scratch, lambda: None) is None
    resumes.learner.leave_device()
    load_tensors(resumes.learner.tensors(), scratch, lambda: None)
    assert not any(storage.nbytes() for storage in storages)

    _, expected = stays.step(step=2)
    for trial in (leaves, resumes):
        torch.testing.assert_close(trial.step(step=2)[1], expected, rtol=0, atol=0)
    assert [storage.nbytes() for storage in storages] == sizes
