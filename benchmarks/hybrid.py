"""Hybrid models in prefix trees, against one sequence at a time: python benchmarks/hybrid.py [--device cuda]

Each model is random and of modest width. A step is 2 groups of 8 replies of 64 tokens, after a prompt of 1,024.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers

from baton.actors.rollout.engines.decoding.choosing import choose_decoder
from baton.actors.rollout.engines.decoding.interface import Decoder
from baton.actors.rollout.engines.decoding.plain import PlainDecoder
from baton.actors.train.backends.factory import open_backend
from baton.actors.train.learner import Learner
from baton.config.schema import Config, DataConfig, ModelConfig
from baton.models.loading import load_model
from baton.models.probe import Path
from baton.types import Episode, TokenSequence, Transcript

GROUPS, GENERATIONS, PROMPT, REPLY, VOCABULARY = 2, 8, 1024, 64, 8192
SHARED = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": VOCABULARY}
SHARED |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "qwen3_5_text": {"head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "lfm2": {"layer_types": ["conv", "conv", "conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "mamba", "attention"], "num_local_experts": 0}
    | {"mamba_n_heads": 8, "mamba_d_state": 64, "mamba_chunk_size": 64},
}


def episodes() -> tuple[list[Episode], list[Transcript]]:
    rng = np.random.default_rng(0)
    mask = np.arange(PROMPT + REPLY) >= PROMPT
    summaries, transcripts = [], []
    for group, prompt in enumerate(rng.integers(VOCABULARY, size=(GROUPS, PROMPT))):
        for index, reply in enumerate(rng.integers(VOCABULARY, size=(GENERATIONS, REPLY))):
            sequence = TokenSequence(np.r_[prompt, reply], mask, mask * np.float32(-9), mask * 0)
            counts = {"prompt_tokens": PROMPT, "sampled_tokens": REPLY, "total_tokens": PROMPT + REPLY}
            summaries.append(Episode(1, group, group, index, scores={"reward": rng.random()}, **counts))
            transcripts.append(Transcript("", [], [sequence]))
    return summaries, transcripts


def training(model: ModelConfig, device: torch.device, packed: bool) -> Callable[[], object]:
    config = Config(model=model, data=DataConfig(train="unused"))
    backend = open_backend(config, device)
    assert backend.policy.supports_packing
    if not packed:
        backend.policy.path = Path(obstacle="it is the baseline")
        backend.policy.model.set_attn_implementation("sdpa")
    summaries, transcripts = episodes()
    return partial(Learner(config, backend).step, 1, summaries, lambda indices: [transcripts[i] for i in indices])


def sampling(model: ModelConfig, device: torch.device, packed: bool) -> Callable[[], object]:
    loaded = load_model(model, torch.float32).to(device)
    return partial(decode, choose_decoder(loaded, 2 << 30) if packed else PlainDecoder(loaded, cached=True))


@torch.inference_mode()
def decode(decoder: Decoder) -> None:
    sequences = [transcript.sequences[0].token_ids.tolist() for transcript in episodes()[1]]
    replies = {key: ids[PROMPT:] for key, ids in enumerate(sequences)}
    decoder.clear()
    for key, ids in enumerate(sequences):
        decoder.add(key, ids[:PROMPT], REPLY)
    while any(replies.values()):
        for key in decoder.step()[0]:
            decoder.append(key, replies[key].pop(0))
            if not replies[key]:
                decoder.remove(key)


def seconds(work: Callable[[], object]) -> float:
    """The median of three, after one to warm up."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    for family, settings in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            shape = transformers.AutoConfig.for_model(family, **SHARED | settings)
            transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
            model = ModelConfig(name=folder, dtype="float32")
            for side in (training, sampling):
                slow, fast = (seconds(side(model, device, packed)) for packed in (False, True))
                print(f"{family}, {side.__name__}: {slow:.2f} s -> {fast:.2f} s, {slow / fast:.1f} times as fast")
