import numpy as np
import psutil
import pytest
import reference
import tiny
import torch
import torch.distributed as dist
from backend_suite import LR, check_backend, make_episodes, on_ranks, start, train_on, weights_of

from baton.actors.train import export, policy
from baton.actors.train.backends.interface import learning_rate
from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.actors.train.parallel.sharding import local_shard
from baton.config.schema import TrainConfig
from baton.errors import BatonError, DamagedCheckpoint


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "gpt2", "gemma2", "granite", "bloom", "lfm2"])
def test_one_rank_makes_the_reference_update(model_folder, tmp_path, family, device):
    assert start(model_folder(family), device)[0].policy.supports_packing == (family not in tiny.PLAIN)
    check_backend(model_folder(family), str(tmp_path), device)


def check_families(folders, device, scratch):
    for i, folder in enumerate(folders):
        check_backend(folder, f"{scratch}/{i}", device)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.slow
def test_two_sharded_ranks_make_the_reference_update(model_folder, device):
    families = ["llama", "qwen3_moe", "gpt2", "gemma2", "bloom"] if device == "cpu" else ["llama"]
    on_ranks(2, check_families, [model_folder(family) for family in families], device)


def test_step_kl_is_reported_only_where_it_was_measured(model_folder):
    episodes = make_episodes(reference.load(model_folder()), [[0.0, 1.0]])
    assert "step_kl" not in train_on(start(model_folder())[1], episodes).metrics
    assert train_on(start(model_folder(), algorithm={"epochs": 2})[1], episodes).metrics["step_kl"] > 0.01


def test_a_step_that_makes_weights_which_are_not_finite_fails(model_folder):
    _, learner = start(model_folder(), optimizer="adamw", lr=1e30, weight_decay=1e30)
    with pytest.raises(BatonError, match="Step 1 made weights that are not finite"):
        train_on(learner, make_episodes(reference.load(model_folder()), [[0.0, 1.0]]))


def mixed_precision_step(folder, device, scratch):
    backend, learner = start(folder, device, "bfloat16", lr=1e-4)
    model, before = reference.load(folder), weights_of(backend)
    episodes = make_episodes(model, [[0.0, 1.0, 0.5, 0.2]])
    metrics = train_on(learner, episodes).metrics
    reference.sgd_step(model, episodes, 1e-4)
    found, expected = (
        torch.cat([(after[name].cpu() - before[name].cpu()).flatten() for name in before]).double()
        for after in (weights_of(backend), model.state_dict())
    )
    assert 1e-4 < metrics["logprob_error/max"] < 0.2  # so it did compute in bfloat16
    assert (found - expected).norm() < 0.05 * expected.norm()  # an update far below bfloat16's resolution is kept


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.slow
def test_bfloat16_keeps_float32_master_weights(model_folder, device):
    on_ranks(1, mixed_precision_step, model_folder(), device, backend="nccl" if device == "cuda" else "gloo")


def held_dtypes(folder, scratch):
    backend, learner = start(folder, dtype="bfloat16", lora={"rank": 4}, teacher={"name": folder})
    metrics = train_on(learner, make_episodes(reference.load(folder), [[0.0, 1.0]])).metrics
    assert 1e-4 < metrics["logprob_error/max"] < 0.2
    assert backend.trained()["model.layers.0.mlp.up_proj.lora_B.default.weight"].to_local().any()
    models = backend.policy, learner._models.teacher.policy
    return [{(p.requires_grad, p.ndim, p.dtype) for p in model.parameters()} for model in models]


@pytest.mark.slow
def test_frozen_matrices_are_held_in_the_compute_dtype(model_folder):
    frozen = {(False, 2, torch.bfloat16), (False, 1, torch.float32)}
    assert on_ranks(1, held_dtypes, model_folder()) == [[frozen | {(True, 2, torch.float32)}, frozen]]


def save_and_measure(folder, big, checkpoint, scratch):
    backend, learner = start(folder, optimizer="adamw", lr=1e-3)
    if dist.get_world_size() == 1:
        load_tensors(backend.tensors(), checkpoint, lambda: None)
    else:
        train_on(learner, make_episodes(reference.load(folder), [[0.0, 1.0]]))
        assert save_tensors(backend.tensors(), checkpoint, lambda: None) is None
    train_on(learner, make_episodes(reference.load(folder), [[0.0, 1.0, 0.3]], seed=1), 2)
    weights = {name: tensor.numpy() for name, tensor in weights_of(backend).items()}

    def private_memory():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before = private_memory()
    backend, _ = start(big, optimizer="adamw")
    loaded = private_memory() - before
    backend.clip_gradients()
    held = [*backend.tensors().values(), *(parameter.grad for parameter in backend.policy.parameters())]
    return weights, sum(local_shard(tensor).untyped_storage().nbytes() for tensor in held), loaded


@pytest.mark.slow
def test_two_ranks_hold_half_each_and_their_checkpoint_loads_on_one(model_folder, tmp_path):
    big = model_folder(hidden_size=512, intermediate_size=2048, num_hidden_layers=12)
    arguments = save_and_measure, model_folder(), big, str(tmp_path)
    (two, held_by_two, loaded_by_two), _ = on_ranks(2, *arguments)
    ((one, held_by_one, _),) = on_ranks(1, *arguments)
    assert max(np.abs(one[name] - two[name]).max() for name in one) < 2e-5
    assert held_by_two < 0.51 * held_by_one
    assert loaded_by_two < 0.75 * held_by_one / 4  # the weights are a quarter of what one rank holds


def test_interleaved_groups_are_refused(model_folder):
    episodes = make_episodes(reference.load(model_folder()), [[0.0, 1.0], [0.0, 1.0]])
    with pytest.raises(ValueError, match="AAAA BBBB"):
        train_on(start(model_folder())[1], [episodes[i] for i in (0, 2, 1, 3)])


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_chunked_logits_keep_the_models_cap_and_scale(model_folder, monkeypatch, family):
    monkeypatch.setattr(policy, "LOGITS_PER_CHUNK", 5 * tiny.VOCABULARY)
    (backend, learner), model = start(model_folder(family)), reference.load(model_folder(family))
    widest = []
    backend.policy.model.lm_head.register_forward_hook(lambda _, __, logits: widest.append(logits.shape[-2]))
    episodes = make_episodes(model, [[0.0, 1.0, 0.5]])
    train_on(learner, episodes)
    reference.sgd_step(model, episodes, LR)
    assert 0 < max(widest) <= 6
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


def test_logits_are_chunked_even_if_the_layers_run_only_on_a_gpu(model_folder, monkeypatch):
    def gpu_kernel(*_):
        raise AssertionError("expected a CUDA tensor")

    with monkeypatch.context() as patch:
        patch.setattr("transformers.models.llama.modeling_llama.apply_rotary_pos_emb", gpu_kernel)
        backend, learner = start(model_folder())
    monkeypatch.setattr(policy, "LOGITS_PER_CHUNK", 5 * tiny.VOCABULARY)
    widest = []
    backend.policy.model.lm_head.register_forward_hook(lambda _, __, logits: widest.append(logits.shape[-2]))
    train_on(learner, make_episodes(reference.load(model_folder()), [[0.0, 1.0]]))
    assert 0 < max(widest) <= 6


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_an_export_in_many_files_loads_as_the_trained_model(model_folder, tmp_path, monkeypatch, family):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    backend, learner = start(model_folder(family))
    train_on(learner, make_episodes(reference.load(model_folder(family)), [[0.0, 1.0]]))
    for name, data in export.model_files(backend, leader=True):
        (tmp_path / name).write_bytes(data)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert reference.largest_difference(reference.load(tmp_path).state_dict(), weights_of(backend)) == 0


def test_a_damaged_shard_is_reported(model_folder, tmp_path):
    backend, _ = start(model_folder())
    save_tensors(backend.tensors(), str(tmp_path), lambda: None)
    data = bytearray((tmp_path / "rank-0.bin").read_bytes())
    data[1000] ^= 1
    (tmp_path / "rank-0.bin").write_bytes(data)
    with pytest.raises(DamagedCheckpoint, match=r"rank-0\.bin is damaged"):
        load_tensors(backend.tensors(), str(tmp_path), lambda: None)


def test_the_learning_rate_warms_up_and_decays():
    def rates(schedule):
        return [
            learning_rate(TrainConfig(lr=2, steps=6, warmup_steps=2, schedule=schedule), step) for step in range(1, 7)
        ]

    assert learning_rate(TrainConfig(lr=2, steps=4, schedule="linear"), 9) == 0.5  # past the end it stays as it was
    assert learning_rate(TrainConfig(lr=2, steps=2, warmup_steps=2, schedule="cosine"), 3) == 2
    assert rates("constant") == [1, 2, 2, 2, 2, 2]
    assert rates("linear") == [1, 2, 2, 1.5, 1, 0.5]
    assert rates("cosine") == pytest.approx([1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5])


def test_the_samplers_rounding_does_not_reach_the_weights(model_folder):
    model, weights = reference.load(model_folder()), []
    for noise in (1e-5, -2e-5):
        backend, learner = start(model_folder(), optimizer="adamw")
        train_on(learner, make_episodes(model, [[0.0, 1.0, 0.5]], noise=noise))
        weights.append(weights_of(backend))
    assert reference.largest_difference(*weights) == 0
