"""Setting up whole runs, in this process or as a command."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from baton.config.tree import merge

ROOT = Path(__file__).resolve().parent.parent
TASKS = ROOT / "tests/tasks.py"
LR = 0.3
BASE = "model: {name: m}\ndata: {train: rows.jsonl}\nrewards: [gsm8k]\n"  # the least that a config needs


def settings(folder, model, /, **changes):
    """An SGD run that `reference.check_run` can recompute. Rows 0 and 1 have the same text."""
    rows = [{"prompt": f"What is number {max(i, 1)}?", "answer": i} for i in range(7)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = {
        "output_dir": str(folder / "run"),
        "model": {"name": model, "dtype": "float32"},
        "data": {"train": str(folder / "rows.jsonl"), "shuffle": False},
        "rewards": [f"{TASKS}:varied"],
        "rollout": {"engine": "torch", "generations_per_prompt": 4, "max_new_tokens": 12},
        "train": {"steps": 2, "prompts_per_step": 3, "optimizer": "sgd", "lr": LR, "max_grad_norm": None},
        "mlflow": {"tracking_uri": f"sqlite:///{folder.parent / 'mlflow.db'}"},  # one store, since making one is slow
    }
    return merge(base, changes)


def episodes_of(config, step=1):
    lines = Path(config["output_dir"], f"episodes/{step:06d}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def mlflow_run(config):
    import mlflow

    client = mlflow.MlflowClient(config["mlflow"]["tracking_uri"])
    return client, client.get_run(json.loads(Path(config["output_dir"], "run.json").read_text())["mlflow_run_id"])


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return found


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Command:
    """A process in a group of its own, as a shell would start it. Leaving the context ends it and its children."""

    def __init__(self, arguments, log, env=None, cwd=ROOT):
        self.log = Path(log)
        variables = {name: value for name, value in os.environ.items() if name != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
        with self.log.open("w") as output:
            self.process = psutil.Popen(
                list(map(str, arguments)),
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=cwd,
                start_new_session=True,
                env=variables | {"PYTHONUNBUFFERED": "1"} | (env or {}),
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.log, self.output[-6000:])

    @property
    def output(self):
        return self.log.read_text()

    def kill(self):
        for process in [*self.children(), self.process]:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def children(self, title=""):
        found = []
        with suppress(psutil.Error):
            for child in self.process.children(recursive=True):
                with suppress(psutil.Error):
                    if title in " ".join(child.cmdline()):
                        found.append(child)
        return found

    def wait_for(self, text, count=1):
        wait_for(lambda: self.output.count(text) >= count or self.process.poll() is not None)
        assert self.output.count(text) >= count

    def wait_for_steps(self, more=1):
        self.wait_for(" s/step", self.output.count(" s/step") + more)

    def status(self, seconds=400):
        return self.process.wait(seconds)


def baton(command, config, *overrides, name="out", **options):
    folder = Path(config["output_dir"]).parent
    (folder / "config.yaml").write_text(json.dumps(config))
    return Command(
        [sys.executable, "-m", "baton", command, folder / "config.yaml", *overrides], folder / f"{name}.log", **options
    )


@contextmanager
def mlflow_server(folder, host, port, prefix=()):
    command = [*prefix, sys.executable, "-m", "mlflow", "server", "--workers=1", f"--host={host}", f"--port={port}"]
    command += [f"--backend-store-uri=sqlite:///{folder}/server.db", f"--artifacts-destination={folder}/artifacts"]
    with Command(command, folder / "server.log", {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, cwd=folder) as server:
        server.wait_for("Application startup complete")
        yield server
