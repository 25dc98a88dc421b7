"""On-policy, overlapped and asynchronous steps with long-tailed episodes: python benchmarks/asynchrony.py

Each side has one core, as it would have its own devices. Cores share caches and memory where devices would not, so the
trainer is given most of the arithmetic (a KL term, and activation checkpointing) and the rollouts mostly wait. A first
run measures the sides with no delays. The delays are then set so that rollouts take as long as training does.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

import tiny_task
from common import train

STEPS, WARM_UP, STALENESS, SIZE = 13, 3, 2, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--groups", type=int, default=16, help=f"in a step, each of {SIZE} episodes")
parser.add_argument("--words", type=int, default=55, help="in a prompt")
parser.add_argument("--rollouts", type=float, default=1, help="how long they take, as a multiple of training")
arguments = parser.parse_args()
rng = random.Random(0)
slowest = statistics.fmean(max(tiny_task.long_tail(rng) for _ in range(arguments.groups * SIZE)) for _ in range(200))


def timed_run(folder: Path, name: str, delay: float, steps: int, *overrides: str) -> dict[str, float]:
    rows = [json.loads(line) | {"delay": delay} for line in (folder / "rows.jsonl").read_text().splitlines()]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    _, metrics = train(config, folder / name, f"train.steps={steps}", *overrides)
    steady = metrics[WARM_UP:-STALENESS]  # an asynchronous run's last steps have nothing left to generate
    return {key: statistics.fmean(step[key] for step in steady) for key in metrics[0] if key.startswith("time/")}


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    config = tiny_task.write_task(
        folder,
        model={"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4},
        row={"turns": 1},
        words=arguments.words,
        rollout={"environment": f"{tiny_task.__file__}:SlowWorld", "max_new_tokens": 4, "generations_per_prompt": SIZE},
        train={"activation_checkpointing": True, "prompts_per_step": arguments.groups},
        algorithm={"kl_coef": 0.01},
        cluster={"cpus_per_actor": 1, "device": "cpu"},
    )
    bare = timed_run(folder, "bare", 0, WARM_UP + 2 + STALENESS)
    delay = (arguments.rollouts * bare["time/train"] - bare["time/wait_for_rollouts"]) / slowest
    on_policy = timed_run(folder, "on-policy", delay, STEPS)
    faster = ("train.overlap=true", f"algorithm.max_staleness={STALENESS}")
    found = {setting: timed_run(folder, setting, delay, STEPS, setting) for setting in faster}

rollouts, training = on_policy["time/wait_for_rollouts"], on_policy["time/train"]
print(f"Each side alone: rollouts {rollouts:.2f} s, training {training:.2f} s")
print(f"With no delays, rollouts take {bare['time/wait_for_rollouts']:.2f} s")
for setting, times in ({"on-policy": on_policy} | found).items():
    step = times["time/step"]
    print(f"{setting}: {step:.2f} s a step, {step / max(rollouts, training):.2f} times the slower side's own time")
