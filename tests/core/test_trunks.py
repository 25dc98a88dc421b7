"""Micro-batches that share a prefix compute it once, and leave the update as it was."""

import itertools
import weakref

import numpy as np
import pytest
import reference
import tiny
import torch
from backend_suite import LR, on_ranks, start, train_on, weights_of
from memory_suite import assert_same_step, failing, state_of

from baton.actors.train.batching.packing import pack_sequences
from baton.actors.train.batching.trunks import split_off_trunks
from baton.types import TokenSequence

SYSTEM, QUESTION, REPLY, SIZE = 200, 30, 9, 4


def make_episodes(model, groups=2):
    """Every prompt starts with one system prompt."""
    rng, episodes = np.random.default_rng(0), []
    system = rng.integers(2, 300, SYSTEM).tolist()
    for group in range(groups):
        prompt = [*system, 2 + group, *rng.integers(2, 300, QUESTION - 1).tolist()]
        for index in range(SIZE):
            ids = [*prompt, 2 + index, *rng.integers(2, 300, REPLY - 1).tolist()]
            with torch.no_grad():
                logprobs = [0.0, *reference.logprobs(model, ids).tolist()]
            mask = [0] * len(prompt) + [1] * REPLY
            sequence = {"token_ids": ids, "loss_mask": mask, "logprobs": logprobs, "versions": [0] * len(ids)}
            episodes.append({"group": group, "index": index, "reward": rng.random(), "sequences": [sequence]})
    return episodes


def check_update(folder, device="cpu", groups=2, **train):
    backend, learner = start(folder, device, **{"max_tokens_per_microbatch": 1} | train)
    model = reference.load(folder)
    episodes = make_episodes(model, groups)
    metrics = train_on(learner, episodes).metrics
    _, norm = reference.sgd_step(model, episodes, LR)
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert metrics["logprob_error/max"] < 1e-4
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5
    return metrics


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_sequence_alone_makes_the_reference_update_and_repeats_no_system_prompt(
    model_folder, device, checkpointing
):
    metrics = check_update(model_folder(), device, activation_checkpointing=checkpointing)
    assert metrics["microbatches"] == 2 * SIZE
    assert metrics["tokens/packed"] == SYSTEM + 2 * SIZE * (QUESTION + REPLY - 1)


def check_ranks(folder, scratch):
    for layout in ({}, {"context_parallel": 2, "activation_checkpointing": True}, {"shard_size": 1}):
        metrics = check_update(folder, replicas=2, **layout)
        assert metrics["tokens/packed"] < 0.4 * metrics["tokens/unpacked"]
    check_update(folder, groups=3, replicas=2, max_tokens_per_microbatch=250)  # the ranks' groups do not line up
    check_running_out(folder, replicas=2)


@pytest.mark.slow
def test_two_ranks_make_the_reference_update(model_folder):
    on_ranks(2, check_ranks, model_folder())


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": {"name": "ppo", "kl_coef": 0.1, "epochs": 2, "value_lr": 0.01}},
        {"algorithm": {"name": "gspo", "kl_coef": 0.1}, "lora": {"rank": 2, "targets": ["v_proj", "up_proj"]}},
    ],
    ids=["a critic and a reference", "keys without a gradient"],
)
def test_every_kind_of_pass_gives_what_one_microbatch_does(model_folder, settings):
    episodes, steps = make_episodes(reference.load(model_folder())), []
    for tokens in (1, 4096):
        _, learner = start(model_folder(), max_tokens_per_microbatch=tokens, lr=0.05, **settings)
        steps.append((train_on(learner, episodes).metrics, state_of(learner)))
    assert steps[0][0]["tokens/packed"] < 0.4 * steps[0][0]["tokens/unpacked"]
    assert_same_step(*steps, retries=0)


def check_running_out(folder, **train):
    episodes = make_episodes(reference.load(folder))
    _, learner = start(folder, max_tokens_per_microbatch=250, **train)
    expected = train_on(learner, episodes).metrics, state_of(learner)
    for number, backward in itertools.product((0, 2), (False, True)):  # the first pass is the trunk's
        backend, learner = start(folder, max_tokens_per_microbatch=250, **train)
        with failing(backend.policy, [number], layer=1, backward=backward):
            assert_same_step((train_on(learner, episodes).metrics, state_of(learner)), expected, retries=1)

    later = train_on(learner, episodes, 2).metrics
    assert learner._limit.tokens == 250  # the trunks were given up, and not the size
    assert later["tokens/packed"] > expected[0]["tokens/packed"] + SYSTEM


def test_running_out_of_memory_in_a_trunk_or_after_it_changes_nothing(model_folder):
    check_running_out(model_folder())


def test_the_activations_held_are_one_sequences(model_folder):
    backend, learner = start(model_folder(), max_tokens_per_microbatch=1)
    saved, held = [], []
    layer = backend.policy.model.model.layers[0].mlp.down_proj
    layer.register_forward_pre_hook(lambda _, inputs: saved.append(weakref.ref(inputs[0].untyped_storage())))
    backend.before_pass = lambda: held.append(sum(each() is not None for each in saved))
    train_on(learner, make_episodes(reference.load(model_folder())))
    assert held == [0] + [1] * (2 * SIZE)  # the trunk's, and none of an earlier micro-batch


@pytest.mark.parametrize("seed", range(20))
def test_a_trunk_and_its_pack_spell_the_whole_pack(seed):
    rng, sequences = np.random.default_rng(seed), []
    stem, stem_experts = rng.integers(0, 3, 60), rng.integers(0, 4, (60, 2, 1))
    for _ in range(12):
        shared, own = rng.integers(20, 60), rng.integers(2, 9)
        ids = np.concatenate([stem[:shared], rng.integers(0, 3, own)])
        experts = np.concatenate([stem_experts[:shared], rng.integers(0, 4, (own, 2, 1))])
        experts[rng.integers(10, len(ids))] = 5
        mask = np.arange(len(ids)) >= rng.integers(10, len(ids))
        sequences.append(TokenSequence(ids, mask, ids * 0.0, ids * 0, experts if seed % 2 else None))

    def regime(length):
        return length > 50

    packs = pack_sequences(sequences, 40, regime)
    split = split_off_trunks(packs, 40, regime, torch.device("cpu"))
    assert any(pack.trunk for pack in split)
    for whole, pack in zip(packs, split, strict=True):
        parts = [pack.trunk.pack, pack] if pack.trunk else [pack]
        for name in ("ids", "positions", *["experts"] * (seed % 2)):
            assert np.array_equal(np.concatenate([getattr(part, name) for part in parts]), getattr(whole, name))
        assert (whole.ends[: pack.tokens_before] == len(whole.ids)).all()
        assert pack.sources.min() >= 0 and np.array_equal(pack.sources + pack.tokens_before, whole.sources)
        assert regime(parts[0].length) == regime(whole.length)
