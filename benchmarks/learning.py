"""Trains a config on several seeds and prints each curve: python benchmarks/learning.py [CONFIG] [key=value ...]"""

import argparse
import tempfile
from pathlib import Path

from common import records, train


def print_curves(lines: list[dict[str, float]], names: list[str]) -> None:
    for name in names:
        if name in lines[0]:
            print(f"  {name}:", *(f"{line[name]:.3f}" for line in lines))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", nargs="?", default="yamls/demo.yaml")
parser.add_argument("overrides", nargs="*")
parser.add_argument("--seeds", default="0,1,2")
arguments = parser.parse_intermixed_args()

for seed in arguments.seeds.split(","):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        measured, metrics = train(arguments.config, folder, f"seed={seed}", *arguments.overrides)
        reached = next((line["step"] for line in metrics if line.get("reward/mean", 0) >= 0.8), None)
        print(f"seed {seed}: {measured.seconds:.0f} s in all, reward 0.8 at step {reached}")
        print_curves(metrics, ["reward/mean", "teacher_kl", "dpo/loss", "loss"])
        if errors := [line["logprob_error/max"] for line in metrics if "logprob_error/max" in line]:
            print(f"  largest log-prob error on fresh tokens: {max(errors):.1e}")
        if (folder / "eval.jsonl").exists():
            names = ["eval/reward/mean", "eval/loss", "eval/teacher_kl", "eval/teacher_kl/stderr"]
            print_curves(records(folder / "eval.jsonl"), names)
