"""The command line's help, `baton init`, and what a stopped run says."""

import importlib.metadata
import json
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT
from saved_runs import contents, copy_of_release_run

from baton import cli
from baton.config.load import load_config
from baton.controller.preflight.inputs import Problems
from baton.controller.preflight.readiness import check_task


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize("command", ["init", "check", "train", "eval", "export", "report", "serve"])
def test_each_commands_help_has_examples_that_are_valid(command, capsys):
    cli.main(["init", "."])
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    examples = re.findall(r"(?m)^  baton (.*)", capsys.readouterr().out.partition("examples:")[2])
    assert examples
    for example in examples:
        arguments = cli._parse(shlex.split(example))
        assert arguments.command == command
        if "config" in arguments:
            load_config(arguments.config, arguments.overrides)


def test_the_version_is_printed_without_importing_any_dependency():
    command = [sys.executable, "-X", "importtime", "-m", "baton", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == f"baton {importlib.metadata.version('baton-rl')}\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"numpy", "pydantic", "yaml", "torch", "ray"}


def test_init_writes_a_task_that_passes_the_checks(model_folder, monkeypatch):
    assert cli.main(["init", "my/task"]) == 0
    monkeypatch.chdir("my/task")
    problems = Problems()
    checked = check_task(load_config("config.yaml", [f"model.name={model_folder()}"]), problems)
    assert problems == [] and not any("Warning" in note for note in checked.notes)
    reward = runpy.run_path("reward.py")["correct"]
    row = json.loads(Path("train.jsonl").read_text().splitlines()[1])
    assert row == {"prompt": "What is 1 + 2?", "answer": 3}
    assert [reward(reply, row["answer"], "stop") for reply in ("1 + 2 = 3.", "3 or 4", "")] == [1, 0, 0]


def test_init_overwrites_nothing(tmp_path, capsys):
    Path("test.jsonl").write_text("mine")
    assert cli.main(["init", "."]) == cli.main(["init", "test.jsonl"]) == 2
    assert "already has test.jsonl" in capsys.readouterr().err
    assert contents(tmp_path) == {"test.jsonl": b"mine"}


def test_a_stopped_run_prints_a_command_that_gives_its_model(tmp_path, monkeypatch, capsys):
    run = copy_of_release_run(tmp_path / "my project")
    monkeypatch.setattr("baton.commands.run_command", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli.main(["train", str(run / "config.yaml"), f"output_dir={run}"]) == 1
    advice, _, command = capsys.readouterr().err.partition(" run: baton ")
    assert advice == "Stopped. To get the model of step 2,"
    assert cli.main(shlex.split(command)) == 0
    assert Path("run-step-2/model.safetensors").is_file()
