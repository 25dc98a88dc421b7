"""Time and memory at ten times the job: python benchmarks/growth.py [rows] [steps] [batch] [prompt]"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import tiny_task
from common import ROOT, measure, records, train

STEPS = 400
MODEL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "stops": 0}


def rows(folder: Path) -> None:
    config = tiny_task.write_task(folder, model={}, row={})
    for count in (100_000, 1_000_000):
        with (folder / "big.jsonl").open("w") as file:
            file.writelines(json.dumps({"prompt": f"What is {i} + {i}? " * 4}) + "\n" for i in range(count))
        overrides = f"data.train={folder}/big.jsonl", f"output_dir={folder}/check"
        measured = measure([sys.executable, "-m", "baton", "check", config, *overrides])
        print(f"checking {count:,} rows: {measured.seconds:.0f} s, peak memory {measured.peak_gib():.2f} GiB")


def steps(folder: Path) -> None:
    sections = {"rollout": {"max_new_tokens": 4}, "train": {"steps": STEPS, "prompts_per_step": 2}}
    config = tiny_task.write_task(folder, model={}, row={}, **sections)
    command = [sys.executable, "-u", "train.py", config, f"output_dir={folder}/run"]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            if line.startswith((f"step {STEPS // 10}/", f"step {STEPS - 5}/")):
                recent = records(folder / "run/metrics.jsonl")[-20:]
                print(
                    f"{line.split()[1]} steps: {statistics.median(step['time/step'] for step in recent):.3f} s a step, "
                    f"controller {run.memory_info().rss / 2**30:.3f} GiB, trainer "
                    f"{recent[-1]['train-0/cpu/memory_gb']:.3f} GiB, "
                    f"rollout {recent[-1]['rollout-0/cpu/memory_gb']:.3f} GiB"
                )


def sized(folder: Path, prompts: int, words: int) -> None:
    sections = {"rollout": {"max_new_tokens": 32}, "train": {"steps": 4, "prompts_per_step": prompts}}
    (folder := folder / f"{prompts}-{words}").mkdir()
    measured, lines = train(tiny_task.write_task(folder, MODEL, {}, words, **sections), folder / "run")
    print(
        f"{prompts} prompts of {lines[-1]['rollout-0/engine/prefilled_tokens'] // prompts} tokens: first step done "
        f"after {measured.first('step '):.0f} s, {statistics.median(line['time/step'] for line in lines[1:]):.2f} s a "
        f"step, peak memory {measured.peak_gib():.2f} GiB"
    )


def batch(folder: Path) -> None:
    sized(folder, 4, 50)
    sized(folder, 40, 50)


def prompt(folder: Path) -> None:
    sized(folder, 4, 500)


for name in sys.argv[1:] or ["rows", "steps", "batch", "prompt"]:
    with tempfile.TemporaryDirectory() as scratch:
        {"rows": rows, "steps": steps, "batch": batch, "prompt": prompt}[name](Path(scratch))
