"""How long a save holds up training, in the background and when it is waited for: python benchmarks/saving.py

It times one rank's save of a random Llama's weights and AdamW state, in the folder that TMPDIR names.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from baton.actors.train.parallel.background_writer import BackgroundWriter
from baton.actors.train.parallel.shard_files import save_tensors


def state(layers: int, device: str) -> dict[str, torch.Tensor]:
    """With 30 layers, it has the shapes of SmolLM2-135M."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    with torch.device("meta"):
        model = LlamaForCausalLM(
            LlamaConfig(vocab_size=49152, num_hidden_layers=layers, tie_word_embeddings=True, **sizes)
        )
    tensors = {}
    for name, parameter in model.named_parameters():
        tensors[f"optimizer/{name}/step"] = torch.ones((), device=device)
        for key in (f"model/{name}", f"optimizer/{name}/exp_avg", f"optimizer/{name}/exp_avg_sq"):
            tensors[key] = torch.rand(parameter.shape, device=device)
    return tensors


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def main(layers: int, saves: int, device: str, scratch: str) -> None:
    tensors, writer, folder = state(layers, device), BackgroundWriter(), f"{scratch}/step"
    waited, held = [], []
    reserving = seconds(writer.reserve, tensors, 1)  # a run does this after its first step, and trains on meanwhile
    writer.wait()
    for _ in range(saves):
        held.append(seconds(writer.begin, tensors, folder, 1, lambda: None))
        assert isinstance(writer.written.result(), dict)
        shutil.rmtree(folder)
        waited.append(seconds(save_tensors, tensors, folder, lambda: None))
        shutil.rmtree(folder)
    unprepared = BackgroundWriter()
    at_once = seconds(unprepared.begin, tensors, folder, 1, lambda: None)
    unprepared.wait()
    whole = statistics.median(waited)
    print(f"{sum(tensor.nbytes for tensor in tensors.values()) / 2**30:.2f} GiB on {device}")
    print(f"A save that is waited for: {whole:.2f} s, the median of {[round(each, 2) for each in waited]}")
    figures = {
        "The first background save": reserving + held[0],
        "Later ones": statistics.median(held[1:]),
        "A first one straight after a run's first step, with no memory ready": at_once,
    }
    for label, value in figures.items():
        print(f"{label}: {value:.2f} s, which is {value / whole:.0%} of that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.layers, max(arguments.saves, 2), arguments.device, scratch)
