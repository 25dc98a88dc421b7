"""Routing replay and the experts' load, on the built-in engine and the torch backend."""

import re
import shutil

import numpy as np
import pytest
import reference
import tiny
import torch
import transformers
from backend_suite import LR, as_batch, on_ranks, start, weights_of
from engine_suite import Rig
from replay_suite import MIXTURES, RecordingSuite, experts_modules, own_experts, replaying, routers, sample_groups
from safetensors.torch import load_file, save_file

from baton.actors.rollout.engines.decoding.plain import PlainDecoder
from baton.actors.rollout.engines.torch_engine import TorchEngine
from baton.actors.train.batching.packing import pack_sequences
from baton.controller.cluster.placement import ActorSlot, Bundle, Node, Placement
from baton.controller.preflight.replay_checks import check_engine
from baton.errors import ConfigError
from baton.models.experts import ExpertLayers
from baton.types import TokenSequence

REWARDS = [[0.0, 1.0, 0.75], [1.0, 0.25]]  # none is the mean of its group, so all are trained
REPLAY = {"replay_routing": True}


def recording_rig(folder):
    return Rig(lambda: TorchEngine(tiny.config(folder).model, torch.device("cpu"), record_experts=True), folder, 1e-4)


@pytest.fixture(scope="module", params=["glm4_moe", "qwen3_next", "one at a time"])
def rig(request, model_folder):
    family = request.param if request.param in MIXTURES else "qwen3_moe"
    rig = recording_rig(model_folder(family, **MIXTURES[family]))
    if request.param not in MIXTURES:
        model = rig.engine.model = reference.load(rig.folder).float().requires_grad_(False)
        rig.engine.decoder = PlainDecoder(model, True, ExpertLayers(model))
    yield rig
    rig.close()


class TestRecording(RecordingSuite):
    pass


@pytest.fixture(scope="module")
def sampled(model_folder, tmp_path_factory):
    """sampled(family) is a copy of the model whose routers are perturbed, and episodes that the original sampled."""
    made = {}

    def make(family):
        if family not in made:
            folder = model_folder(family, **MIXTURES[family])
            rig = recording_rig(folder)
            episodes = sample_groups(rig, REWARDS)
            rig.close()
            for sequence in sequences_of(episodes):
                assert np.array_equal(sequence["experts"], own_experts(rig.model, sequence["token_ids"]))
            made[family] = with_perturbed_routers(folder, tmp_path_factory.mktemp("perturbed")), episodes
        return made[family]

    return make


def with_perturbed_routers(folder, copy):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    tensors, generator = load_file(copy / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if ".mlp.gate." in name or ".router." in name:
            tensor += 0.1 * torch.randn(tensor.shape, generator=generator)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return str(copy)


def language_model(folder):
    """The float64 reference without any vision tower, so that its tensors have the trainer's names."""
    whole = reference.load(folder)
    if not hasattr(whole.model, "language_model"):
        return whole
    alone = transformers.AutoModelForCausalLM.from_config(whole.config.text_config, experts_implementation="eager")
    alone.model, alone.lm_head = whole.model.language_model, whole.lm_head
    return alone.eval()


def sequences_of(episodes):
    return [sequence for episode in episodes for sequence in episode["sequences"]]


def train_on(learner, episodes, step=2):
    batch, fetch = as_batch(episodes, step)
    for episode, transcript in zip(episodes, fetch(range(len(episodes)))):
        for given, sequence in zip(episode["sequences"], transcript.sequences):
            sequence.experts = given["experts"]
    return learner.step(step, batch, fetch).metrics


def watch_experts(policy):
    """Fills a list with (pack, layer, the experts that computed its tokens), also when a layer is recomputed."""
    packs, calls = [], []

    def after_pass(_, inputs, outputs):
        if outputs.logprobs.requires_grad:  # a trunk's backward pass comes after other packs'
            outputs.logprobs.register_hook(lambda _: packs.append(inputs[0]))

    policy.register_forward_pre_hook(lambda _, inputs: packs.append(inputs[0]))
    policy.register_forward_hook(after_pass)
    for layer, module in enumerate(experts_modules(policy)):
        module.register_forward_pre_hook(lambda _, inputs, layer=layer: calls.append((packs[-1], layer, inputs[1])))
    return calls


def tokens_seen(calls, layer):
    """For each path from a pack's root, as ids, the experts that its last token got."""
    seen = {}
    for pack, _, chosen in (call for call in calls if call[1] == layer and (call[0].members or call[0].trunk)):
        path = pack.trunk.pack.ids.tolist() if pack.trunk else []
        for token, position, experts in zip(pack.ids.tolist(), pack.positions, chosen.tolist()):
            path[position:] = [token]
            assert seen.setdefault(tuple(path), experts) == experts
    return seen


def expected_metrics(model, episodes):
    used, preferred = [], []
    for sequence in sequences_of(episodes):
        predicting = np.array(sequence["loss_mask"][1:], bool)
        own = own_experts(model, sequence["token_ids"], sequence["experts"])
        preferred.append(own[predicting])
        used.append((own if sequence["experts"] is None else sequence["experts"])[predicting])
    used, preferred = np.concatenate(used), np.concatenate(preferred)
    count = experts_modules(model)[0].num_experts
    load = np.array([np.bincount(layer.flatten(), minlength=count) for layer in used.swapaxes(0, 1)])
    peaks = load.max(1) * count / load.sum(1)
    overridden = sum(len(set(a) - set(b)) for a, b in zip(np.concatenate(used), np.concatenate(preferred)))
    found = {"peak_load/mean": peaks.mean(), "peak_load/max": peaks.max(), "idle": (load == 0).mean()}
    if overridden:
        found["overridden"] = overridden / used.size
    return {f"experts/{name}": value for name, value in found.items()}


def about_experts(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("experts/")}


def check_replay(folder, episodes, **train):
    """Returns, for each layer, the experts that this rank's tokens got."""
    backend, learner = start(folder, algorithm=REPLAY, activation_checkpointing=True, **train)
    calls = watch_experts(backend.policy)
    metrics = train_on(learner, episodes)
    model = language_model(folder)
    assert about_experts(metrics) == pytest.approx(expected_metrics(model, episodes))
    assert metrics["experts/overridden"] > 0.1
    passes = metrics["microbatches"] + len({pack.trunk for pack, _, _ in calls} - {None})
    assert len(calls) == 2 * len(routers(model)) * passes  # so every layer was recomputed

    before = [torch.nn.utils.parameters_to_vector(router.parameters()) for router in routers(model)]
    with replaying(model, [sequence["experts"] for sequence in sequences_of(episodes)]):
        _, norm = reference.sgd_step(model, episodes, LR)
    for router, old in zip(routers(model), before):
        assert (torch.nn.utils.parameters_to_vector(router.parameters()) - old).abs().max() > 1e-3
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    update = reference.largest_difference(language_model(folder).state_dict(), model.state_dict())
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-4 * update
    return [tokens_seen(calls, layer) for layer in range(len(before))]


def assert_the_samplers(seen_by_layer, episodes):
    for layer, seen in enumerate(seen_by_layer):
        recorded = {
            tuple(sequence["token_ids"][: i + 1]): experts
            for sequence in sequences_of(episodes)
            for i, experts in enumerate(sequence["experts"][:, layer].tolist())
        }
        assert seen == recorded


@pytest.mark.parametrize("family", MIXTURES)
def test_a_perturbed_router_uses_the_samplers_experts_and_gets_the_references_gradient(sampled, family):
    folder, episodes = sampled(family)
    assert_the_samplers(check_replay(folder, episodes), episodes)


def test_a_trunk_replays_its_own_experts_when_it_is_recomputed_after_other_passes(sampled):
    folder, episodes = sampled("qwen3_moe")
    assert_the_samplers(check_replay(folder, episodes, max_tokens_per_microbatch=1), episodes)


def check_families(cases, scratch):
    return [check_replay(folder, episodes, max_tokens_per_microbatch=40) for folder, episodes in cases]


@pytest.mark.slow
def test_two_ranks_with_unequal_numbers_of_packs_replay_alike(sampled):
    cases = [sampled(family) for family in MIXTURES]
    for (_, episodes), first, second in zip(cases, *on_ranks(2, check_families, cases)):
        assert_the_samplers([one | other for one, other in zip(first, second)], episodes)


@pytest.mark.parametrize("family", MIXTURES)
def test_lora_replays_in_the_policy_and_not_in_the_reference(sampled, family):
    import peft

    folder, episodes = sampled(family)
    algorithm = REPLAY | {"kl_coef": 0.3}
    backend, learner = start(folder, algorithm=algorithm, lora={"rank": 2}, activation_checkpointing=True)
    adapters = backend.trained()
    targets = [name.partition(".lora_")[0] for name in adapters]
    settings = peft.LoraConfig(r=2, lora_alpha=32, target_modules=targets)
    model = peft.inject_adapter_in_model(settings, language_model(folder))
    assert not model.load_state_dict(adapters, strict=False).unexpected_keys

    metrics = train_on(learner, episodes)
    assert about_experts(metrics) == pytest.approx(expected_metrics(model, episodes))
    with replaying(model, [sequence["experts"] for sequence in sequences_of(episodes)]):
        reference.sgd_step(model, episodes, LR, kl=0.3, start=language_model(folder))
    assert metrics["kl"] > 1e-3  # the weights are the same, and the experts are not
    assert reference.largest_difference(adapters, {name: model.state_dict()[name] for name in adapters}) < 1e-4


def test_episodes_with_other_experts_or_none_train_beside_each_other(sampled):
    folder, episodes = sampled("qwen3_moe")
    (sequence,) = episodes[1]["sequences"]
    shifted = sequence["experts"].copy()
    shifted[9] = (shifted[9] + 1) % 4  # within the prompt
    episodes = [
        episodes[0],
        episodes[1] | {"sequences": [sequence | {"experts": shifted}]},
        episodes[2] | {"sequences": [episodes[2]["sequences"][0] | {"experts": None}]},
    ]
    backend, learner = start(folder, algorithm=REPLAY)
    train_on(learner, episodes)
    model = language_model(folder)
    with replaying(model, [sequence["experts"] for sequence in sequences_of(episodes)]):
        reference.sgd_step(model, episodes, LR)
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


def test_a_prefix_is_shared_as_far_as_its_experts_agree():
    ids, same = np.arange(11), np.zeros((10, 2, 2), np.int16)
    other = same.copy()
    other[6, 1, 1] = 256
    sequences = [TokenSequence(ids, ids > 8, ids, ids, experts) for experts in (same, other, same, None)]
    replayed, free = pack_sequences(sequences, 100)
    assert replayed.positions.tolist() == [*range(10), *range(6, 10)]
    assert np.array_equal(replayed.experts, np.concatenate([same, other[6:]]))
    assert (free.members, free.experts) == ([3], None)


@pytest.mark.parametrize("budget", [1, 4096])
@pytest.mark.parametrize("algorithm", [{}, {"epochs": 2, "minibatches": 2}, {"name": "rloo", "kl_coef": 0.1}])
def test_the_load_counts_each_token_once_with_the_weights_from_before_the_step(sampled, budget, algorithm):
    folder, episodes = sampled("qwen3_moe")
    episodes = [each | {"sequences": [each["sequences"][0] | {"experts": None}]} for each in episodes]
    _, learner = start(folder, algorithm=algorithm, max_tokens_per_microbatch=budget)
    expected = expected_metrics(language_model(folder), episodes)
    assert about_experts(train_on(learner, episodes)) == pytest.approx(expected)
    assert "experts/overridden" not in expected


def test_a_dense_model_reports_nothing_about_experts(sampled, model_folder):
    episodes = [each | {"sequences": [each["sequences"][0] | {"experts": None}]} for each in sampled("qwen3_moe")[1]]
    assert not about_experts(train_on(start(model_folder())[1], episodes))


PHIMOE = {"num_local_experts": 4}
DEEPSEEK_V2 = tiny.FAMILIES["deepseek_v3"] | MIXTURES["deepseek_v3"] | {"topk_method": "group_limited_greedy"}


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        *((family, changes, None) for family, changes in MIXTURES.items()),
        ("llama", {}, "it has no experts"),
        ("phimoe", PHIMOE, "does not choose with one topk"),
        ("deepseek_v2", DEEPSEEK_V2, "no weight to an expert outside the groups"),
    ],
)
def test_a_model_that_cannot_be_replayed_is_refused_before_any_worker_starts(
    check, model_folder, family, changes, reason
):
    _, _, problems = check(model={"name": model_folder(family, **changes)}, algorithm=REPLAY)
    assert re.fullmatch(f"algorithm.replay_routing: .*{reason}.*" if reason else "", problems), problems


def test_supervised_training_has_nothing_to_replay(load):
    with pytest.raises(ConfigError, match="replay_routing: sft trains on given replies"):
        load("algorithm: {name: sft, replay_routing: true}", "rewards=[]")


@pytest.mark.parametrize(
    ("changes", "obstacle"),
    [
        ({"rollout": {"pipeline_parallel": 2}}, "across pipeline stages"),
        ({"rollout": {"engine_args": {"enable_prefix_caching": False}}}, "enable_prefix_caching off"),
        ({"rollout": {"engine_args": {"decode_context_parallel_size": 2}}}, "decode_context_parallel_size"),
    ],
)
def test_a_vllm_that_cannot_record_is_refused(changes, obstacle):
    on_a_gpu = ActorSlot("rollout-0", Bundle(Node("a", "127.0.0.1", 1, 1)), gpus=[0])
    placement = Placement("vllm", [on_a_gpu], [], colocated=False)
    check_engine(tiny.config("unused", **changes), placement)
    check_engine(tiny.config("unused", algorithm=REPLAY, rollout={"tensor_parallel": 2}), placement)
    with pytest.raises(ConfigError, match=obstacle):
        check_engine(tiny.config("unused", algorithm=REPLAY, **changes), placement)
