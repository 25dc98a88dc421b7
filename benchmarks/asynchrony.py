"""On-policy against asynchronous steps, with long-tailed episode times: python benchmarks/asynchrony.py

Each side has one core, as it would have its own devices. Cores share caches and memory where devices would not, so the
trainer is given most of the arithmetic (a KL term, and activation checkpointing) and the rollouts mostly wait. A first
run measures the sides with no delays. The delays are then set so that rollouts take as long as training does.
"""

import json
import statistics
import tempfile
from pathlib import Path

import tiny_task
from common import train

STEPS, WARM_UP, STALENESS = 15, 3, 2
SLOWEST_OF_32 = 7.0  # about the largest of a step's 32 delays, in medians


def timed_run(folder: Path, name: str, delay: float, staleness: int, steps: int) -> dict[str, float]:
    rows = [json.loads(line) | {"delay": delay} for line in (folder / "rows.jsonl").read_text().splitlines()]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    _, metrics = train(config, folder / name, f"algorithm.max_staleness={staleness}", f"train.steps={steps}")
    steady = metrics[WARM_UP : len(metrics) - staleness]  # the last steps have nothing left to generate
    return {key: statistics.fmean(step[key] for step in steady) for key in metrics[0] if key.startswith("time/")}


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    config = tiny_task.write_task(
        folder,
        model={"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4},
        row={"turns": 1},
        words=110,
        rollout={"environment": f"{tiny_task.__file__}:SlowWorld", "max_new_tokens": 4},
        train={"activation_checkpointing": True},
        algorithm={"kl_coef": 0.01},
        cluster={"cpus_per_actor": 1, "device": "cpu"},
    )
    bare = timed_run(folder, "bare", 0, 0, WARM_UP + 4)
    delay = (bare["time/train"] - bare["time/wait_for_rollouts"]) / SLOWEST_OF_32
    on_policy = timed_run(folder, "on-policy", delay, 0, STEPS)
    ahead = timed_run(folder, "ahead", delay, STALENESS, STEPS)

rollouts, training = on_policy["time/wait_for_rollouts"], on_policy["time/train"]
print(f"Each side alone: rollouts {rollouts:.2f} s, training {training:.2f} s")
print(f"max_staleness 0: {on_policy['time/step']:.2f} s a step")
print(f"max_staleness {STALENESS}: {ahead['time/step']:.2f} s a step, of which training {ahead['time/train']:.2f} s")
print(f"  {ahead['time/step'] / max(rollouts, training):.2f} times the slower side's own time")
print(f"  {on_policy['time/step'] / ahead['time/step']:.2f} times faster than on-policy")
