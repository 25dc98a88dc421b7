"""A random model and a batch for each device: of real size on a GPU, and tiny on CPUs so that CI runs the same code."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
import tiny
import torch

QWEN_2_5_1_5B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN_2_5_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": True}


class Workload(NamedTuple):
    device: str
    folder: str
    dtype: str
    steps: int
    prompts: int
    generations: int
    new_tokens: int
    microbatch_tokens: int
    gap: float  # the limit on the mean difference in log-probs


@pytest.fixture(scope="session", params=tiny.DEVICES)
def workload(request, tmp_path_factory):
    """On a GPU it has the sizes of the `gsm8k` workload in benchmarks/workloads.py."""
    folder = tmp_path_factory.mktemp("model")
    if request.param == "cpu":
        tiny.save_model(folder, "qwen2", vocab_size=512)
        workload = Workload("cpu", str(folder), "float32", 2, 2, 4, 12, 512, 1e-4)
    else:
        with torch.device("cuda"):  # drawing the weights takes half a minute on a CPU
            tiny.save_model(folder, "qwen2", stops=200, stored="bfloat16", initializer_range=0.02, **QWEN_2_5_1_5B)
        torch.cuda.empty_cache()
        workload = Workload("cuda", str(folder), "bfloat16", 5, 16, 8, 512, 8192, 0.05)
    fill_vocabulary(folder)
    return workload


def fill_vocabulary(folder):
    """Gives the tokenizer a word for each id that the model can sample."""
    path = Path(folder, "tokenizer.json")
    size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    tokenizer = json.loads(path.read_text())
    words = tokenizer["model"]["vocab"]
    words |= {f"Ġword{number}": number for number in range(len(words), size)}
    path.write_text(json.dumps(tokenizer))
