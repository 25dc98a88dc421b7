"""Each family on real vLLM, from its files and after an update, against plain transformers.

vLLM is slow to start, so a sample is run unless ALL_FAMILIES=1 is set.
"""

import os
import shutil

import families
import published
import pytest
import reference
import torch
from backend_suite import start
from engine_suite import (
    PROMPT,
    VLLM_VARIABLES,
    Rig,
    change_adapter,
    check_incomplete_adapter,
    check_small_update,
    small_update_model,
)
from saved_runs import export

from baton.actors.rollout.engines.interface import Request
from baton.actors.rollout.engines.vllm.engine import VllmEngine
from baton.actors.weights.adapters import adapter_weights
from baton.config.schema import LoraConfig, ModelConfig, RolloutConfig

# What is sent: every weight, a LoRA adapter, or a LoRA run's merged weights because vLLM cannot serve its adapter.
RUN = [("gemma3", "adapter"), ("glm4_moe", "merged"), ("gpt_oss", "weights"), ("gemma4+experts", "weights")]
WITH_ADAPTERS = ("llama", "mistral", "mistral3", "qwen2", "qwen3", "gemma2", "gemma3", "granite", "phi3")
if os.environ.get("ALL_FAMILIES"):
    RUN = [(name, "weights") for name in families.WITH_SIBLINGS] + [("glm4_moe", "merged")]
    RUN += [(name, "adapter") for name in WITH_ADAPTERS]
# vLLM's CPU kernels take only some sizes of head, and its gated delta nets only bfloat16.
WIDE_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
DELTA_NETS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
CHANGES = {
    **dict.fromkeys(("qwen2", "olmo3", "smollm3", "phi3", "lfm2", "lfm2_moe", "granitemoehybrid"), WIDE_HEADS),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), families.WIDE_LATENT),
    **{name: {"linear_key_head_dim": 128, "linear_value_head_dim": 128} for name in DELTA_NETS},
}
for mixture in ("qwen3_5_moe", "qwen3_next"):
    CHANGES[mixture] |= {"num_experts_per_tok": 4}  # all of them, or bfloat16 would send some token to another
REQUEST = Request(PROMPT * 7, 8, 1.0, (0,))  # long enough for Ministral 3 to scale its queries


@pytest.mark.parametrize(("name", "sent"), RUN)
def test_vllm_samples_from_the_files_and_then_from_the_trainers_weights(
    model_folder, tmp_path, monkeypatch, name, sent
):
    for variable, value in VLLM_VARIABLES.items():
        monkeypatch.setenv(variable, value)
    family = families.model_type(name)
    if family.startswith("qwen3_5"):
        pytest.importorskip("torchvision", reason="vLLM's module for this family imports it")
    base = shutil.copytree(model_folder(name, **CHANGES.get(family, {})), tmp_path / "base")
    if family == "gpt_oss":
        published.to_mxfp4(base)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lora = {} if sent == "weights" else {"rank": 4, "alpha": 12}
    backend, _ = start(str(base), device, lora=lora)
    dtype, tolerance = ("bfloat16", 0.15) if family in DELTA_NETS else ("float32", 1e-3)
    model = ModelConfig(name=str(base), dtype=dtype)
    rig = Rig(
        lambda: VllmEngine(
            model, RolloutConfig(), torch.device(device), 512, False, lora=LoraConfig(**lora) if lora else None
        ),
        export(backend, tmp_path / "before"),
        tolerance,
        device,
        load=reference.load_published,
    )
    try:
        assert rig.gap(REQUEST, rig.sample(REQUEST)[0]).max() < rig.tolerance
        torch.manual_seed(0)
        if sent == "adapter" and device == "cpu":  # on GPUs vLLM has no float32 adapters
            assert "LoRA unmerged" in rig.engine.describe()
            rig.run(rig.engine.sleep())
            change_adapter(backend)
            check_incomplete_adapter(rig, backend)
            rig.run(rig.send(adapter_weights(backend)))
        else:
            assert ("LoRA merged into the weights" in rig.engine.describe()) == bool(lora)
            for tensor in backend.policy.model.state_dict().values():
                tensor.add_(0.05 * torch.randn_like(tensor))
            rig.run(rig.send(backend.weights(getattr(torch, dtype), file_layout=True)))
        (tokens,) = rig.sample(REQUEST)
    finally:
        rig.close()
    assert rig.gap(REQUEST, tokens, reference.load_published(export(backend, tmp_path / "after"))).max() < rig.tolerance
    assert rig.gap(REQUEST, tokens).max() > 0.3


@pytest.mark.skipif(not os.environ.get("ALL_FAMILIES"), reason="takes an engine of its own")
def test_an_update_that_a_bfloat16_merge_would_erase_reaches_vllm(tmp_path, monkeypatch):
    for variable, value in VLLM_VARIABLES.items():
        monkeypatch.setenv(variable, value)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = ModelConfig(name=small_update_model(tmp_path), dtype="bfloat16")
    lora = LoraConfig(rank=1)
    rig = Rig(lambda: VllmEngine(model, RolloutConfig(), device, 512, False, lora=lora), model.name, 0, device)
    try:
        check_small_update(rig)
    finally:
        rig.close()
