"""Kills a run's processes at seeded random moments, and checks that nothing was lost: python benchmarks/chaos.py

Victims take turns: a rollout actor, a train actor, a reward worker, the controller. The moment is a random one, or the
middle of a save, or the middle of a weight transfer, which shows as a change in the two sides' shared memory.
Recovery is the time from the kill until the victim's work is being done again.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import tiny_task
from common import ROOT, records, train

TITLES = {"rollout": "ray::RolloutActor", "train": "ray::TrainActor", "reward": "baton.rewards.worker"}
PLAN = [
    *[("rollout", "transfer"), ("controller", "save"), ("reward", "random"), ("train", "transfer")],
    *[("rollout", "random"), ("train", "save"), ("reward", "random"), ("controller", "random")],
    *[("rollout", "save"), ("train", "random"), ("reward", "random"), ("controller", "transfer")],
]
GROUPS, SIZE = 2, 4


def wait_for(condition: Callable[[], object], pause: float = 0.05) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "the run made no progress for 300 s"
        time.sleep(pause)


class Victim:
    """A run that is started again whenever its controller has been killed."""

    def __init__(self, config: str, folder: Path, overrides: list[str]) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.command = [sys.executable, "-u", "train.py", config, f"output_dir={folder}", *overrides]
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = psutil.Popen(self.command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)

    def steps(self) -> list[int]:
        assert self.process.poll() is None, f"the run ended:\n{self.log.read_text()[-3000:]}"
        return [int(line[5:].split("/")[0]) for line in self.log.read_text().splitlines() if line.startswith("step ")]

    def wait_for_steps(self, count: int) -> None:
        target = len(self.steps()) + count
        wait_for(lambda: len(self.steps()) >= target)

    def find(self, kind: str) -> list[psutil.Process]:
        found = [self.process] if kind == "controller" else []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * (TITLES.get(kind, "\0") in " ".join(child.cmdline()))
        return found

    def transfer_buffer(self) -> Path:
        (trainer,) = self.find("train")
        descriptors = Path(f"/proc/{trainer.pid}/fd").iterdir()
        return next(path for path in descriptors if "memfd:baton" in os.path.realpath(path))

    def wait_for_moment(self, moment: str, rng: random.Random) -> None:
        if moment == "save":
            root = self.folder / "checkpoints"
            known = set(root.glob("*"))
            wait_for(lambda: any(not (new / "commit.json").exists() for new in set(root.glob("*")) - known), 0.002)
        elif moment == "transfer":
            self.wait_for_steps(1)
            with self.transfer_buffer().open("rb") as buffer:
                peek = partial(os.pread, buffer.fileno(), 4096, 1 << 20)
                before = peek()
                wait_for(lambda: peek() != before, 0.0005)
        else:
            time.sleep(rng.uniform(0, 1))


def disturb(run: Victim, kills: int, rng: random.Random) -> dict[str, list[float]]:
    recoveries = defaultdict(list)
    run.wait_for_steps(2)
    for kind, moment in itertools.islice(itertools.cycle(PLAN), kills):
        trainers, workers, target = run.find("train"), set(run.find("reward")), rng.choice(run.find(kind))
        everyone = [process for title in TITLES for process in run.find(title)]
        run.wait_for_moment(moment, rng)
        target.kill()
        killed = time.monotonic()
        if kind == "controller":
            target.wait()
            wait_for(lambda processes=everyone: not any(map(is_running, processes)))
            run.start()
        if kind in ("rollout", "train"):  # steps that were already under way do not count
            wait_for(lambda old=workers: set(run.find("reward")) - old)
        run.wait_for_steps(1)
        recoveries[kind].append(time.monotonic() - killed)
        assert kind in ("train", "controller") or run.find("train") == trainers, "the trainers were restarted"
        print(f"  killed {kind} ({moment}), recovered in {recoveries[kind][-1]:.1f} s", flush=True)
        run.wait_for_steps(1)
    return recoveries


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main(kills: int, staleness: int, seed: int, own_step: bool, folder: Path) -> None:
    step = f"{tiny_task.__file__}:remembering_step" if own_step else None
    config = tiny_task.write_task(
        folder,
        model={"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6},
        row={},
        rollout={"generations_per_prompt": SIZE, "max_new_tokens": 8, "reward_workers": 1},
        train={"prompts_per_step": GROUPS, "lr": 1e-4, "step": step},
        algorithm={"max_staleness": staleness},
        checkpoint={"every": 3},
        episodes={"keep": None},
        cluster={"max_restarts": 1000, "device": "cpu"},
    )
    run = Victim(config, folder / "chaos", ["train.steps=100000", "data.shuffle=false"])
    try:
        recoveries = disturb(run, kills, random.Random(seed))
        run.process.terminate()
        run.process.wait(60)
    finally:
        with suppress(psutil.NoSuchProcess):
            run.process.kill()
    steps = len(records(run.folder / "metrics.jsonl")) + 2
    ending = f"train.steps={steps}", "data.shuffle=false"
    _, metrics = train(config, run.folder, *ending)

    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    assert max(line["staleness/max"] for line in metrics) <= staleness
    episodes = [episode for file in sorted((run.folder / "episodes").iterdir()) for episode in records(file)]
    assert [(e["row"], e["index"]) for e in episodes] == [
        (d % 1000, i) for d in range(steps * GROUPS) for i in range(SIZE)
    ]
    assert all(episode["reward"] is not None for episode in episodes)
    print(f"max_staleness {staleness}: {kills} kills in {steps} steps, and every drawn group was trained exactly once")
    print("  median recovery, s:", json.dumps({kind: round(statistics.median(s), 1) for kind, s in recoveries.items()}))
    if not staleness:
        from safetensors.torch import load_file

        train(config, folder / "calm", *ending, "checkpoint.every=100000")
        calm, survived = (load_file(folder / name / "model/model.safetensors") for name in ("calm", "chaos"))
        difference = max((calm[name] - survived[name]).abs().max().item() for name in calm)
        print(f"  largest difference from an undisturbed run's weights: {difference:.1e}")
        assert difference < 1e-6
        markers = (folder / name / f"checkpoints/step-{steps:06d}/commit.json" for name in ("calm", "chaos"))
        calm_state, survived_state = (json.loads(marker.read_text())["state"] for marker in markers)
        assert calm_state == survived_state
        if own_step:
            assert len(survived_state["checksums"]) == steps
            print("  the step's state equals the undisturbed run's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=32)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--own-step", action="store_true", help="a step function with a state, not the built-in one")
    arguments = parser.parse_args()
    for bound in arguments.staleness:
        with tempfile.TemporaryDirectory() as scratch:
            main(arguments.kills, bound, arguments.seed, arguments.own_step, Path(scratch))
