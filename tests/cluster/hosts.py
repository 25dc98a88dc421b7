"""Three hosts as network namespaces on a bridge of their own, each unable to see the others' working folders."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import Command

ADDRESSES = ["10.231.0.1", "10.231.0.2", "10.231.0.3"]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def network():
    """Yields the namespaces' names. None of them has a route to anywhere else."""
    hub, *names = (f"baton{os.getpid()}-{suffix}" for suffix in ("hub", 0, 1, 2))
    try:
        ip(f"netns add {hub}")
        ip(f"-n {hub} link add bridge0 up type bridge")
        for i, name in enumerate(names):
            ip(f"netns add {name}")
            ip(f"-n {hub} link add port{i} up master bridge0 type veth peer name eth0 netns {name}")
            ip(f"-n {name} address add {ADDRESSES[i]}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in (hub, *names):
            subprocess.run(["ip", "netns", "delete", name], check=False)


class Job:
    """Only host 0 has the data and the reward's files. `shared` is the one folder that all hosts see."""

    def __init__(self, namespaces, folder, config, stack):
        self.namespaces, self.folder, self.config, self.stack = namespaces, folder, config, stack
        self.token = secrets.token_hex(32)
        self.ray_folder = stack.enter_context(tempfile.TemporaryDirectory())  # one path, but each host's own disk
        self.homes = [folder / f"host{i}" for i in range(3)]
        for home in self.homes:
            home.mkdir()
        shutil.move(config["data"]["train"], self.homes[0])
        (self.homes[0] / "task").mkdir()
        shutil.copy(Path(__file__).parent.parent / "tasks.py", self.homes[0] / "task/neighbour.py")
        (self.homes[0] / "task/score.py").write_text("from neighbour import varied")
        config |= {
            "output_dir": "run",
            "rewards": ["task/score.py:varied"],
            "checkpoint": {"dir": str(folder / "shared"), "every": 2},
        }
        config["data"]["train"] = "rows.jsonl"
        self.run = self.homes[0] / "run"

    def start(self, host, variables, *overrides, through=(), program=None):
        (self.homes[host] / "config.yaml").write_text(json.dumps(self.config))
        hidden = "".join(f"mount -t tmpfs tmpfs {home} && " for home in self.homes if home != self.homes[host])
        program = program or [
            sys.executable,
            *through,
            Path(__file__).parents[2] / "train.py",
            "config.yaml",
            *overrides,
        ]
        (self.homes[host] / ".ray").mkdir(exist_ok=True)
        hidden += f"mount --bind {self.homes[host]}/.ray {self.ray_folder} && "
        env = {"RAY_AUTH_TOKEN": self.token, "RAY_TMPDIR": self.ray_folder} | {
            name: str(value) for name, value in variables.items()
        }
        command = [
            "ip",
            "netns",
            "exec",
            self.namespaces[host],
            "sh",
            "-c",
            f"{hidden}exec {shlex.join(map(str, program))}",
        ]
        return self.stack.enter_context(
            Command(command, self.folder / f"log-{host}-{secrets.token_hex(2)}", env, self.homes[host])
        )
