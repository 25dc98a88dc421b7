"""Memory against the size of the data and the number of steps: python benchmarks/growth.py"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import tiny_task
from common import ROOT, measure, records

STEPS = 400

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    config = tiny_task.write_task(
        folder, model={}, row={}, rollout={"max_new_tokens": 4}, train={"steps": STEPS, "prompts_per_step": 2}
    )
    for count in (100_000, 1_000_000):
        with (folder / "big.jsonl").open("w") as file:
            file.writelines(json.dumps({"prompt": f"What is {i} + {i}? " * 4}) + "\n" for i in range(count))
        overrides = f"data.train={folder}/big.jsonl", f"output_dir={folder}/check"
        measured = measure([sys.executable, "-m", "baton", "check", config, *overrides])
        print(f"checking {count:,} rows: {measured.seconds:.0f} s, peak memory {measured.peak_gib:.2f} GiB")

    command = [sys.executable, "-u", "train.py", config, f"output_dir={folder}/run"]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            if line.startswith((f"step {STEPS // 10}/", f"step {STEPS - 5}/")):
                last = records(folder / "run/metrics.jsonl")[-1]
                print(
                    f"{line.split()[1]} steps: controller {run.memory_info().rss / 2**30:.3f} GiB, trainer "
                    f"{last['train-0/cpu/memory_gb']:.3f} GiB, rollout {last['rollout-0/cpu/memory_gb']:.3f} GiB"
                )
