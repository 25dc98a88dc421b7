"""The model that `baton verify` trusts, against transformers in float64 with all its weights in memory."""

import families
import numpy as np
import pytest
import reference
import tiny
import torch

from baton.controller.verify.plain import PlainModel, sketch
from baton.types import TokenSequence

IDS = np.random.default_rng(0).integers(10, 300, 24)
MASK = np.arange(24) >= 15


@pytest.mark.slow
@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", [*families.WITH_SIBLINGS, "gpt2", "bloom"])
def test_its_log_probs_and_gradient_are_those_of_plain_transformers(model_folder, family, device):
    folder = model_folder(family)
    weights = np.sin(np.arange(9))
    model = reference.load_published(folder)
    expected = reference.logprobs(model, IDS.tolist())[-9:]
    (expected * torch.tensor(weights)).sum().backward()
    length = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm().item()

    plain = PlainModel(tiny.config(folder), torch.device(device))
    episodes = [([TokenSequence(IDS, MASK, IDS * 0.0, IDS * 0)], weights)]
    logprobs, gradient = plain.differentiate(episodes, torch.float32)
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert np.linalg.norm(np.concatenate(list(gradient.values()))) == pytest.approx(length, rel=0.05)
    embedding = next(
        name for name in gradient if "embed_tokens." in name or "wte" in name or "word_embeddings." in name
    )
    assert gradient[embedding] == pytest.approx(sketch(model.get_input_embeddings().weight.grad), abs=1e-4 * length)
    rounded, _ = plain.differentiate(episodes, torch.bfloat16)
    assert 1e-5 < np.abs(rounded - logprobs).mean() < 0.2


def test_attention_gets_as_many_key_heads_as_query_heads(model_folder, monkeypatch):
    heads, attend = [], torch.nn.functional.scaled_dot_product_attention

    def noting(query, key, *others, **options):
        heads.append((query.shape[1], key.shape[1]))
        return attend(query, key, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    plain = PlainModel(tiny.config(model_folder()), torch.device("cpu"))
    sequences = [TokenSequence(IDS, MASK, IDS * 0.0, IDS * 0)]
    plain.logprobs(sequences)
    plain.differentiate([(sequences, np.ones(9))], torch.float32)
    assert set(heads) == {(4, 4)}
