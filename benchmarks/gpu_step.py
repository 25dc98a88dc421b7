"""Step times on one GPU for a random model of Qwen2.5-1.5B's shape, in bfloat16: python benchmarks/gpu_step.py

Each step is 16 prompts of about 850 tokens x 8 samples of 256 tokens, on the built-in engine.
"""

import statistics
import tempfile
from pathlib import Path

import tiny_task
from common import train

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 128}

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    config = tiny_task.write_task(
        folder,
        model=SHAPE | HEADS | {"initializer_range": 0.02},
        row={},
        words=220,
        rewards=[f"{tiny_task.__file__}:noise"],
        train={"steps": 5, "prompts_per_step": 16, "max_tokens_per_microbatch": 8192},
    )
    measured, metrics = train(config, folder / "run", "model.dtype=bfloat16", "rollout.engine=torch")
print(f"first step, with compiling: {metrics[0]['time/step']:.1f} s")
for name in metrics[0]:
    if name.startswith(("time/", "tokens/", "logprob_error/m", "train-0/")):
        print(f"{name}: {statistics.median(step[name] for step in metrics[1:]):.4g}")
