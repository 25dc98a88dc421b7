"""Baton beside TRL's GRPOTrainer on the demo task: python benchmarks/versus_trl.py

Both use the same model, float32, batch and cores, with no gradient checkpointing, evaluation or checkpoints.
`demo` is the demo's own reward. `noise` is a random reward, which never goes flat within a group, at a learning rate
too small to change the answers' lengths.
"""

import argparse
import json
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from common import ROOT, measure, records, train
from tiny_task import noise

DEMO = yaml.safe_load((ROOT / "yamls/demo.yaml").read_text())
RATES = {"demo": float(DEMO["train"]["lr"]), "noise": 1e-8}


def run_trl(workload: str, steps: int, folder: Path) -> None:
    import datasets
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO["model"]["name"])
    right_and_done = runpy.run_path("examples/sums/reward.py")["right_and_done"]
    rewards: list[float] = []

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[int], **_: Any) -> list[float]:
        endings = ["stop" if ids[-1] == tokenizer.eos_token_id else "length" for ids in completion_ids]
        texts = [completion[0]["content"] for completion in completions]
        rewards[:] = map(right_and_done, texts, answer, endings) if workload == "demo" else [noise() for _ in texts]
        return list(rewards)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            record = {"time/step": time.perf_counter() - self.started, "reward/mean": sum(rewards) / len(rewards)}
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(record), file=file)
            print("step done", flush=True)

    rows = records(Path(DEMO["data"]["train"]))
    prompts = [
        row | {"prompt": [{"role": "user", "content": DEMO["data"]["prompt_template"].format(**row)}]} for row in rows
    ]
    group = DEMO["rollout"]["generations_per_prompt"]
    settings = trl.GRPOConfig(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=DEMO["train"]["prompts_per_step"] * group,
        num_generations=group,
        max_completion_length=DEMO["rollout"]["max_new_tokens"],
        learning_rate=RATES[workload],
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(prompts)
    trl.GRPOTrainer(DEMO["model"]["name"], reward, settings, train_dataset=data, callbacks=[Clock()]).train()


def compare(workload: str, steps: int, folder: Path) -> None:
    overrides = [f"train.steps={steps}", f"train.lr={RATES[workload]}", "data.eval=null", "checkpoint.every=null"]
    overrides += ["cluster.device=cpu"] + [f"rewards.0.fn={ROOT}/benchmarks/tiny_task.py:noise"] * (workload == "noise")
    runs = {"Baton": train("yamls/demo.yaml", folder / "baton", *overrides)}
    measured = measure([sys.executable, __file__, workload, f"--steps={steps}", f"--trl-into={folder / 'trl'}"])
    runs["TRL"] = measured, records(folder / "trl/metrics.jsonl")
    totals = {}
    for name, (measured, metrics) in runs.items():
        totals[name] = sum(step["time/step"] for step in metrics)
        start_up = measured.first("step ") - metrics[0]["time/step"]
        print(
            f"{workload:5} {name:5}: {steps} steps in {totals[name]:.1f} s, start-up {start_up:.1f} s, "
            f"peak memory {measured.peak_gib:.2f} GiB, last reward {metrics[-1]['reward/mean']:.2f}"
        )
    print(f"{workload:5} Baton takes {totals['Baton'] / totals['TRL']:.2f} of TRL's time", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(RATES))
    parser.add_argument("--steps", type=int, default=DEMO["train"]["steps"])
    parser.add_argument("--trl-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for chosen in arguments.workloads:
        if arguments.trl_into:
            run_trl(chosen, arguments.steps, arguments.trl_into)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                compare(chosen, arguments.steps, Path(scratch))
