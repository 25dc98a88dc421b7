"""Context parallelism, hybrid sharding and offloading on gloo ranks, against plain transformers in float64."""

import itertools
import math

import numpy as np
import pytest
import reference
import test_families
import test_replay
import torch
from backend_suite import make_episodes, on_ranks, start, train_on, weights_of
from preset_suite import check_case, check_lora
from replay_suite import MIXTURES, own_experts, replaying
from truncation_suite import check_truncated_updates

from baton.actors.train.batching.packing import pack_sequences
from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.actors.train.parallel.sharding import full_tensor, local_shard
from baton.errors import ConfigError
from baton.types import TokenSequence

pytestmark = pytest.mark.slow

LR = 0.1
BOTH = {"shard_size": 2, "context_parallel": 2}
LAYOUTS = {  # of four ranks
    "context": {"context_parallel": 2},
    "hybrid": {"shard_size": 2},
    "both": BOTH,
    "unsharded, with fewer key heads than ranks": {"shard_size": 1, "context_parallel": 4},
    "offloaded": BOTH | {"offload": True, "activation_checkpointing": True},
}
FAMILIES = {
    "llama": {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72},  # heads that do not divide
    "gpt_oss": {},  # windows, sinks and experts
    "deepseek_v3": {},  # latent attention
    "qwen3_next": {},  # a delta net and a convolution
    "granitemoehybrid": {"mamba_n_groups": 2},  # Mamba 2
}


def tree_episodes(model):
    with torch.no_grad():
        return test_families.make_episodes(lambda ids: reference.logprobs(model, ids).tolist())


def steps_on(folder, batches, **train):
    """Each step's metrics, the weights after the last, and the share of them that this rank holds."""
    backend, learner = start(folder, lr=LR, **train)
    metrics = [train_on(learner, episodes, step).metrics for step, episodes in enumerate(batches, 1)]
    parameters = backend.trained().values()
    share = sum(local_shard(each).numel() for each in parameters) / sum(each.numel() for each in parameters)
    return metrics, {name: tensor.numpy() for name, tensor in weights_of(backend).items()}, share


def assert_weights(found, model):
    found = {name: torch.from_numpy(array) for name, array in found.items()}
    assert reference.largest_difference(found, model.state_dict()) < 1e-5


def whole_state(backend):
    return {name: full_tensor(tensor, torch.float32).clone() for name, tensor in backend.tensors().items()}


def save_and_load_everywhere(folder, episodes, checkpoints):
    """Each layout saves another state, and loads all the others'. Returns the last state."""
    backends, states = [], []
    for number, layout in enumerate([{}, *LAYOUTS.values()]):
        backend, learner = start(folder, optimizer="adamw", lr=1e-3 * (number + 1), **layout)
        train_on(learner, episodes)
        assert save_tensors(backend.tensors(), f"{checkpoints}/{number}", lambda: None) is None
        backends.append(backend)
        states.append(whole_state(backend))
    for saved, loading in itertools.permutations(range(len(backends)), 2):
        assert reference.largest_difference(states[saved], states[loading]) > 1e-4
        load_tensors(backends[loading].tensors(), f"{checkpoints}/{saved}", lambda: None)
        group = backends[loading].policy.mesh.shard
        for name, tensor in backends[loading].tensors().items():
            whole = states[saved][name]
            assert torch.equal(local_shard(tensor), whole.chunk(group.size)[group.rank] if whole.ndim else whole), name
    return {name: tensor.numpy() for name, tensor in states[-1].items()}


def four_ranks_job(folder, batches, checkpoints, scratch):
    results = {name: steps_on(folder, batches, max_tokens_per_microbatch=250, **each) for name, each in LAYOUTS.items()}
    results["checkpoint"] = save_and_load_everywhere(folder, batches[-1], checkpoints)
    return results


@pytest.fixture(scope="module")
def four_ranks(model_folder, tmp_path_factory):
    """The first batch has trees of unequal sizes. The second is so small that some ranks get only fillers."""
    folder, checkpoints = model_folder(), str(tmp_path_factory.mktemp("checkpoints"))
    model = reference.load(folder)
    batches = [tree_episodes(model)]
    reference.sgd_step(model, batches[0], LR)
    batches.append(make_episodes(model, [[0.0, 1.0]], lengths=(1, 50), version=1))
    reference.sgd_step(model, batches[1], LR)
    alone, _, _ = steps_on(folder, batches)
    return on_ranks(4, four_ranks_job, folder, batches, checkpoints), model, alone, checkpoints


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_makes_the_plain_update_and_counts_each_token_once(four_ranks, layout):
    by_rank, model, alone, _ = four_ranks
    for metrics, weights, share in (results[layout] for results in by_rank):
        assert_weights(weights, model)
        assert [each["grad_norm"] for each in metrics] == [each["grad_norm"] for each in by_rank[0][layout][0]]
        assert share == pytest.approx(1 / LAYOUTS[layout].get("shard_size", 4), abs=0.01)
        for found, expected in zip(metrics, alone):
            assert found["logprob_error/max"] < 1e-4
            for name in ("loss", "grad_norm", "entropy", "tokens/unpacked"):
                assert found[name] == pytest.approx(expected[name], rel=1e-4), name
        assert metrics[0]["tokens/packed"] < metrics[0]["tokens/unpacked"]  # so prefixes were shared


def test_a_checkpoint_loads_in_every_other_layout(four_ranks, model_folder):
    by_rank, _, _, checkpoints = four_ranks  # its ranks have loaded each other layout's
    backend, _ = start(model_folder(), optimizer="adamw")
    load_tensors(backend.tensors(), f"{checkpoints}/{len(LAYOUTS)}", lambda: None)
    saved = {name: torch.from_numpy(array) for name, array in by_rank[0]["checkpoint"].items()}
    assert reference.largest_difference(whole_state(backend), saved) == 0


def algorithms_job(folder, unpackable, scratch):
    check_case("gspo", folder, "cpu", 4096, scratch, context_parallel=2)  # its ratio is a whole sequence's
    check_case("ppo", folder, "cpu", 4096, scratch, offload=True, context_parallel=2)  # a critic and a frozen reference
    check_lora(folder, "cpu", scratch, activation_checkpointing=True, context_parallel=2, shard_size=1)
    check_truncated_updates(folder, "cpu", context_parallel=2)
    with pytest.raises(ConfigError, match=r"train\.context_parallel: set it to 1"):
        start(unpackable, context_parallel=2)


def test_sequence_losses_the_critic_and_lora_follow_their_papers_on_context_ranks(model_folder):
    on_ranks(2, algorithms_job, model_folder(), model_folder("bloom"))


def activation_bytes(folder, **train):
    """What a pass over a tree of 1,023 tokens keeps for its backward pass, without the weights."""
    policy = start(folder, **train)[0].policy
    prompt, *replies = np.split(np.random.default_rng(0).integers(2, 300, 1026), [300, 500, 750])
    sequences = []
    for reply in replies:
        ids = np.concatenate([prompt, reply])
        sequences.append(TokenSequence(ids, np.arange(len(ids)) >= len(prompt), ids * 0.0, ids * 0))
    (pack,) = pack_sequences(sequences, 4096)
    kept, weights = {}, set()

    def note_weights(module, inputs):
        weights.update(parameter.untyped_storage() for parameter in module.parameters(recurse=False))

    def keep(tensor):
        kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    for module in policy.model.modules():
        module.register_forward_pre_hook(note_weights)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        policy(pack)
    return sum(size for storage, size in kept.items() if storage not in weights)


def replayed_step(folder, episodes):
    replay = {"algorithm": test_replay.REPLAY, "activation_checkpointing": True}
    backend, learner = start(folder, lr=LR, context_parallel=2, **replay)
    metrics = test_replay.train_on(learner, episodes, step=1)
    return metrics, {name: tensor.numpy() for name, tensor in weights_of(backend).items()}


def two_ranks_job(families, replay, measured, scratch):
    results = {name: steps_on(folder, [batch], context_parallel=2) for name, (folder, batch) in families.items()}
    results["replay"] = replayed_step(*replay)
    results["bytes"] = [activation_bytes(measured, context_parallel=size) for size in (1, 2)]
    return results


def with_random_experts(model):
    """Episodes in which a token's experts follow from its id, so that prefixes are still shared."""
    episodes = make_episodes(model, test_replay.REWARDS)
    for sequence in test_replay.sequences_of(episodes):
        ids = np.array(sequence["token_ids"])
        own = own_experts(model, ids)
        sequence["experts"] = np.sort((ids[:-1, None, None] + np.zeros_like(own) + [0, 1]) % 4).astype(np.uint8)
        with torch.no_grad(), replaying(model, [sequence["experts"]]):
            sequence["logprobs"] = [0.0, *reference.logprobs(model, ids.tolist()).tolist()]
    return episodes


@pytest.fixture(scope="module")
def two_ranks(model_folder):
    folders = {name: model_folder(name, **changes) for name, changes in FAMILIES.items()}
    cases = {name: (folder, tree_episodes(reference.load(folder))) for name, folder in folders.items()}
    mixture = model_folder("qwen3_moe", **MIXTURES["qwen3_moe"])
    replay = mixture, with_random_experts(reference.load(mixture))
    measured = model_folder(hidden_size=128, intermediate_size=384)  # in a published model's proportions
    return on_ranks(2, two_ranks_job, cases, replay, measured), cases | {"replay": replay}


@pytest.mark.parametrize("family", FAMILIES)
def test_two_context_ranks_make_the_plain_update_for_each_kind_of_layer(two_ranks, family):
    (results, _), cases = two_ranks
    folder, episodes = cases[family]
    model = reference.load(folder)
    _, norm = reference.sgd_step(model, episodes, LR)
    (metrics,), weights, _ = results[family]
    assert metrics["logprob_error/max"] < 1e-4
    assert math.isclose(metrics["grad_norm"], norm, rel_tol=1e-4)
    assert_weights(weights, model)


def test_context_ranks_replay_the_samplers_experts(two_ranks):
    (results, _), cases = two_ranks
    folder, episodes = cases["replay"]
    metrics, weights = results["replay"]
    model = reference.load(folder)
    assert test_replay.about_experts(metrics) == pytest.approx(test_replay.expected_metrics(model, episodes))
    assert metrics["experts/overridden"] > 0.1
    with replaying(model, [sequence["experts"] for sequence in test_replay.sequences_of(episodes)]):
        reference.sgd_step(model, episodes, LR)
    assert_weights(weights, model)


def test_each_of_two_context_ranks_holds_at_most_60_percent_of_the_activations(two_ranks):
    for results in two_ranks[0]:
        alone, shared = results["bytes"]
        print(f"{shared:,} of {alone:,} bytes: {shared / alone:.1%}")
        assert 0.45 * alone < shared <= 0.6 * alone
