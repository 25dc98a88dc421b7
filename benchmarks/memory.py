"""The memory plan's estimate of a train rank's peak, against the measured peak: python benchmarks/memory.py

Each case takes real steps on a random model, on the CPU. The peak is that of live tensor bytes, from the allocator.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from baton.models.loading import compute_dtype

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from backend_suite import on_ranks
from peak_memory import estimated_and_measured, save_random_model

LIMIT = 0.15
LENGTHS = 256, 1024
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 4096}
MODELS: dict[str, dict[str, Any]] = {
    "deep": {"family": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 12}
    | {"vocab_size": 4096},
    "many words": {"family": "qwen3", "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    | {"vocab_size": 49152, "tie_word_embeddings": True},
    "experts": {"family": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 4}
    | {"vocab_size": 8192, "num_experts": 16, "num_experts_per_tok": 4},
    "hybrid": {"family": "qwen3_5_text", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    | {"vocab_size": 8192, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
_HALF = {"dtype": "bfloat16"}
_AGAIN = {"train": {"activation_checkpointing": True}}
SETTINGS: dict[str, tuple[int, dict[str, Any]]] = {  # ranks, and the config
    "float32": (1, {}),
    "bfloat16": (1, _HALF),
    "bfloat16, checkpointing": (1, _HALF | _AGAIN),
    "bfloat16, 2 ranks": (2, _HALF),
    "bfloat16, 2 ranks, checkpointing": (2, _HALF | _AGAIN),
    "bfloat16, 2 context ranks": (2, _HALF | {"train": {"context_parallel": 2}}),
    "bfloat16, 2 copies": (2, _HALF | {"train": {"shard_size": 1}}),
    "bfloat16, LoRA": (1, _HALF | {"lora": {"rank": 16}}),
    "bfloat16, PPO with KL and entropy": (
        1,
        _HALF | {"algorithm": {"name": "ppo", "kl_coef": 0.1, "entropy_coef": 0.01}},
    ),
}


_OVERRIDES = torch.library.Library("aten", "IMPL")


def multiply(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """Without bfloat16 instructions, torch's product is up to 30 times slower. Like it, this allocates one result."""

    def in_float32(matrix: torch.Tensor) -> np.ndarray:
        if matrix.dtype != torch.bfloat16:
            return np.from_dlpack(matrix.detach())
        return (np.from_dlpack(matrix.detach().view(torch.int16)).astype(np.int32) << 16).view(np.float32)

    return out.resize_(len(left), right.shape[1]).copy_(torch.from_numpy(in_float32(left) @ in_float32(right)))


def on_one_rank(cases: list[tuple[str, int, dict[str, Any]]], scratch: str) -> list[tuple[float, int]]:
    if compute_dtype("auto", torch.device("cpu")) != torch.bfloat16 and "dtype" in cases[0][2]:
        _OVERRIDES.impl("mm", lambda left, right: multiply(left, right, out=left.new_empty(0)), "CPU")
        _OVERRIDES.impl("mm.out", multiply, "CPU")
    return [estimated_and_measured(folder, tokens, **settings) for folder, tokens, settings in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    arguments = parser.parse_args()
    errors = []
    print("| Settings | Model | Tokens | Estimated MiB | Measured MiB | Error |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        folders = {name: save_random_model(Path(root, name), **_HEADS | MODELS[name]) for name in arguments.models}
        for label in arguments.settings:
            ranks, settings = SETTINGS[label]
            names = [(name, tokens) for name in folders for tokens in LENGTHS]
            cases = [(folders[name], tokens, settings) for name, tokens in names]
            for (name, tokens), (estimated, measured) in zip(names, on_ranks(ranks, on_one_rank, cases)[0]):
                errors.append(estimated / measured - 1)
                sizes = f"{estimated / 2**20:,.0f} | {measured / 2**20:,.0f}"
                print(f"| {label} | {name} | {tokens:,} | {sizes} | {errors[-1]:+.1%} |", flush=True)
    worst = max(map(abs, errors))
    print(f"The largest error is {worst:.1%}, and the limit {LIMIT:.0%}.")
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
