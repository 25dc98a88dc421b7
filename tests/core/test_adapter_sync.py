"""A LoRA run sends its adapter alone, and the built-in engine applies it unmerged."""

from pathlib import Path

import pytest
import reference
import safetensors.torch
import tiny
import torch
from backend_suite import make_episodes, on_ranks, start, train_on
from engine_suite import PROMPT, Rig, change_adapter, check_incomplete_adapter, check_small_update, small_update_model
from saved_runs import export

from baton.actors.rollout.engines.interface import Request
from baton.actors.rollout.engines.torch_engine import TorchEngine
from baton.actors.weights.adapters import adapter_weights
from baton.actors.weights.link import Link
from baton.config.schema import LoraConfig

REQUEST = Request(PROMPT, 8, 1.0, (0,))
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


def make_rig(folder, lora, device="cpu", dtype="float32"):
    model, adapters = tiny.config(folder, dtype).model, LoraConfig(**lora) if lora else None
    return Rig(lambda: TorchEngine(model, torch.device(device), lora=adapters), folder, 1e-4)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    ("family", "targets", "path"),
    [
        ("llama", [], "fused"),
        ("qwen3", ["v_proj", "layers.1.mlp.up_proj"], "fused"),
        ("gpt2", [], "batches"),  # its layers store their weights transposed
        ("qwen3_5", [], "batches"),  # recurrent layers, and a tower
        ("bloom", [], "one sample at a time"),
    ],
)
def test_sampler_and_trainer_agree_after_each_adapter_update(model_folder, tmp_path, device, family, targets, path):
    folder, lora = model_folder(family), {"rank": 4, "alpha": 12, "targets": targets}
    backend, _ = start(folder, device, lora=lora)
    rig = make_rig(folder, lora, device)
    try:
        assert path in rig.engine.describe()
        assert rig.gap(REQUEST, rig.sample(REQUEST)[0]).max() < rig.tolerance
        check_incomplete_adapter(rig, backend)
        for rig.version in (1, 2):
            rig.run(rig.engine.sleep())
            change_adapter(backend)
            rig.run(rig.send(adapter_weights(backend)))
            (tokens,) = rig.sample(REQUEST)
            trained = reference.load(export(backend, tmp_path / str(rig.version)))
            assert {token.version for token in tokens} == {rig.version}
            assert rig.gap(REQUEST, tokens, trained).max() < rig.tolerance
            assert rig.gap(REQUEST, tokens).max() > 0.02
    finally:
        rig.close()


def test_an_adapter_moves_under_two_percent_of_the_bytes_of_every_weight(model_folder, monkeypatch):
    monkeypatch.setattr("baton.actors.weights.link._share_a_host", lambda *_: False)  # so every byte is broadcast
    broadcast, moved = Link._broadcast, []
    monkeypatch.setattr(Link, "_broadcast", lambda link, data: moved.append(data.nbytes) or broadcast(link, data))
    folder = model_folder(hidden_size=256, intermediate_size=512)
    backend, _ = start(folder, lora={"rank": 2})
    totals = []
    for lora, weights in (({"rank": 2}, adapter_weights(backend)), (None, backend.weights(torch.float32))):
        rig = make_rig(folder, lora)
        rig.run(rig.send(weights))
        rig.close()
        totals.append(sum(moved))
        moved.clear()
    assert 0 < totals[0] < 0.02 * totals[1]


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_an_update_that_a_bfloat16_merge_would_erase_reaches_the_sampler(tmp_path, device):
    rig = make_rig(small_update_model(tmp_path), {"rank": 1}, device, "bfloat16")
    try:
        check_small_update(rig)
    finally:
        rig.close()


def test_every_decoder_of_a_fused_model_sees_an_update(tmp_path):
    rig = make_rig(tiny.save_model(tmp_path, max_position_embeddings=64, **DYNAMIC_ROPE), None)
    try:
        rig.sample(Request(PROMPT * 2, 1, 1.0, (0,)))  # beyond 64 tokens, another decoder is built
        rig.change_weights()
        rig.run(rig.send(rig.weights()))
        assert rig.gap(REQUEST, rig.sample(REQUEST)[0]).max() < rig.tolerance
    finally:
        rig.close()


def step_and_export(folder, target, scratch):
    backend, learner = start(folder, dtype="bfloat16", lora={"rank": 3, "alpha": 6})
    train_on(learner, make_episodes(reference.load(folder), [[0.0, 1.0]]))
    export(backend, Path(target, str(torch.distributed.get_rank())))
    return {name: factor.float().numpy() for (name,), factor in adapter_weights(backend)}


@pytest.mark.slow
def test_two_ranks_in_bfloat16_send_the_whole_adapter_and_export_it_on_the_unrounded_base(model_folder, tmp_path):
    folder = model_folder("glm4_moe")  # stored in float32, with experts whose layout in the files is another
    sent_by_rank = on_ranks(2, step_and_export, folder, str(tmp_path))
    expected = safetensors.torch.load_file(f"{folder}/model.safetensors")
    saved = safetensors.torch.load_file(tmp_path / "0/adapter/adapter_model.safetensors")
    factors = {name.removeprefix("base_model.model."): factor for name, factor in saved.items()}
    for layer in {name.partition(".lora_")[0] for name in factors}:
        factors[f"{layer}.lora_B.weight"] *= 2
        expected[f"{layer}.weight"] += factors[f"{layer}.lora_B.weight"] @ factors[f"{layer}.lora_A.weight"]
    assert all(factor.any() for factor in factors.values())
    exported = safetensors.torch.load_file(tmp_path / "0/model.safetensors")
    torch.testing.assert_close(exported, expected, rtol=0, atol=1e-7)
    for sent in sent_by_rank:
        rounded = {name: factor.bfloat16().float().numpy() for name, factor in factors.items()}
        torch.testing.assert_close(sent, rounded, rtol=0, atol=0)
