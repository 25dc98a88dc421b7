"""The memory plan's estimate against the measured peak of real steps. benchmarks/memory.py has more and larger cases."""

import pytest
import tiny
import torch
from backend_suite import on_ranks
from peak_memory import estimated_and_measured, save_random_model

from baton.config.schema import ModelConfig
from baton.controller.cluster.memory import sizes

_SHARED = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SHAPES = {
    "llama": {"intermediate_size": 384, "num_hidden_layers": 6, "vocab_size": 512},
    "qwen3": {"intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 16384, "tie_word_embeddings": True},
    "qwen3_moe": {"moe_intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
    | {"num_experts": 8, "num_experts_per_tok": 4},
}


@pytest.mark.parametrize("family", SHAPES)
def test_the_estimate_is_within_15_percent_of_the_measured_peak(family, tmp_path):
    folder = save_random_model(tmp_path, family, **_SHARED | SHAPES[family])
    for tokens in (256, 1024):
        estimated, measured = estimated_and_measured(folder, tokens)
        assert estimated == pytest.approx(measured, rel=0.15)


def _sharded_cases(folder, scratch):
    return [
        estimated_and_measured(folder, 512, train={"activation_checkpointing": True}),
        estimated_and_measured(folder, 512, train={"context_parallel": 2}),
        estimated_and_measured(folder, 256, dtype="bfloat16"),
    ]


@pytest.mark.slow
def test_the_estimate_holds_for_sharded_ranks(tmp_path):
    folder = save_random_model(tmp_path, "llama", **_SHARED | SHAPES["llama"])
    for cases in on_ranks(2, _sharded_cases, folder):
        for estimated, measured in cases:
            assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_next", "granitemoehybrid", "deepseek_v3", "gpt_oss", "bloom"])
def test_a_model_of_any_kind_is_traced_and_not_guessed_at(family, model_folder, monkeypatch):
    monkeypatch.setattr(sizes, "_measured", {})
    monkeypatch.setattr(sizes, "_guess_activations", lambda *_: pytest.fail("the pass on the meta device failed"))
    found = sizes.measure(ModelConfig(name=model_folder(family)), torch.float32)
    assert all(layer.saved and (layer.cache or layer.state) for layer in found.layers)
    assert all(bool(layer.saved_by_pair) == (family in tiny.PLAIN) for layer in found.layers)


def test_a_model_that_cannot_run_on_the_meta_device_gets_a_rough_figure(model_folder, monkeypatch):
    def saved():
        monkeypatch.setattr(sizes, "_measured", {})
        return sizes.measure(ModelConfig(name=model_folder()), torch.float32).layers[0].saved

    traced = saved()
    monkeypatch.setattr(sizes, "run_packed", lambda model, ids, *_: ids.tolist())
    assert traced != saved() == pytest.approx(traced, rel=0.3)
