"""The workloads that Baton and TRL are compared on, as Baton configs."""

import json
from pathlib import Path
from typing import Any

from common import ROOT, records

MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda": "Qwen/Qwen2.5-1.5B-Instruct"}
# Prompts in a step, samples of each, and new tokens in a turn.
SIZES = {
    "cpu": {"short": (4, 8, 16), "gsm8k": (2, 8, 128), "4-shot": (2, 8, 32), "tools": (2, 8, 16), "demo": (4, 8, 16)},
    "cuda": {
        "short": (32, 8, 16),
        "gsm8k": (16, 8, 512),
        "4-shot": (16, 8, 128),
        "tools": (16, 8, 128),
        "demo": (32, 8, 16),
    },
}
# Baton's tokens in a micro-batch, and TRL's micro-batches in a step.
MICROBATCHES = {
    "cpu": {"short": (4096, 1), "gsm8k": (400, 16), "4-shot": (4096, 8), "tools": (4096, 8), "demo": (4096, 1)},
    "cuda": {"short": (8192, 2), "gsm8k": (8192, 8), "4-shot": (8192, 16), "tools": (8192, 8), "demo": (8192, 2)},
}
TOOL_TURNS = 3


def rows_of(workload: str, gsm8k: str) -> list[dict[str, Any]]:
    if workload in ("short", "demo"):
        sums = records(ROOT / "examples/sums/train.jsonl")
        pairs = [(f"What is {row['a']} + {row['b']}?", row["answer"]) for row in sums]
    else:
        if Path(gsm8k).is_file():
            problems = records(Path(gsm8k))
        else:
            import datasets

            problems = list(datasets.load_dataset(gsm8k, "main", split="train[:1000]"))
        shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in problems[:4])
        pairs = [
            (f"{shots}Question: {row['question']}\nAnswer:" if workload == "4-shot" else row["question"], row["answer"])
            for row in problems[4:]
        ]
    return [{"prompt": [{"role": "user", "content": text}], "answer": answer} for text, answer in pairs]


def write_config(folder: Path, workload: str, steps: int, device: str, dtype: str, gsm8k: str, seed: int = 0) -> Path:
    """The demo keeps its reward and rate. The others get a random reward, and a rate too small to change lengths."""
    (prompts, samples, tokens), demo = SIZES[device][workload], workload == "demo"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_of(workload, gsm8k)))
    config: dict[str, Any] = {
        "output_dir": str(folder / "run"),
        "seed": seed,
        "model": {"name": MODELS[device], "dtype": dtype},
        "data": {"train": str(folder / "rows.jsonl"), "shuffle": demo},
        "rewards": [
            f"{ROOT}/examples/sums/reward.py:right_and_done" if demo else f"{ROOT}/benchmarks/tiny_task.py:noise"
        ],
        "rollout": {"generations_per_prompt": samples, "max_new_tokens": tokens},
        "train": {"steps": steps, "prompts_per_step": prompts, "lr": 2e-5 if demo else 1e-8},
        "checkpoint": {"every": None},
        "cluster": {"device": device},
    }
    config["train"]["max_tokens_per_microbatch"] = MICROBATCHES[device][workload][0]
    if workload == "tools":
        config["rollout"] |= {"environment": f"{ROOT}/benchmarks/tiny_task.py:Search", "max_turns": TOOL_TURNS}
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"
