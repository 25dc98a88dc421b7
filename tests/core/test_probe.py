"""The probe that decides whether a model's sequences may be packed."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from baton.actors.rollout.engines.decoding.choosing import proved_decoder
from baton.models.loading import from_config
from baton.models.miniature import miniature
from baton.models.probe import find_path
from baton.models.recurrence.kernels import wrap_kernels

LEAK = "a layer carries state between tokens by a way that Baton does not know"
GEMMA_4_31B = {"hidden_size": 5376, "num_hidden_layers": 60, "num_attention_heads": 32, "num_key_value_heads": 16}
GEMMA_4_31B |= {"num_global_key_value_heads": 4, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}


def skeleton(family, **changes):
    """At the size of the family's default config, which is that of a published model."""
    with torch.device("meta"):
        return from_config(transformers.AutoConfig.for_model(family, **changes))


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("deepseek_v3", "prefix trees"),
        ("gpt_oss", "prefix trees with sliding windows and attention sinks"),
        ("qwen3_5_moe", "prefix trees with recurrent state"),
        ("nemotron_h", "prefix trees with recurrent state"),
        pytest.param("kimi_linear", "prefix trees with recurrent state", marks=pytest.mark.slow),
        pytest.param("gemma4_text", "prefix trees with sliding windows", marks=pytest.mark.slow),
    ],
)
def test_a_model_of_real_size_is_proved_on_a_small_one(family, path):
    model = skeleton(family, **GEMMA_4_31B if family == "gemma4_text" else {})
    assert (str(find_path(model)), str(proved_decoder(model))) == (path, "batches")
    assert miniature(model).num_parameters() < 60e6 < 1e9 < model.num_parameters()


@pytest.mark.parametrize(
    ("family", "obstacle"),
    [
        ("jamba", LEAK),  # Mamba 1
        ("bloom", "its attention cannot be replaced"),
        ("llama4_text", "its attention mask is neither causal nor a sliding window"),
    ],
)
def test_an_unsuited_model_is_told_why(family, obstacle):
    model = skeleton(family)
    assert find_path(model).obstacle == obstacle
    assert str(proved_decoder(model)).startswith("one sample at a time")


def llama_with(leak, depth):
    """A Llama of 40 layers, one of which adds `leak(states)` to its output."""

    class LeakingMLP(modeling_llama.LlamaMLP):
        def forward(self, states):
            return super().forward(states) + leak(states)

    class Leaking(modeling_llama.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[depth].mlp = LeakingMLP(config)

    Leaking.__module__ = modeling_llama.__name__  # transformers reads a model's file before it swaps its attention
    with torch.device("meta"):
        return Leaking(transformers.LlamaConfig(num_hidden_layers=40))


@pytest.mark.parametrize("depth", [0, 37])
@pytest.mark.parametrize("shift", [1, -1])
@pytest.mark.parametrize("weight", [1e-30, 0.0])
def test_a_leak_is_found_however_faint_and_however_deep(weight, shift, depth):
    assert find_path(llama_with(lambda states: weight * states.roll(shift, 1), depth)).obstacle == LEAK


def test_a_layer_that_counts_places_in_the_pack_is_found():
    model = llama_with(lambda states: 1e-3 * torch.arange(states.shape[1])[:, None], 5)
    assert find_path(model).obstacle == "a packed pass does not give the model's own log-probs"
    assert find_path(llama_with(torch.zeros_like, 5)).is_packed


def test_a_config_that_cannot_be_narrowed_is_not_built_at_full_size():
    assert "no small model can be built" in find_path(skeleton("blt")).obstacle


def test_a_buffer_that_transformers_does_not_know_is_not_left_as_raw_memory():
    class Own(modeling_llama.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("frequencies", torch.ones(4096), persistent=False)

    with torch.device("meta"):
        model = Own(transformers.LlamaConfig())
    first, second = (miniature(model).frequencies for _ in range(2))
    assert torch.equal(first, second)
    assert 0 < first.min() < first.max() < 1


def test_the_kernels_in_a_models_own_code_are_left_alone(monkeypatch):
    monkeypatch.setitem(globals(), "causal_conv1d_fn", None)  # as where its package is not installed
    wrap_kernels(type("Own", (torch.nn.Module,), {})())
    assert globals()["causal_conv1d_fn"] is None


def test_the_miniature_is_the_same_for_any_dtype_and_random_state():
    torch.manual_seed(1)
    first = miniature(skeleton("lfm2").bfloat16()).state_dict()
    state = torch.manual_seed(2).get_state()
    second = miniature(skeleton("lfm2", dtype="bfloat16")).state_dict()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert {tensor.dtype for tensor in first.values()} == {torch.float32}
    assert torch.equal(state, torch.get_rng_state())
