"""The model that is loaded, and the one that is exported."""

import json
import shutil

import pytest
import reference
import safetensors.torch
import tiny
import torch
import transformers
from backend_suite import start
from saved_runs import export

from baton.actors.train.backends.factory import open_backend
from baton.config.schema import ModelConfig
from baton.errors import ConfigError
from baton.models.loading import load_model
from baton.models.text.chat import ChatFormat

OWN_CODE = {
    "settings.py": "import transformers\nclass OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n",
    "base.py": "from transformers import LlamaForCausalLM as Base\n",
    "own.py": "from .base import Base\nfrom .settings import OwnConfig\nclass Own(Base):\n    config_class = OwnConfig\n",
}


@pytest.fixture
def folder(model_folder, tmp_path):
    """A copy of a tiny model, to be changed."""
    return shutil.copytree(model_folder("qwen3"), tmp_path / "model")


def change_tensors(folder, change):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(file.read_bytes())), file, {"format": "pt"})


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {f"_orig_mod.{name}": t for name, t in tensors.items()}, "with the prefix '_orig_mod.'"),
        (
            lambda tensors: {n: t for n, t in tensors.items() if "1.mlp.up" not in n},
            "lacks the tensor model.layers.1.mlp.up_proj.weight",
        ),
        (lambda tensors: {n: t for n, t in tensors.items() if "lm_head" not in n}, "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(3)}, "model.norm.weight do not have the shapes"),
    ],
    ids=["compiled", "missing", "no head", "misshapen"],
)
def test_no_weight_is_left_random(check, folder, change, message):
    change_tensors(folder, change)
    assert message in check(model={"name": str(folder)})[2]
    with pytest.raises(ConfigError, match=message):  # which is where a hub model's weights are first seen
        load_model(ModelConfig(name=str(folder)), torch.float32)


def test_a_tensor_that_the_model_has_no_use_for_is_named(check, folder):
    change_tensors(folder, lambda tensors: tensors | {"v_head.weight": torch.ones(3)})
    assert "no use for the tensor v_head.weight" in check(model={"name": str(folder)})[1].notes[-1]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_whole_model_passes_without_a_warning(check, model_folder, family):
    _, checked, problems = check(model={"name": model_folder(family)})
    assert (problems, len(checked.notes)) == ("", 1)


def test_weights_in_torchs_own_format_pass(check, folder):
    torch.save(safetensors.torch.load((folder / "model.safetensors").read_bytes()), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert check(model={"name": str(folder)})[2] == ""


def test_a_tokenizer_that_does_not_fit_the_model_is_noticed(check, model_folder, folder):
    assert "has embeddings for 300" in check(model={"name": model_folder(vocab_size=300)})[2]
    assert "belong together" in check(model={"name": model_folder(vocab_size=1000)})[1].notes[-1]
    (words := tiny.tokenizer()).add_tokens(["<new>"])
    words.save_pretrained(folder)
    assert (
        "the token <new>, for which the model has no embedding"
        in check([{"prompt": "<new>"}], model={"name": str(folder)})[2]
    )
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in check(model={"name": str(folder)})[2]


def test_the_export_of_a_model_with_code_of_its_own_loads_by_itself(check, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(model_folder(), tmp_path / "own")
    for name, code in OWN_CODE.items():
        (folder / name).write_text(code)
    change_config(
        folder, model_type="own", auto_map={"AutoConfig": "settings.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    )
    config, _, problems = check(model={"name": str(folder), "trust_remote_code": True})
    assert problems == ""
    exported = export(open_backend(config, torch.device("cpu")), tmp_path / "exported")
    shutil.rmtree(folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(exported, trust_remote_code=True)
    assert type(loaded).__name__ == "Own"
    assert reference.largest_difference(loaded.state_dict(), reference.load(model_folder()).state_dict()) == 0


def test_an_export_does_not_claim_that_a_separate_head_is_tied(folder, tmp_path):
    change_config(folder, tie_word_embeddings=True)
    exported = export(start(str(folder))[0], tmp_path / "exported")
    assert json.loads((exported / "config.json").read_text())["tie_word_embeddings"] is False


def test_an_export_is_prompted_and_stops_and_samples_as_the_policy_did(model_folder, trl_template, tmp_path):
    """Its template ends a turn with a token that the model's own files do not declare."""
    model = ModelConfig(name=model_folder(template=trl_template("qwen3"), eos="<|eot_id|>", stops=0))
    chat, question = ChatFormat(model, {"enable_thinking": False}), [{"role": "user", "content": "Hi"}]
    chat.save_for_inference(tmp_path, 0.7)
    words, options = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        {"add_generation_prompt": True, "tokenize": False},
    )
    assert words.apply_chat_template(question, **options) == chat.render(question)
    assert (
        words.apply_chat_template(question, enable_thinking=True, **options)
        == ChatFormat(model).render(question)
        != chat.render(question)
    )
    generation = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert words.convert_ids_to_tokens(generation.eos_token_id) == ["<|eot_id|>", "<|im_end|>"]
    assert (generation.temperature, generation.top_k, generation.repetition_penalty) == (0.7, 0, None)


def test_a_models_revision_reaches_every_load(model_folder, monkeypatch):
    asked = []
    for kind in ("AutoConfig", "AutoTokenizer", "AutoModelForCausalLM"):
        original = getattr(transformers, kind).from_pretrained

        def from_folder(name, original=original, **options):
            asked.append(options.get("revision"))
            return original(model_folder(), **options)

        monkeypatch.setattr(getattr(transformers, kind), "from_pretrained", from_folder)
    ChatFormat(config := ModelConfig(name=model_folder(), revision="v1"))
    load_model(config, torch.float32)
    assert len(asked) >= 3 and set(asked) == {"v1"}
