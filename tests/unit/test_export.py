"""Putting a model in a folder of the user's choice, and `baton export`."""

import asyncio
import contextlib
import json
import shutil
import signal
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from harness import ROOT
from saved_runs import contents, copy_of_release_run, save_run

from baton import cli
from baton.controller.checkpoints import offline_export
from baton.controller.checkpoints.export import export_model
from baton.errors import BatonError, ConfigError
from baton.models.text.chat import ChatFormat

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def baton_export(capsys):
    """Returns the command's exit status and output."""

    def run(*arguments):
        status = cli.main(["export", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def model_in(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.fixture
def export(model_folder, tmp_path):
    def run(target, weights="new", run_name="run", files=("model.safetensors", "config.json")):
        config = tiny.config(model_folder(), checkpoint={"export_dir": str(tmp_path / "copies")})
        config.output_dir = str(tmp_path / run_name)

        async def write(folder):
            for name in files:
                (folder / name).write_text(weights)
            if weights == "cut short":
                raise OSError("No space left on device")

        asyncio.run(export_model(config, ChatFormat(config.model), write, target, 3))

    return run


def test_a_run_replaces_its_own_export_and_nothing_else(export, model_folder, tmp_path):
    target = tmp_path / "deep/best"
    export(target, "old", files=("model-00001.safetensors", "config.json"))
    (target / "own.py").write_text("mine")
    export(target)
    assert [file.read_text() for file in target.glob("*.safetensors")] == ["new"]
    (tmp_path / "code").mkdir()
    (tmp_path / "code/own.py").write_text("mine")
    before = contents(tmp_path)
    assert before["deep/best/own.py"] == b"mine"
    with pytest.raises(ConfigError, match="which this run did not export"):
        export(target, "other", run_name="other")
    with pytest.raises(ConfigError, match=r"holds own\.py"):
        export(tmp_path / "code", files=("own.py", "config.json"))
    with pytest.raises(ConfigError, match="it is a file"):
        export(target / "own.py")
    with pytest.raises(ConfigError, match="loads a model from there"):
        export(tmp_path / model_folder())
    with pytest.raises(BatonError, match="No space left"):
        export(target, "cut short")
    assert contents(tmp_path) == before


def test_only_the_runs_own_model_is_copied_to_the_export_dir(export, tmp_path):
    export(tmp_path / "elsewhere")
    assert not (tmp_path / "copies").exists()
    export(tmp_path / "run/model")
    assert contents(tmp_path / "copies/model-000003") == contents(tmp_path / "run/model") != {}


def test_a_moved_run_of_the_release_exports_without_ray_and_is_not_changed(tmp_path):
    run = copy_of_release_run(tmp_path / "moved")
    before = contents(tmp_path / "moved")
    command = [sys.executable, "-X", "importtime", "-m", "baton", "export", run, "-o", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.startswith("Exported step 2 to")
    assert [line for line in done.stderr.splitlines() if not line.startswith("import time:")] == []
    assert "ray" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    torch.testing.assert_close(weights(tmp_path / "out"), weights(run / "model"), rtol=0, atol=0)
    assert contents(tmp_path / "moved") == before


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
def test_each_kept_step_exports_as_its_trainer_would(baton_export, model_folder, tmp_path, monkeypatch, family, lora):
    monkeypatch.setattr(offline_export, "WINDOW_BYTES", 50_000)
    monkeypatch.setenv("ONLY_IN_THE_JOB", "something")
    changes = {"env": {"A": "${env:ONLY_IN_THE_JOB}"}, "data": {"chat_template_kwargs": {"a": 1}}}
    run = save_run(tmp_path, model_folder(family), lora=lora, **changes)
    monkeypatch.delenv("ONLY_IN_THE_JOB")
    for step, flags in ((1, ["--step", 1]), (2, [])):
        assert baton_export(run, *flags, "-o", tmp_path / "out")[0] == 0
        assert model_in(tmp_path / "out") == contents(tmp_path / f"expected-{step}")


def test_an_adapter_loads_in_peft_and_bfloat16_is_rounded_once(baton_export, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = tmp_path / "base"
    transformers.AutoModelForCausalLM.from_pretrained(model_folder(), dtype=torch.bfloat16).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    run, out = save_run(tmp_path, "base", lora={"rank": 4, "targets": ["v_proj"]}), tmp_path / "out"
    expected = weights(tmp_path / "expected-2")
    assert baton_export(run, "--adapter", "-o", out)[0] == 0
    with contextlib.chdir(out):  # the run named its base model by a relative path
        merged = peft.AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32).merge_and_unload().state_dict()
    torch.testing.assert_close({name: merged[name] for name in expected}, expected)

    assert baton_export(run, "--dtype", "bfloat16", "-o", out)[0] == 0
    assert not list(out.glob("adapter_*"))
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    torch.testing.assert_close(weights(out), {name: t.bfloat16() for name, t in expected.items()}, rtol=0, atol=0)

    base.rename(tmp_path / "base-2")
    for flags in ([], ["--base-model", model_folder()]):
        status, output = baton_export(run, *flags, "-o", out)
        assert status == 2 and "is not the model that the run" in output
    assert baton_export(run, "--base-model", tmp_path / "base-2", "-o", out)[0] == 0
    torch.testing.assert_close(weights(out), expected, rtol=0, atol=0)


@pytest.mark.parametrize("place", ["run/saves", "beside", "memory://exports"])
def test_checkpoint_dir_is_found_after_a_move(baton_export, model_folder, tmp_path, place):
    folder = place if "://" in place else str(tmp_path / "old" / place)
    save_run(tmp_path / "old", model_folder(), checkpoint={"dir": folder})
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert baton_export(moved / "run", "-o", tmp_path / "out")[0] == 0
    assert model_in(tmp_path / "out") == contents(moved / "expected-2")


def test_a_full_run_exports_after_its_base_model_is_gone(baton_export, tmp_path):
    run = copy_of_release_run(tmp_path / "project")
    assert baton_export(run, "--step", 1, "-o", tmp_path / "with")[0] == 0
    shutil.rmtree(run.parent / "start")
    assert baton_export(run, "--step", 1, "-o", tmp_path / "without")[0] == 0
    assert model_in(tmp_path / "without") == model_in(tmp_path / "with")


def test_a_step_that_is_pruned_meanwhile_gives_way_to_the_newest(baton_export, model_folder, tmp_path, monkeypatch):
    run = save_run(tmp_path, model_folder())
    newest = (run / "checkpoints/step-000002").rename(tmp_path / "not yet")
    load = offline_export.load_tensors

    def load_as_the_run_saves(*arguments):
        if newest.exists():
            newest.rename(run / "checkpoints/step-000002")
            shutil.rmtree(run / "checkpoints/step-000001")
        load(*arguments)

    monkeypatch.setattr(offline_export, "load_tensors", load_as_the_run_saves)
    monkeypatch.setattr("baton.support.storage._RETRY_PAUSES", ())
    assert "Exported step 2" in baton_export(run, "-o", tmp_path / "out")[1]
    assert model_in(tmp_path / "out") == contents(tmp_path / "expected-2")


def test_what_cannot_be_exported_is_refused_with_its_cause(baton_export, tmp_path):
    run, out = copy_of_release_run(tmp_path / "project"), tmp_path / "out"
    shard = run / "checkpoints/step-000002/rank-1.bin"
    shard.write_bytes(shard.read_bytes()[::-1])
    before = contents(tmp_path)
    for arguments, expected_status, message in [
        ([run, "--step", 7, "-o", out], 2, "Its kept steps are: 1, 2."),
        ([run, "--adapter", "-o", out], 2, "it has no adapter"),
        ([run.parent, "-o", out], 2, "is not a run folder"),
        ([run, "-o", run / "model"], 2, "keeps its final model there"),
        ([run, "-o", run.parent / "start"], 2, "loads a model from there"),
        ([run, "-o", run.parent / "rows.jsonl/below"], 1, "could not be written"),
        ([run, "-o", out], 1, "rank-1.bin is damaged"),
    ]:
        status, output = baton_export(*arguments)
        assert status == expected_status and message in output, output
    assert contents(tmp_path) == before and not out.exists()
    state = json.loads((run / "run.json").read_text())
    state["identity"]["seed"] = "1"  # so the checkpoints are another run's
    (run / "run.json").write_text(json.dumps(state))
    assert "has no whole checkpoint" in baton_export(run, "-o", out)[1]
