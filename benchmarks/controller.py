"""The real controller and Ray, with actors that only sleep: python benchmarks/controller.py [key=value ...]

Each step has 8,192 episodes of 4,096 tokens. The controller's time is the processor time of all its threads.
"""

import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import sleepers
import tiny_task

import baton
from baton.controller.cluster.env_vars import set_defaults

set_defaults()
from baton.controller import run  # noqa: E402
from baton.controller.fleet import supervision  # noqa: E402

marks: list[tuple[float, float, float]] = []
end_step = run.Run.end_step


def marked(*arguments: Any) -> None:
    end_step(*arguments)
    memory = psutil.Process().memory_info()
    marks.append((time.process_time(), time.perf_counter(), (memory.rss - memory.shared) / 2**20))


with tempfile.TemporaryDirectory() as scratch:
    sections = {
        "rollout": {"replicas": 8, "generations_per_prompt": 8, "max_concurrent_episodes": 512},
        "train": {"replicas": 4, "prompts_per_step": 1024, "steps": 12},
        "episodes": {"every": None},
    }
    config = tiny_task.write_task(Path(scratch), model={}, row={}, words=300, output_dir=f"{scratch}/run", **sections)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")])
    actors = {"RolloutActor": sleepers.SleepingRollout, "TrainActor": sleepers.SleepingTrainer}
    with mock.patch.multiple(supervision, **actors), mock.patch.object(run.Run, "end_step", marked):
        baton.train(config, sys.argv[1:])

busy, wall = ([later[i] - earlier[i] for earlier, later in pairwise(marks[1:])] for i in (0, 1))
print(f"Controller's time per step: median {statistics.median(busy):.2f} s, from {min(busy):.2f} to {max(busy):.2f}")
print(f"Step: median {statistics.median(wall):.1f} s")
print("Controller's private memory by step, MiB:", *(f"{mark[2]:.0f}" for mark in marks))
