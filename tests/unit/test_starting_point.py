"""Starting from a checkpoint or a PEFT adapter, and the checks on a teacher and a reference."""

import gc
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from saved_runs import contents, save_run

from baton.actors.train.backends.factory import open_backend
from baton.config.load import load_config
from baton.config.save import public_tree
from baton.controller.preflight.memory_checks import estimate_on_cpus
from baton.controller.preflight.starting_point import StartingPoint
from baton.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:fan_in_fan_out")
IDS = torch.arange(20, 32)[None]


def test_a_run_keeps_the_checkpoint_that_it_starts_from_and_a_check_keeps_nothing(check, model_folder, tmp_path):
    old = save_run(tmp_path / "old", model_folder(), checkpoint={"dir": str(tmp_path / "old/saves")})
    expected = contents(tmp_path / "old/expected-1")
    assert "Its kept steps are: 1, 2." in check(model={"name": f"{old}/checkpoints/step-000003"})[2]
    checked = check(model={"name": str(tmp_path / "old/saves/step-000001")})[1]
    assert contents(checked.config.model.name) == expected
    del checked
    gc.collect()
    assert {path.name for path in tmp_path.iterdir()} == {"old", "rows.jsonl"}

    first = check(model={"name": f"{old}/checkpoints/step-000001"})[1]
    first.start.keep()
    assert first.config.model.name == str(tmp_path / "run/start")
    assert {path.name for path in tmp_path.iterdir()} == {"old", "rows.jsonl", "run"}
    (tmp_path / "run/run.json").write_text(json.dumps({"format": 1, "saved": 5}))
    other = check(model={"name": f"{old}/checkpoints/step-000002"})[1]
    assert other.identity != first.identity
    with pytest.raises(ConfigError, match=r"began with .*step-000001"):
        other.start.keep()

    shutil.rmtree(tmp_path / "old")
    for name in (f"{old}/checkpoints/step-000001", first.config.model.name):
        assert check(model={"name": name})[1].identity == first.identity
    assert contents(tmp_path / "run/start").items() >= expected.items()


def save_adapter(folder, base, **settings):
    """Returns the adapted model's logits."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return model.eval()(IDS).logits


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.1}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3", {"layers_to_transform": [1], "lora_alpha": 3}),
        ("gpt2", {"target_modules": r".*attn\.c_(attn|proj)"}),
    ],
)
def test_the_policy_starts_as_peft_loads_the_adapter(check, model_folder, tmp_path, family, settings):
    expected = save_adapter(tmp_path / "adapter", model_folder(family), **settings)
    _, checked, problems = check(model={"name": str(tmp_path / "adapter")})
    assert problems == "" and checked.config.model.name == model_folder(family)
    model = open_backend(checked.config, torch.device("cpu")).policy.model
    model.set_attn_implementation("eager")
    torch.testing.assert_close(model(IDS).logits, expected)
    assert check(**public_tree(checked.config))[1].identity == checked.identity

    checked.start.merge_adapter()
    merged = transformers.AutoModelForCausalLM.from_pretrained(checked.start.config.model.name)
    torch.testing.assert_close(merged(IDS).logits, expected, rtol=1e-4, atol=1e-4)


def test_an_adapter_on_the_hub_becomes_its_folder_in_the_cache(check, model_folder, tmp_path, monkeypatch):
    commit = "a" * 40
    snapshot = tmp_path / "hub/models--me--adapter/snapshots" / commit
    save_adapter(snapshot, model_folder())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    _, checked, problems = check(model={"name": "me/adapter", "revision": commit})
    assert problems == ""
    assert (checked.config.model.name, checked.config.model.revision) == (model_folder(), None)
    assert checked.config.lora.adapter == str(snapshot)


def test_an_adapter_needs_no_model_name_and_is_part_of_the_runs_identity(check, model_folder, tmp_path):
    adapter = str(tmp_path / "adapter")
    save_adapter(adapter, model_folder())
    config = load_config({"lora": {"adapter": adapter}, "data": {"train": "rows.jsonl"}, "rewards": ["gsm8k"]})
    assert StartingPoint(config).config.model.name == model_folder()
    fresh = check(lora={"rank": 4, "alpha": 8, "targets": ["q_proj"]})[1]
    assert check(lora={"adapter": adapter})[1].identity["lora"] != fresh.identity["lora"]
    assert "lora.rank: the adapter has 4" in check(lora={"adapter": adapter, "rank": 8})[2]
    assert (
        "does not fit the base model"
        in check(lora={"adapter": adapter}, model={"name": model_folder("qwen3", head_dim=16)})[2]
    )
    assert "the base model does not have" in check(lora={"adapter": adapter}, model={"name": model_folder("gpt2")})[2]
    assert "is a PEFT adapter" in check(teacher={"name": adapter}, algorithm={"name": "distill"})[2]
    assert "has no adapter_config.json. A LoRA run's adapter is" in check(lora={"adapter": model_folder()})[2]
    Path(adapter, "adapter_model.safetensors").write_text("cut short")
    assert "cannot read" in check(lora={"adapter": adapter})[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["norm"]}, "sets modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "sets rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "sets alpha_pattern"),
        ({"bias": "all"}, "sets bias"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "has no place for"),
    ],
)
def test_an_adapter_that_is_more_than_plain_lora_is_refused(check, model_folder, tmp_path, settings, message):
    save_adapter(tmp_path / "adapter", model_folder("qwen3"), **settings)
    assert message in check(model={"name": str(tmp_path / "adapter")})[2]


@pytest.mark.parametrize("section", ["teacher", "reference"])
def test_a_second_model_must_read_the_policys_tokens(check, model_folder, tmp_path, section):
    def problems(name, **changes):
        algorithm = {"teacher_coef" if section == "teacher" else "kl_coef": 0.1}
        return check(**{section: {"name": str(name)}}, algorithm=algorithm, **changes)[2]

    assert problems(model_folder("qwen3", vocab_size=448)) == ""
    assert f"{section}.name: there is no folder" in problems(tmp_path / "nothing")
    assert "`baton export`" in problems(tmp_path / "checkpoints/step-000001")
    assert "only 300 embeddings" in problems(model_folder(vocab_size=300))
    assert "Set model.max_context: 512" in problems(model_folder("gpt2"))
    assert problems(model_folder("gpt2"), model={"max_context": 512}) == ""

    swapped = shutil.copytree(model_folder(), tmp_path / "swapped")
    words = json.loads((swapped / "tokenizer.json").read_text())
    ids = words["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(words))
    assert "is 'b' there and 'a' in the policy (2 differ in all)" in problems(swapped)


def test_the_memory_estimate_counts_the_teacher(check, model_folder, tmp_path):
    settings = transformers.AutoConfig.from_pretrained(model_folder(), vocab_size=2**23)
    settings.save_pretrained(tmp_path / "large")
    config, _, _ = check()
    config.teacher.name = str(tmp_path / "large")
    (line,) = estimate_on_cpus(config, SimpleNamespace(rollout=[]))
    assert "2.0 GiB of weights" in line and "537M in the teacher" in line  # 2**23 rows of 64 float32 values
