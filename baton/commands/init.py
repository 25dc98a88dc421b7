"""`baton init`: a small task that runs, to be edited into the user's own."""

import json
import os
import shlex
from pathlib import Path

from baton.errors import BatonError, ConfigError

_CONFIG = """\
# One-digit sums, small enough for a laptop's CPUs. Paths are relative to the folder that you run baton in.
# Any key can also be set on the command line: baton train config.yaml train.lr=1e-5
output_dir: runs/sums        # running again with the same folder resumes the run
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32             # on GPUs, use auto
data:
  train: train.jsonl         # each row has a `prompt`, and any columns that the rewards ask for
  eval: test.jsonl           # scored before and after training
rewards:
  - fn: reward.py:correct
rollout:
  engine: torch              # on GPUs, auto uses vLLM if it is installed
  generations_per_prompt: 8  # the size of a group, whose replies are compared with each other
  max_new_tokens: 16
algorithm:
  name: grpo
train:
  steps: 12
  prompts_per_step: 4
  lr: 2e-5
eval:
  generations: 4
"""

_REWARD = '''\
"""A reward asks for what it needs by parameter name: facts about the episode, or any column of its row."""

import re


def correct(completion: str, answer: int, finish_reason: str) -> float:
    """1 if the reply's last number is the answer and the model stopped by itself, and otherwise 0."""
    numbers = re.findall(r"\\d+", completion)
    return float(finish_reason == "stop" and bool(numbers) and int(numbers[-1]) == answer)
'''


def run(folder: Path) -> None:
    pairs = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    held_out = [(a, b) for a, b in pairs if abs(a - b) in (2, 8)]  # in both orders, so that neither is trained on
    files = {
        "config.yaml": _CONFIG,
        "reward.py": _REWARD,
        "train.jsonl": _rows([pair for pair in pairs if pair not in held_out]),
        "test.jsonl": _rows(held_out),
    }
    if os.path.lexists(folder) and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Name a folder.")
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise ConfigError(f"{folder} already has {', '.join(taken)}, so nothing was written. Name another folder.")
    _write_all(folder, files)
    print(f"Wrote {', '.join(files)} in {folder.absolute()}. Next:")
    if folder.resolve() != Path.cwd():
        print(f"  cd {shlex.quote(str(folder))}")
    print("  baton check config.yaml\n  baton train config.yaml")


def _rows(pairs: list[tuple[int, int]]) -> str:
    return "".join(json.dumps({"prompt": f"What is {a} + {b}?", "answer": a + b}) + "\n" for a, b in pairs)


def _write_all(folder: Path, files: dict[str, str]) -> None:
    """Writes every file or none, so that the command can be run again after a failure."""
    created = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            with (folder / name).open("x") as file:
                created.append(folder / name)
                file.write(text)
    except OSError as error:
        for path in created:
            path.unlink()
        raise BatonError(f"Cannot write to {folder}: {error.strerror}.") from None
