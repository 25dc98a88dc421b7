"""Runs whose workers, storage and tracking server fail under them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import reference
from harness import ROOT, Command, baton, free_port, mlflow_run, mlflow_server, settings

ENDLESS = {"steps": 10_000, "lr": 0.01, "prompts_per_step": 2}

# Makes every Python process see the folder in NO_APPENDS as a Databricks Volume.
VOLUME = """
import errno, os, sys
def refuse(event, arguments):
    if event in ("open", "os.rename", "fcntl.flock") and os.environ["NO_APPENDS"] in str(arguments[0]):
        if event != "open" or arguments[2] & (os.O_APPEND | os.O_RDWR):
            raise OSError(errno.ENOTSUP, "not supported on this volume")
sys.addaudithook(refuse)
"""

# Makes the engine's process drop one tensor of the second update, as a faulty loader would.
FAULTY_LOADER = """
import sys
def reward(completion):
    return len(completion)
if "baton.actors.rollout.actor" in sys.modules:
    import torch
    calls = []
    def copy_(self, source):
        in_transfer = sys._getframe(1).f_globals["__name__"] == "baton.actors.weights.link"
        calls.extend([1] * in_transfer)
        return self if in_transfer and len(calls) == 30 else torch.Tensor.copy_(self, source)
    torch.nn.Parameter.copy_ = copy_
"""


def events(config):
    return [(event["kind"], event["message"]) for event in reference.records(f"{config['output_dir']}/events.jsonl")]


def test_a_short_chaos_run_ends_with_an_undisturbed_runs_weights_and_state(tmp_path):
    arguments = ["--kills=4", "--staleness=0", "--own-step"]
    with Command([sys.executable, "benchmarks/chaos.py", *arguments], tmp_path / "log") as chaos:
        assert chaos.status(880) == 0
        assert "largest difference from an undisturbed run's weights" in chaos.output
        assert "the step's state equals the undisturbed run's" in chaos.output


def test_stuck_workers_are_replaced_until_the_restart_budget_is_spent(model_folder, tmp_path):
    cluster = {"stuck_timeout": 6, "max_restarts": 2}
    config = settings(tmp_path, model_folder(), train=ENDLESS, cluster=cluster, checkpoint={"every": 2})
    with baton("train", config) as run:
        run.wait_for_steps(3)
        with baton("train", config, name="second") as second:
            assert second.status() == 2
            assert f"process {run.process.pid} on" in second.output
        for count, title in enumerate(("RolloutActor", "TrainActor"), 1):
            run.children(title)[0].send_signal(signal.SIGSTOP)
            run.wait_for(f"(restart {count} of 2)")
            run.wait_for_steps(3)
        run.children("RolloutActor")[0].kill()
        assert run.status() == 1
        assert "cluster.max_restarts (2) is used up" in run.output
    assert [message.split(":")[0] for kind, message in events(config) if kind == "restart"] == [
        "rollout-0 is stuck",
        "train-0 is stuck",
    ]
    info = mlflow_run(config)[1]
    assert info.info.status == "FAILED"
    assert sum("is stuck" in tag for tag in info.data.tags.values()) == 2


def test_a_run_on_a_volume_outlives_an_mlflow_outage_and_ctrl_c_and_resumes_on_two_replicas(model_folder, tmp_path):
    (tmp_path / "hooks").mkdir()
    (tmp_path / "hooks/sitecustomize.py").write_text(VOLUME)
    env, port = {"PYTHONPATH": f"{tmp_path}/hooks:{ROOT}", "NO_APPENDS": str(tmp_path / "run")}, free_port()
    tracking, checkpoint = {"tracking_uri": f"http://127.0.0.1:{port}"}, {"dir": f"file://{tmp_path}/run-checkpoints"}
    config = settings(
        tmp_path, model_folder(), train=ENDLESS, mlflow=tracking, checkpoint=checkpoint, episodes={"keep": None}
    )
    with mlflow_server(tmp_path, "127.0.0.1", port) as server, baton("train", config, env=env) as run:
        run.wait_for_steps(2)
        server.kill()
        run.wait_for("MLflow cannot be reached")
        run.wait_for_steps(3)
        run.children("RolloutActor")[0].send_signal(signal.SIGSTOP)  # which must not hold up the save
        os.killpg(run.process.pid, signal.SIGINT)  # as Ctrl-C does
        assert run.status(40) == 1
        assert "Saved step" in run.output
    steps = len(reference.records(tmp_path / "run/metrics.jsonl")) + 2
    with baton("train", config, f"train.steps={steps}", "train.replicas=2", env=env) as run:
        run.wait_for("MLflow cannot be reached")
        with mlflow_server(tmp_path, "127.0.0.1", port):
            assert run.status() == 0
            client, info = mlflow_run(config)
            assert sorted(m.step for m in client.get_metric_history(info.info.run_id, "loss")) == list(
                range(1, steps + 1)
            )
            assert info.info.status == "FINISHED"
    reference.check_run(tmp_path / "run", model_folder(), 0.01)


@contextmanager
def small_disk(folder, size):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to mount a small disk")
def test_a_full_disk_leaves_the_last_checkpoint_and_the_last_model_whole(model_folder, tmp_path):
    with small_disk(tmp_path / "saves", "500k") as saves, small_disk(tmp_path / "disk", "4m") as disk:
        checkpoint = {"every": 1, "keep": 1, "dir": str(saves)}  # it has room for one
        config = settings(tmp_path, model_folder(), output_dir=str(disk / "run"), checkpoint=checkpoint)
        with baton("train", config) as run:
            assert run.status() == 0
            assert "Step 2 could not be saved" in run.output
        (folder,) = saves.iterdir()
        marker = json.loads((folder / "commit.json").read_text())
        assert marker["step"] == 1
        assert {name: (folder / name).stat().st_size for name in marker["files"]} == marker["files"]

        model = {file.name: file.read_bytes() for file in (disk / "run/model").iterdir()}
        (disk / "link").hardlink_to(disk / "run/model/model.safetensors")  # so deleting it would free nothing
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 250_000))
        with baton("train", config, "train.steps=3") as run:
            assert run.status() == 1
            assert f"could not be written to {disk}/run/model. OSError: No space left on device" in run.output
            assert "restart" not in run.output
        assert {file.name: file.read_bytes() for file in (disk / "run/model").iterdir()} == model


def test_an_update_that_does_not_take_stops_the_run(model_folder, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_LOADER)
    with baton("train", settings(tmp_path, model_folder(), rewards=[f"{tmp_path}/faulty.py:reward"])) as run:
        assert run.status() == 1
        assert "The weight update did not take on rollout-0" in run.output


def test_a_run_in_the_first_format_resumes_past_a_damaged_checkpoint_to_the_same_weights(tmp_path):
    """The fixture has checkpoints of steps 1 and 2 from two AdamW ranks, and the model that step 2 gave."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path, dirs_exist_ok=True)
    expected = reference.load(tmp_path / "run/model").state_dict()
    shard = tmp_path / "run/checkpoints/step-000002/rank-1.bin"
    shard.write_bytes(shard.read_bytes()[::-1])
    (tmp_path / "run/run.json").write_text(
        json.dumps(json.loads((tmp_path / "run/run.json").read_text()) | {"finished": None})
    )
    with Command(
        [sys.executable, "-m", "baton", "train", "run/config.yaml", "train.replicas=1"], tmp_path / "log", cwd=tmp_path
    ) as run:
        assert run.status() == 0
        assert "Passing over the checkpoint of step 2" in run.output
        assert "Resuming after step 1" in run.output
    assert reference.largest_difference(reference.load(tmp_path / "run/model").state_dict(), expected) < 1e-4
    assert [line["step"] for line in reference.records(tmp_path / "run/metrics.jsonl")] == [1, 2]
