"""What one step's sampling asks of a GPU, counted with no GPU: python benchmarks/gpu_counts.py

The built-in engine's decoder runs on the meta device, with the sizes of Qwen2.5-1.5B and the `gsm8k` workload: 16
prompts, 8 samples of each, and up to 512 tokens. Counts from models of one and two layers are extended to its 28.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LAYERS = 28
PROMPTS, SAMPLES, TOKENS = 16, 8, 512
SIZES = {"hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 151936}
SIZES |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


class Counting(TorchDispatchMode):
    """An operation is a launch unless its result is a view. The cache is all that is made by `new_zeros`."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.attention_shapes: set[tuple[int, int]] = set()
        self._is_growing = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        inputs, outputs = ([t for t in tree_leaves(each) if isinstance(t, torch.Tensor)] for each in (args, result))
        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        if any(tensor.is_meta for tensor in inputs + outputs):
            is_new = any(tensor.untyped_storage()._cdata not in known for tensor in outputs)
            self.counts["operations from Python"] += 1
            self.counts["launches from Python"] += is_new or operation._schema.is_mutable
        if operation is torch.ops.aten.new_zeros.default and result.dim() == 4:
            self.counts["bytes of cache allocated"] += result.nbytes
            self._is_growing = True
        elif operation is torch.ops.aten.copy_.default and self._is_growing:
            self.counts["bytes of cache copied"] += result.nbytes
            self._is_growing = False
        return result

    def attention(self, query: torch.Tensor, key: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.attention_shapes.add((query.shape[2], key.shape[2]))
        return torch.empty_like(query)

    def capture(self, one_pass: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """The pass is counted once, and each replay as one launch."""
        output = one_pass()
        self.counts["captures"] += 1

        def replay() -> torch.Tensor:
            self.counts.update(["operations from Python", "launches from Python"])
            return output

        return replay


@torch.inference_mode()
def sample_one_step(layers: int, make_decoder: Callable[[Any, Counting], Any]) -> Counter[str]:
    with torch.device("meta"):
        config = transformers.Qwen2Config(num_hidden_layers=layers, **SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    counting = Counting()
    decoder = make_decoder(model, counting)
    rng = np.random.default_rng(0)
    left = rng.geometric(1 / 760, PROMPTS * SAMPLES).clip(max=TOKENS)  # half of the samples reach the limit
    prompts = [[*range(24), *rng.integers(24, 999, rng.integers(30, 140)).tolist()] for _ in range(PROMPTS)]
    for key in range(len(left)):
        decoder.add(key, prompts[key // SAMPLES], TOKENS)
    with counting, mock.patch("torch.nn.functional.scaled_dot_product_attention", counting.attention):
        while left.any():
            counting.counts["passes"] += 1
            for key in decoder.step()[0]:
                left[key] -= 1
                decoder.append(key, 1) if left[key] else decoder.remove(key)
    counting.counts["shapes of prefill attention"] = len(counting.attention_shapes)
    return counting.counts


def report(name: str, make_decoder: Callable[[Any, Counting], Any]) -> None:
    one, two = (sample_one_step(layers, make_decoder) for layers in (1, 2))
    counts = {kind: one[kind] + (LAYERS - 1) * (two[kind] - one[kind]) for kind in sorted(two)}
    print(f"{name}:", "; ".join(f"{count:,} {kind}" for kind, count in counts.items()), flush=True)


def launched(model: Any, counting: Counting) -> Any:
    from baton.actors.rollout.engines.decoding.batched import BatchDecoder
    from baton.models.attention.packed import use_packed_attention

    use_packed_attention(model)
    return BatchDecoder(model, sys.maxsize, fuse=True)


def by_graph(model: Any, counting: Counting) -> Any:
    from baton.actors.rollout.engines.decoding.graph import DecodeGraph

    decoder = launched(model, counting)
    decoder.shortcut = DecodeGraph(counting.capture, model.device)
    return decoder


if __name__ == "__main__":
    report("With CUDA graphs", by_graph)
    report("Without", launched)
