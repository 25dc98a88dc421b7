"""Trains a config on several seeds and prints each curve: python benchmarks/learning.py [CONFIG] [key=value ...]"""

import argparse
import tempfile
from pathlib import Path

from common import records, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", nargs="?", default="yamls/demo.yaml")
parser.add_argument("overrides", nargs="*")
parser.add_argument("--seeds", default="0,1,2")
arguments = parser.parse_intermixed_args()

for seed in arguments.seeds.split(","):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        measured, metrics = train(arguments.config, folder, f"seed={seed}", *arguments.overrides)
        rewards = [step["reward/mean"] for step in metrics]
        reached = next((step for step, reward in enumerate(rewards, 1) if reward >= 0.8), None)
        print(f"seed {seed}: {measured.seconds:.0f} s in all, reward 0.8 at step {reached}")
        print("  reward:", *(f"{reward:.2f}" for reward in rewards))
        print(f"  largest log-prob error on fresh tokens: {max(step['logprob_error/max'] for step in metrics):.1e}")
        if (folder / "eval.jsonl").exists():
            print("  held out:", *(f"{entry['eval/reward/mean']:.2f}" for entry in records(folder / "eval.jsonl")))
