"""The command line, each test in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig

import openai
import pytest
import reference
from harness import LR, ROOT, Command, baton, is_running, mlflow_run, settings, wait_for


def test_a_signal_to_the_group_saves_and_leaves_nothing_behind_and_the_same_command_resumes(model_folder, tmp_path):
    config = settings(
        tmp_path, model_folder(), train={"steps": 1000, "lr": 0.01}, rollout={"http": True}, episodes={"keep": None}
    )
    with baton("train", config) as run:
        run.wait_for("step 2/1000")
        everyone = run.children()
        listening = [c.laddr.ip for p in [run.process, *everyone] for c in p.net_connections() if c.status == "LISTEN"]
        assert len(listening) > 3  # Ray's services, both actors and the endpoint
        assert {address.removeprefix("::ffff:") for address in listening} <= {"127.0.0.1", "::1"}
        (url,) = json.loads((tmp_path / "run/endpoints.json").read_text())
        assert (
            openai.OpenAI(base_url=url, api_key="none")
            .chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
            .choices
        )
        run.process.terminate()
        os.killpg(run.process.pid, signal.SIGTERM)  # both, as `timeout` does
        assert run.status(40) == 1
        wait_for(lambda: not any(map(is_running, everyone)), 10)
        known = ("data.train: 7 rows", "Engine", "  127.0.0.1", "Before", "step ", "Saved step", "Stopped")
        known += ("Tool calls: in the form hermes", "Paths:", "  policy: prefix trees", "  engine: batches")
        assert [line for line in run.output.splitlines() if not line.startswith(known)] == []
    first = mlflow_run(config)[1]
    assert first.info.status == "KILLED"
    assert not (tmp_path / "run/endpoints.json").exists()
    assert ">stopped</span></h1>" in (tmp_path / "run/report.html").read_text()

    steps = len(reference.records(tmp_path / "run/metrics.jsonl")) + 2
    with baton("train", config, f"train.steps={steps}", "mlflow.run_name=" + "x" * 10_000) as run:
        assert run.status() == 0
        assert f"Resuming after step {steps - 2}" in run.output
        assert run.output.count("Paths:\n  policy: prefix trees\n  engine: batches, with a fused pass\n") == 1
        assert "mlflow ui --backend-store-uri" in run.output
    reference.check_run(tmp_path / "run", model_folder(), 0.01)
    client, second = mlflow_run(config)
    assert (second.info.run_id, second.info.status, second.data.tags["now.train.steps"]) == (
        first.info.run_id,
        "FINISHED",
        str(steps),
    )
    assert sorted(m.step for m in client.get_metric_history(first.info.run_id, "loss")) == list(range(1, steps + 1))


def test_serve_publishes_a_url_for_each_replica(model_folder, tmp_path):
    config = settings(tmp_path, model_folder(), rollout={"replicas": 2, "api_key": "sesame"})
    with baton("serve", config) as server:
        server.wait_for("Serving at")
        urls = json.loads((tmp_path / "run/endpoints.json").read_text())
        request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "seed": 1}
        replies = [openai.OpenAI(base_url=url, api_key="sesame").chat.completions.create(**request) for url in urls]
        assert len(set(urls)) == 2
        assert replies[0].choices[0].message.generation_token_ids == replies[1].choices[0].message.generation_token_ids
        assert (len(server.children("RolloutActor")), server.children("TrainActor")) == (2, [])
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.status(30) == 0


def test_check_smoke_trains_transfers_and_saves_and_leaves_no_run(model_folder, tmp_path):
    with baton("check", settings(tmp_path, model_folder()), "--smoke", "seed=3") as check:
        assert check.status() == 0
        assert "as the model will see it:\n  | <|im_start|>user\n  | What is number 1?<|im_end|>" in check.output
        for text in ("7 rows", "Each train rank", "Trained on sequences of", "Saved a checkpoint", "No problems found"):
            assert text in check.output
        assert "Paths:\n  policy: prefix trees\n  engine: batches, with a fused pass\n" in check.output
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file()]


def test_a_notebook_gets_its_variables_back_and_can_start_ray_again(model_folder, tmp_path):
    """The runs stop once Ray is up, since the node is too small for them."""
    config = settings(tmp_path, model_folder(), cluster={"cpus_per_actor": 999}, env={"FROM_CONFIG": "1"})
    code = f"""
import os, baton, pytest
before = dict(os.environ)
for _ in range(2):
    pytest.raises(baton.ConfigError, baton.train, {config!r}).match("CPUs are needed")
print("changed:", *sorted(name for name in before | os.environ if before.get(name) != os.environ.get(name)))
"""
    ours = ("RAY_", "MLFLOW_", "TRANSFORMERS_", "DATASETS_", "TOKENIZERS_", "HF_HUB_VERBOSITY", "VLLM_", "FROM_CONFIG")
    unset = [f"--unset={name}" for name in os.environ if name.startswith(ours)]
    with Command(["env", *unset, sys.executable, "-c", code], tmp_path / "log") as notebook:
        assert notebook.status() == 0
        assert notebook.output.splitlines()[-1] == "changed:"


@pytest.mark.parametrize("arguments", [["--help"], ["train", "yamls/demo.yaml", "train.lrr=1"]])
def test_help_and_config_errors_load_neither_torch_nor_ray(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "baton", *arguments], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == (0 if arguments == ["--help"] else 2)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"baton.cli", "torch", "ray"} == {"baton.cli"}
    assert "Traceback" not in done.stderr


def test_a_wheel_and_a_git_install_each_train_outside_the_checkout_at_the_same_time(model_folder, tmp_path):
    """One of the two also evaluates at every step, which must change nothing in its training."""
    source = tmp_path / "source"
    shutil.copytree(ROOT / "baton", source / "baton", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *command], check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    commands = []
    for name, package in (("wheel", next(tmp_path.glob("*.whl"))), ("git", f"git+file://{source}")):
        folder = tmp_path / name
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        subprocess.run(
            [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q", "--no-deps", package],
            check=True,
        )
        # The dependencies are borrowed. The editable Baton among them is not, as a path's own .pth files are not read.
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        (folder / "rewards.py").write_text(
            "import baton\ndef where(completion):\n    assert 'site-packages' in baton.__file__\n    return len(completion)\n"
        )
        config = settings(folder, model_folder(), output_dir="run", rewards=["rewards.py:where"])
        if name == "git":
            config["data"]["eval"], config["eval"] = config["data"]["train"], {"every": 1, "generations": 2}
        (folder / "config.yaml").write_text(json.dumps(config))
        commands.append(
            ([folder / "bin/baton", "train", "config.yaml"], folder / "out.log", {"PYTHONPATH": ""}, folder)
        )
    with Command(*commands[0]) as first, Command(*commands[1]) as second:
        assert (first.status(), second.status()) == (0, 0)
    for name in ("wheel", "git"):
        reference.check_run(tmp_path / name / "run", model_folder(), LR)
        assert "<mark title" in (tmp_path / name / "run/report.html").read_text()
        assert {path.name for path in (tmp_path / name).rglob("baton/**/*.c")} == {"llama.c", "product.c"}
    assert [record["step"] for record in reference.records(tmp_path / "git/run/eval.jsonl")] == [0, 1, 2]
    for step in (1, 2):
        plain, evaluated = (
            reference.records(tmp_path / name / f"run/episodes/{step:06d}.jsonl") for name in ("wheel", "git")
        )
        assert [e["sequences"][0]["token_ids"] for e in plain] == [e["sequences"][0]["token_ids"] for e in evaluated]
    plain, evaluated = ((tmp_path / name / "run/model/model.safetensors").read_bytes() for name in ("wheel", "git"))
    assert plain == evaluated
