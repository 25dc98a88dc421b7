"""The memory plan against a real card."""

import pytest
import torch
from backend_suite import on_ranks
from peak_memory import estimated_and_measured, save_random_model
from tiny import needs_gpu

from baton.controller.cluster.memory.hardware import visible_cards

pytestmark = needs_gpu

SIZES = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 8, "vocab_size": 151936}
SIZES |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}
CASES = {
    "a short pass": (2048, {}),
    "a long pass": (8192, {}),
    "checkpointing": (8192, {"train": {"activation_checkpointing": True}}),
    "offloading": (8192, {"train": {"activation_checkpointing": True, "offload": True}}),
    "LoRA": (8192, {"lora": {"rank": 32}}),
}


def test_the_driver_reports_the_cards_that_torch_sees():
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    assert [card.card for card in visible_cards()] == [card.total_memory for card in cards]
    assert [card.has_bfloat16 for card in visible_cards()] == [card.major >= 8 for card in cards]


def _all_cases(folder, scratch):
    return {
        name: estimated_and_measured(folder, tokens, "cuda", "bfloat16", **sections)
        for name, (tokens, sections) in CASES.items()
    }


def test_the_estimate_is_within_15_percent_of_the_allocators_peak(tmp_path):
    folder = save_random_model(tmp_path, "qwen2", "bfloat16", **SIZES)
    (found,) = on_ranks(1, _all_cases, folder, backend="nccl")
    for name, (estimated, measured) in found.items():
        print(f"{name}: estimated {estimated / 2**30:.2f} GiB, measured {measured / 2**30:.2f} GiB")
    assert {name: each[0] for name, each in found.items()} == pytest.approx(
        {name: each[1] for name, each in found.items()}, rel=0.15
    )
