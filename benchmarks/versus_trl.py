"""Baton beside TRL's GRPOTrainer, alternating: python benchmarks/versus_trl.py [WORKLOAD ...] [--device cuda]

Both get the same model, dtype, rows, batch and cores, and neither checkpoints its activations, evaluates or saves
checkpoints. Each run's first step is not timed, except in the demo.
"""

import argparse
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from common import ROOT, Measured, measure, records
from limits import Limits
from workloads import MICROBATCHES, SIZES, TOOL_TURNS, write_config

from baton.support.processes import TENSOR_ALLOCATOR

WARM_UP = 1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", default=list(SIZES["cpu"]), help="short, gsm8k, 4-shot, tools or demo")
parser.add_argument("--device", choices=SIZES, default="cpu")
parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="float32 on CPUs and bfloat16 on GPUs by default")
parser.add_argument("--gsm8k", default="openai/gsm8k", help="the hub data set, or a JSONL file of its rows")
parser.add_argument("--rounds", type=int, default=1, help="runs of each side; the demo has twice as many")
parser.add_argument("--steps", type=int, default=6, help=f"in each run, of which {WARM_UP} warms up")
parser.add_argument("--sides", default="Baton,TRL")
parser.add_argument("--trl-mode", choices=["generate", "continuous", "vllm"], help="vllm on GPUs by default")
parser.add_argument("--trl-microbatches", type=int)
parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to Baton's config")
arguments = parser.parse_args()
if arguments.steps <= WARM_UP:
    parser.error(f"--steps must be more than the {WARM_UP} that warms up")
on_gpu = arguments.device == "cuda"
dtype = arguments.dtype or ("bfloat16" if on_gpu else "float32")


def has_learnt(line: str) -> bool:
    return bool(found := re.match(r"step .* reward ([\d.]+) \|", line)) and float(found[1]) >= 0.8


def run(side: str, workload: str, seed: int, folder: Path) -> tuple[Measured, list[dict[str, Any]]]:
    steps = 20 if workload == "demo" else arguments.steps
    config = str(write_config(folder, workload, steps, arguments.device, dtype, arguments.gsm8k, seed))
    command, env = [sys.executable, "-u", "train.py", config, *arguments.set], {}
    if side == "TRL":
        parts = arguments.trl_microbatches or MICROBATCHES[arguments.device][workload][1]
        mode = arguments.trl_mode or ("vllm" if on_gpu else "generate")
        command = [sys.executable, "-u", f"{ROOT}/benchmarks/trl_side.py", config, mode, str(parts)]
        env = {} if on_gpu else TENSOR_ALLOCATOR  # Baton's workers have it, and TRL gains from it too
    measured = measure(command, env, until=lambda line: workload == "demo" and has_learnt(line))
    return measured, records(folder / "run/metrics.jsonl")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(workload: str) -> list[dict[str, Any]]:
    """Returns the steps of Baton's that were timed."""
    found: dict[str, dict[str, list[float]]] = {side: defaultdict(list) for side in arguments.sides.split(",")}
    headline, own_steps = "seconds to reward 0.8" if workload == "demo" else "seconds a step", []
    limits.measure()
    for seed in range(arguments.rounds * (2 if workload == "demo" else 1)):
        for side, figures in found.items():
            with tempfile.TemporaryDirectory() as scratch:
                measured, steps = run(side, workload, seed, Path(scratch))
            figures["seconds to start"].append(measured.first("step ") - steps[0]["time/step"])
            last_step = max(at for at, line in measured.line_times if line.startswith("step "))
            figures["peak GiB of host memory in the steps"].append(measured.peak_gib(until=last_step))
            figures["GiB with the end of the run"].append(measured.peak_gib())  # only Baton writes the model there
            if workload == "demo":
                figures[headline].append(
                    next((at for at, line in measured.line_times if has_learnt(line)), float("inf"))
                )
                figures["steps"].append(len(steps))
                continue
            own_steps += steps[WARM_UP:] if side == "Baton" else []
            for step in steps[WARM_UP:]:
                figures[headline].append(step["time/step"])
                figures["of which generation"].append(step["time/wait_for_rollouts"])
                figures["sampled tokens a second"].append(step["tokens/sampled"] / step["time/step"])
    for side, figures in found.items():
        print(f"{workload}, {side}:", "; ".join(f"{spread(values)} {name}" for name, values in figures.items()))
    if len(found) == 2:
        ratio = statistics.median(found["TRL"][headline]) / statistics.median(found["Baton"][headline])
        print(f"{workload}: Baton is {ratio:.2f} times as fast")
    sys.stdout.flush()
    return own_steps


limits = Limits(arguments.device, dtype)
timed = {workload: compare(workload) for workload in arguments.workloads}
print(limits)
for workload in filter(timed.get, timed):
    passes = SIZES[arguments.device][workload][2] * (TOOL_TURNS if workload == "tools" else 1)
    print(f"{workload}: the floor is {spread(list(map(limits.floor, timed[workload])))} seconds a step")
    print(f"{workload}, Baton:", limits.shares(timed[workload], passes))
