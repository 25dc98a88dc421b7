"""Groups that go through the model before their batch is whole leave the update as it was."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import reference
import tiny
from backend_suite import LR, as_batch, make_episodes, on_ranks, start, weights_of
from memory_suite import DEPEND_ON_PACKING, failing

from baton.errors import StepRefused
from baton.types import TrainOptions

REWARDS = [[1.0, 0.0, 0.25, None], [0.0, 2.0, 0.5], [1.0, 1.0], [0.3, 0.1, 0.9], [1.0, 0.2]]
ALGORITHMS = [
    {"name": "dr_grpo"},
    {"name": "gspo", "epochs": 2},
    {"name": "rloo", "kl_coef": 0.2},
    {"name": "dapo", "kl_coef": 0.2, "entropy_coef": 0.1},
    {"name": "reinforce_pp", "whiten": False, "kl_coef": 0.2},
    {"name": "distill"},
]


def keys_of(records):
    return [(record["group"], record["index"]) for record in records]


def train_ahead(learner, records, groups, step=1, **options):
    """The groups are numbered anew, as the controller does."""
    members = [record for group in groups for record in records if record["group"] == group]
    episodes, fetch = as_batch(members, step)
    episodes = [replace(episode, group=groups.index(episode.group)) for episode in episodes]
    learner.train_ahead(step, episodes, fetch, TrainOptions(**options), keys_of(members))


def train(learner, records, step=1, **options):
    return learner.step(step, *as_batch(records, step), TrainOptions(**options), keys_of(records))


def assert_same(found, expected):
    assert found.advantages == pytest.approx(expected.advantages, abs=1e-5)
    for name, value in expected.metrics.items():
        if not name.startswith(DEPEND_ON_PACKING):
            assert found.metrics[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name


def check_any_order(folder, device, settings, scratch=None):
    rng = random.Random(0)
    backend, learner = start(folder, device, max_tokens_per_microbatch=70, max_grad_norm=0.3, **settings)
    model = reference.load(folder)
    for step, cuts in enumerate([(0, 1, 2, 3, 4, 5), (0, 2, 3), (0, 4)], 1):
        records = make_episodes(model, REWARDS, seed=step, version=step - 1)
        order = rng.sample(range(len(REWARDS)), len(REWARDS))
        for first, stop in pairwise(cuts):
            train_ahead(learner, records, order[first:stop], step)
        metrics = train(learner, records, step).metrics
        _, norm = reference.sgd_step(model, records, LR, clip=0.3)
        has_advantage = np.array(reference.advantages(records)) != 0
        early = [record["group"] in order[: cuts[-1]] for record in records]
        assert (metrics["overlap/kept"], metrics["overlap/wasted"]) == (has_advantage[early].sum(), 0)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert metrics["logprob_error/max"] < 1e-4
        assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_groups_in_any_order_make_the_reference_update(model_folder, device):
    check_any_order(model_folder(), device, {})


def check_ranks(folder, scratch):
    for settings in ({}, {"context_parallel": 2}, {"shard_size": 1}):
        check_any_order(folder, "cpu", settings | {"replicas": 2})
    check_running_out(folder)


@pytest.mark.slow
def test_two_ranks_make_the_reference_update(model_folder):
    on_ranks(2, check_ranks, model_folder())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("llama", {"algorithm": algorithm}) for algorithm in ALGORITHMS),
        ("llama", {"algorithm": {"minibatches": 2}}),
        ("llama", {"algorithm": {"kl_coef": 0.2}, "lora": {"rank": 2}}),
        ("qwen3_moe", {}),
    ],
    ids=str,
)
def test_each_algorithm_gives_the_same_weights_and_metrics_and_makes_no_pass_twice(model_folder, family, settings):
    folder = model_folder(family)
    settings = settings | ({"teacher": {"name": model_folder("qwen3")}} if "distill" in str(settings) else {})
    sides = [start(folder, max_tokens_per_microbatch=1, max_grad_norm=0.3, **settings) for _ in range(2)]
    (plain_backend, plain), (backend, learner) = sides
    for step in (1, 2):
        records = make_episodes(reference.load(folder), REWARDS, seed=step, noise=0.3)
        with failing(plain_backend.policy) as plain_passes, failing(backend.policy) as passes:
            expected = train(plain, records, step)
            train_ahead(learner, records, [1], step)
            train_ahead(learner, records, [0], step)
            found = train(learner, records, step)
        assert found.metrics["overlap/kept"] >= 6 and not found.metrics["overlap/wasted"]
        assert len(passes) == len(plain_passes)
        assert_same(found, expected)
        assert reference.largest_difference(weights_of(backend), weights_of(plain_backend)) < 1e-5


def square_of_total(lengths):
    return 1 / (lengths + lengths.sum())


def scaled(logprobs, advantages, size):
    return -logprobs * advantages * size


def test_early_work_that_the_batch_does_not_bear_out_is_done_again(model_folder):
    folder = model_folder()
    records = make_episodes(reference.load(folder), REWARDS)
    own = {"loss": scaled, "columns": {"size": [1.0] * 3}}
    cases = {
        "another reward": ({}, {}, [each | {"reward": 5.0} if i == 4 else each for i, each in enumerate(records)], {}),
        "left out": ({}, {}, [each for each in records if each["group"] != 1], {}),
        "dropped": ({}, {}, [each | {"dropped": "why"} if i == 4 else each for i, each in enumerate(records)], {}),
        "in a later update": ({"minibatches": 4}, {}, records, {}),
        "another column": ({}, own, records, own | {"columns": {"size": [2.0] * len(records)}}),
        "no common factor": ({"normalizer": square_of_total}, {}, records, {}),
    }
    for name, (algorithm, early_options, batch, options) in cases.items():
        (plain_backend, plain), (backend, learner) = (start(folder, algorithm=algorithm) for _ in range(2))
        train_ahead(learner, records, [1], **early_options)
        found = train(learner, batch, **options)
        assert (found.metrics["overlap/kept"], found.metrics["overlap/wasted"]) == (0, 3), name
        assert_same(found, train(plain, batch, **options))
        assert reference.largest_difference(weights_of(backend), weights_of(plain_backend)) < 1e-5, name


@pytest.mark.parametrize("name", ["ppo", "reinforce_pp"])
def test_whitened_advantages_wait_for_the_whole_batch(model_folder, name):
    backend, learner = start(model_folder(), algorithm={"name": name})
    with failing(backend.policy) as passes:
        train_ahead(learner, make_episodes(reference.load(model_folder()), REWARDS), [0, 1])
    assert not passes


def test_work_for_another_step_a_repeated_group_and_a_failure_leave_nothing_in_the_gradient(model_folder):
    backend, learner = start(model_folder())
    model = reference.load(model_folder())
    records = make_episodes(model, REWARDS)
    train_ahead(learner, records, [4], step=7)
    train_ahead(learner, records, [3])
    with pytest.raises(StepRefused, match="IndexError"):
        train_ahead(learner, records, [0], loss=lambda logprobs: logprobs[10**6])
    train_ahead(learner, records, [1])
    train_ahead(learner, records, [1])
    assert train(learner, records).metrics["overlap/kept"] == 3
    reference.sgd_step(model, records, LR)
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


def check_running_out(folder):
    model = reference.load(folder)
    records = make_episodes(model, REWARDS)
    reference.sgd_step(model, records, LR)
    for number, kept in [(0, 6), (1, 0), (2, 0)]:  # in the first piece, in the second, and in the rest
        backend, learner = start(folder)
        with failing(backend.policy, [number], backward=True):
            train_ahead(learner, records, [1])
            train_ahead(learner, records, [0])
            metrics = train(learner, records).metrics
        assert (metrics["memory/retries"], metrics["overlap/kept"]) == (1, kept)
        assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


def test_running_out_of_memory_at_any_point_leaves_the_reference_update(model_folder):
    check_running_out(model_folder())
