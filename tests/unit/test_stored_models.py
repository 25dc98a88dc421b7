"""Checkpoints that are more than a plain language model: with a tower, with buffers, or quantised."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import families
import peft
import published
import pytest
import reference
import torch
import transformers
from backend_suite import start
from published import rewrite, settings_in, tensors_in
from saved_runs import contents, export, save_run

from baton.actors.train.backends.factory import open_backend
from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.actors.weights.link import Link, host_store, join_store, receive_into, send_weights
from baton.commands import export as export_command
from baton.config.schema import ModelConfig
from baton.controller.preflight.memory_checks import estimate_on_cpus
from baton.models.loading import load_model, restore_float32
from baton.models.stored.quantised import expanded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

IDS = torch.arange(20, 50)[None]
CPU = torch.device("cpu")
# What people load each family with, and then hand to peft.
PEFT_HOSTS = dict.fromkeys(families.TOWERS, transformers.AutoModelForCausalLM) | {
    "mistral3": transformers.AutoModelForImageTextToText
}


@pytest.fixture
def copy_of(model_folder, tmp_path):
    return lambda family, **changes: shutil.copytree(model_folder(family, **changes), tmp_path / "base")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@torch.no_grad()
def logits(model):
    model.set_attn_implementation("eager")
    return model.eval()(input_ids=IDS, use_cache=False).logits.float()


def assert_same_logits(model, other):
    torch.testing.assert_close(logits(model), logits(other), rtol=0, atol=1e-4)


def is_language(name):
    return "language_model" in name or name.startswith("lm_head")


def without_dtypes(settings):
    return {k: without_dtypes(v) if isinstance(v, dict) else v for k, v in settings.items() if k != "dtype"}


@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("family", families.TOWERS)
def test_a_model_with_a_tower_is_exported_whole_as_it_came(copy_of, tmp_path, family, lora):
    base, out = copy_of(family, stored="bfloat16"), tmp_path / "out"
    rewrite(base, before := tensors_in(base) | {"mtp.fc.weight": torch.randn(3, 5).bfloat16()})
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    run = save_run(tmp_path, str(base), steps=(1,), lora=lora)
    export_command.run(run, out)
    assert contents(out).items() > contents(tmp_path / "expected-1").items()
    assert (out / "preprocessor_config.json").read_text() == '{"size": 28}'
    assert without_dtypes(settings_in(out)) == without_dtypes(settings_in(base))
    after, others = tensors_in(out), [name for name in before if not is_language(name)]
    assert after.keys() == before.keys()
    assert len(others) > 5
    assert_same({name: after[name] for name in others}, {name: before[name] for name in others})

    trainer, _ = start(str(base), lora=lora)
    load_tensors(
        {f"model/{n}": p.detach() for n, p in trainer.trained().items()}, f"{run}/checkpoints/step-000001", int
    )
    assert (logits(trainer.policy.model) - logits(reference.load_published(base))).abs().max() > 0.1
    assert_same_logits(reference.load_published(out), trainer.policy.model)
    if lora:
        adapted = peft.PeftModel.from_pretrained(reference.load(base, PEFT_HOSTS[family]), out / "adapter")
        assert_same_logits(adapted, trainer.policy.model)
        assert not [name for name, _ in adapted.named_parameters() if "lora" in name and "vis" in name]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "mistral3"])
def test_an_adapter_for_the_whole_wrapper_adapts_the_language_model(check, model_folder, tmp_path, family):
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        r=4, target_modules=["q_proj", "down_proj", "fc1", "linear_fc1"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(reference.load_published(model_folder(family), torch.float32), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    _, checked, problems = check(model={"name": str(tmp_path / "adapter")})
    assert problems == ""
    assert "it also adapts the model's tower" in "".join(checked.notes)
    assert_same_logits(open_backend(checked.config, CPU).policy.model, adapted)
    checked.start.merge_adapter()
    assert_same_logits(reference.load_published(checked.start.config.model.name), adapted)


def test_lora_targets_that_are_only_in_the_tower_are_refused(check, model_folder):
    assert "all in a tower" in check(model={"name": model_folder("gemma3")}, lora={"rank": 4, "targets": ["fc1"]})[2]


def test_a_checkpoint_of_gemma_in_its_wrapper_loads(model_folder, tmp_path):
    """The first release trained that class, so its checkpoints have the wrapper's names and the tower."""
    wrapper = reference.load_published(model_folder("gemma3", seed=1), torch.float32)
    saved = {f"model/{name}": parameter.detach() for name, parameter in wrapper.named_parameters()}
    assert save_tensors(saved, str(tmp_path), lambda: None) is None
    backend, _ = start(model_folder("gemma3"))
    load_tensors(backend.tensors(), str(tmp_path), lambda: None)
    assert_same_logits(backend.policy.model, wrapper)


def test_the_memory_estimate_leaves_out_the_tower(check, copy_of):
    base = copy_of("gemma3")
    config, _, _ = check(model={"name": str(base)})
    vision = settings_in(base)["vision_config"] | {"intermediate_size": 2**24}
    (base / "config.json").write_text(json.dumps(settings_in(base) | {"vision_config": vision}))
    (line,) = estimate_on_cpus(config, SimpleNamespace(rollout=[]))
    assert "(0M parameters)" in line


def test_a_tied_tensor_is_exported_under_each_name_that_it_had_and_no_stale_copy_is(copy_of, tmp_path):
    base = copy_of("gpt2")
    before = {name.removeprefix("transformer."): tensor for name, tensor in tensors_in(base).items()}
    rewrite(base, before | {"lm_head.weight": before["wte.weight"].clone()})
    save_run(tmp_path, str(base), steps=(1,))
    after = tensors_in(tmp_path / "expected-1")
    assert len(after) == len(before) + 1
    assert not [name for name in after if any(after[name].equal(old) for old in before.values())]
    assert_same(after["lm_head.weight"], after["transformer.wte.weight"])


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_model_is_exported_as_it_was_loaded_after_its_folder_has_gone(
    copy_of, model_folder, tmp_path, family, replaced
):
    before = tensors_in(base := copy_of(family)) | {"spare.weight": torch.ones(3)}
    rewrite(base, before)
    backend, _ = start(str(base))
    shutil.rmtree(base)
    if replaced:
        shutil.copytree(model_folder(family, seed=1), base)
    assert_same(tensors_in(export(backend, tmp_path / "out")), before)


def test_gemmas_embedding_scale_is_not_left_rounded(model_folder):
    model = load_model(ModelConfig(name=model_folder("gemma4", stored="bfloat16")), "auto")
    restore_float32(model)
    assert model.model.embed_tokens_per_layer.embed_scale == torch.tensor(8**0.5)


def test_float32_tensors_in_a_bfloat16_checkpoint_are_exported_unrounded(copy_of, tmp_path):
    base = copy_of("qwen3_5", stored="bfloat16")
    before = tensors_in(base)
    rates = {name: torch.rand(tensor.shape) for name, tensor in before.items() if name.endswith("A_log")}
    rewrite(base, before | rates)
    export_command.run(save_run(tmp_path, str(base), steps=(1,), lora={"rank": 4}), tmp_path / "out")
    after = tensors_in(tmp_path / "out")
    assert rates
    assert_same({name: after[name] for name in rates}, rates)


@pytest.mark.parametrize(("family", "buffer"), [("glm4_moe", "e_score_correction_bias"), ("gemma4", "layer_scalar")])
def test_buffers_reach_a_bfloat16_engine_and_export_unrounded(model_folder, tmp_path, family, buffer):
    backend, _ = start(model_folder(family, seed=1))
    engine = load_model(ModelConfig(name=model_folder(family)), torch.bfloat16)
    with ThreadPoolExecutor(1) as pool:
        store, address = host_store("127.0.0.1", 30)
        loading = pool.submit(lambda: receive_into(engine, Link(join_store(address, 30), 1, 2, "127.0.0.1", CPU, 30)))
        sent = send_weights(backend.weights(torch.bfloat16), 1, {0: Link(store, 0, 2, "127.0.0.1", CPU, 30)})
        assert sent == (loading.result(), [])
    assert_same(
        engine.state_dict(), load_model(ModelConfig(name=model_folder(family, seed=1)), torch.bfloat16).state_dict()
    )

    exact = {name: tensor for name, tensor in tensors_in(model_folder(family, seed=1)).items() if buffer in name}
    after = tensors_in(export(backend, tmp_path, torch.bfloat16))
    assert exact
    assert_same({name: after[name] for name in exact}, exact)


def test_a_parameter_that_transformers_keeps_in_float32_is_not_rounded(model_folder):
    backend, _ = start(model_folder("ernie4_5_moe", moe_num_experts=4, moe_k=2, moe_intermediate_size=32))
    engine = load_model(backend.policy.model.stored.source, torch.bfloat16)
    assert {parameter.dtype for parameter in engine.parameters()} == {torch.float32, torch.bfloat16}
    assert_same({n: tensor for names, tensor in backend.weights(torch.bfloat16) for n in names}, engine.state_dict())


@pytest.mark.parametrize(
    ("family", "quantise"),
    [
        ("gpt_oss", published.to_mxfp4),
        ("deepseek_v3", lambda folder: published.to_fp8(folder, block=48)),  # its last blocks are cut short
        ("mistral3", published.to_fp8),
    ],
    ids=["mxfp4", "fp8 blocks", "fp8 with a tower"],
)
def test_a_quantised_checkpoint_is_expanded_and_exported_unquantised(check, copy_of, tmp_path, family, quantise):
    base = copy_of(family, stored="bfloat16")
    unquantised = tensors_in(base)
    values = quantise(base)
    assert 0 < reference.largest_difference(values, unquantised) < 0.1
    config, checked, problems = check(model={"name": str(base)})
    assert problems == ""
    assert "weights are expanded as they load" in "".join(checked.notes)
    out = export(open_backend(config, CPU), tmp_path / "out")
    assert reference.largest_difference(tensors_in(out), values) == 0
    assert "quantization_config" not in Path(out, "config.json").read_text()
    assert_same_logits(load_model(config.model, torch.float32), reference.load_published(out))
    assert_same(
        load_model(config.model, torch.bfloat16).state_dict(),
        load_model(ModelConfig(name=str(out)), torch.bfloat16).state_dict(),
    )


def test_mxfp4_is_expanded_as_transformers_does_it(copy_of):
    published.to_mxfp4(base := copy_of("gpt_oss", stored="bfloat16"))
    expanding = transformers.Mxfp4Config(dequantize=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=expanding)
    assert_same(load_model(ModelConfig(name=str(base)), "auto").state_dict(), expected.state_dict())


def test_fp8_weights_whose_scales_are_not_found_are_refused(check, copy_of):
    published.to_fp8(base := copy_of("qwen3"))
    rewrite(base, {name.replace("weight_scale_inv", "scale"): tensor for name, tensor in tensors_in(base).items()})
    assert "in a form that Baton cannot expand" in check(model={"name": str(base)})[2]


def test_fp8_weights_that_the_config_does_not_mention_are_refused(check, copy_of):
    published.to_fp8(base := copy_of("qwen3"))
    rewrite(base, tensors_in(base))
    settings = {key: value for key, value in settings_in(base).items() if key != "quantization_config"}
    (base / "config.json").write_text(json.dumps(settings))
    assert "is stored in FP8, but config.json has no quantization_config" in check(model={"name": str(base)})[2]


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_fp8_scales_for_each_row_scale_the_rows(shape):
    stored = {
        "a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "a.weight_scale": torch.tensor([2.0, 3]).view(shape),
    }
    assert expanded(stored, {"quant_method": "fp8"})["a.weight"]().tolist() == [[2, 2], [3, 3]]


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_any_other_quantisation_is_refused(check, copy_of, family):
    base = copy_of(family)
    rewrite(base, tensors_in(base), quantization_config={"quant_method": "awq", "bits": 4})
    assert "expands only MXFP4 and FP8, not awq" in check(model={"name": str(base)})[2]
