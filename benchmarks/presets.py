"""Each RL preset, and LoRA, on the demo task: python benchmarks/presets.py [NAME ...] [--seeds 0,1,2] [--set key=value]

There are two updates a step, since with one the presets' losses are all the same. Each core has a run of its own.
"""

import argparse
import os
import queue
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import records, train

from baton.config.algorithm import PRESETS

COMMON = ["algorithm.minibatches=2", "train.steps=6", "checkpoint.every=null"]
CASES = {name: [f"algorithm.name={name}"] for name in PRESETS if name not in ("sft", "distill")}
CASES["lora"] = ["lora.rank=16", "train.lr=3e-4"]
CASES["ppo"] += ["train.steps=8", "algorithm.value_lr=1e-4", "model.dtype=bfloat16"]
CASES["lora"] += ["model.dtype=bfloat16"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(CASES))
parser.add_argument("--seeds", default="0,1,2")
parser.add_argument("--set", action="append", default=[])
arguments = parser.parse_args()
cores: queue.SimpleQueue[int] = queue.SimpleQueue()
for number in os.sched_getaffinity(0):
    cores.put(number)


def learn(name: str, seed: str) -> list[str]:
    """The cells that one seed adds to its preset's row."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, core = Path(scratch, "run"), cores.get()
        try:
            _, steps = train(
                "yamls/demo.yaml", folder, f"seed={seed}", *COMMON, *CASES[name], *arguments.set, core=core
            )
        finally:
            cores.put(core)
        held_out = [entry["eval/reward/mean"] for entry in records(folder / "eval.jsonl")]
    print(f"{name}, seed {seed}: reward", *(f"{step['reward/mean']:.2f}" for step in steps), flush=True)
    if explained := [value for step in steps if (value := step.get("value/explained_variance")) is not None]:
        print("  explained variance", *(f"{value:.2f}" for value in explained), flush=True)
    reached = next((str(step["step"]) for step in steps if step["reward/mean"] >= 0.8), "-")
    clipped = statistics.fmean(step["clipped"] for step in steps)
    print(f"  held out {held_out[0]:.2f} to {held_out[-1]:.2f}, {clipped:.1%} clipped", flush=True)
    return [f"{held_out[0]:.2f}", f"{held_out[-1]:.2f}", reached, f"{clipped:.1%}"]


with ThreadPoolExecutor(cores.qsize()) as pool:
    runs = {name: [pool.submit(learn, name, seed) for seed in arguments.seeds.split(",")] for name in arguments.names}
    for name, seeds in runs.items():
        columns = zip(*(run.result() for run in seeds))
        print(f"| `{name}` |", " | ".join(", ".join(column) for column in columns), "|", flush=True)
print("The columns are: held-out reward before and after, first step with a reward of 0.8, and tokens clipped.")
