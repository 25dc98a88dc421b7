import asyncio

import numpy as np
import pytest
import tiny
import torch
from engine_suite import PROMPT, EngineSuite, Rig

from baton.actors.rollout.engines.decoding.batched import BatchDecoder
from baton.actors.rollout.engines.decoding.fused_llama import FusedLlama
from baton.actors.rollout.engines.interface import EngineError, Request
from baton.actors.rollout.engines.sampler import sample
from baton.actors.rollout.engines.torch_engine import TorchEngine


def make_rig(folder, device="cpu", dtype="float32", tolerance=1e-4, **options):
    return Rig(
        lambda: TorchEngine(tiny.config(folder, dtype).model, torch.device(device), **options), folder, tolerance
    )


@pytest.fixture(scope="module", params=tiny.DEVICES)
def device(request):
    return request.param


@pytest.fixture(
    scope="module", params=["llama", "qwen3", "qwen3_moe", "gpt2", "gemma2", "granite", "bloom", "qwen3_next"]
)
def rig(request, device, model_folder):
    rig = make_rig(model_folder(request.param), device)
    assert isinstance(rig.engine.decoder, BatchDecoder) == (request.param not in tiny.PLAIN)
    yield rig
    rig.close()


class TestConformance(EngineSuite):
    pass


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 100.0, "original_max_position_embeddings": 32}}),
        ("mistral", {"sliding_window": 20}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("qwen3", {}),
    ],
)
def test_the_fused_pass_is_the_models_own_after_an_update(tmp_path, family, changes, device):
    rig = make_rig(tiny.save_model(tmp_path, family, **changes), device)
    assert isinstance(rig.engine.decoder.run, FusedLlama)
    rig.change_weights()  # which also takes the biases from 0 and the norms from 1
    rig.run(rig.send(rig.weights()))
    requests = [Request(PROMPT * (1 + i % 2), 25 - i, 1.0, (i,)) for i in range(5)]
    assert max(rig.gap(request, tokens).max() for request, tokens in zip(requests, rig.sample(*requests))) < 1e-4
    rig.close()


def test_a_groups_prompt_is_prefilled_once_and_a_shared_start_once_for_all_groups(model_folder):
    rig = make_rig(model_folder())
    rig.sample(*(Request([*PROMPT, group, 5], 3, 1.0, (group, i)) for group in range(3) for i in range(8)))
    assert rig.engine.counters()["prefilled_tokens"] == len(PROMPT) + 3 * 2


def test_a_hybrid_model_prefills_a_groups_prompt_once(model_folder):
    rig = make_rig(model_folder("qwen3_next"))
    rig.sample(*(Request([*PROMPT, group, 5], 3, 1.0, (group, i)) for group in range(3) for i in range(8)))
    assert rig.engine.counters()["prefilled_tokens"] == 3 * (len(PROMPT) + 2)


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "granitemoehybrid"])
def test_earlier_turns_are_not_prefilled_again(model_folder, family):
    rig, prompt = make_rig(model_folder(family)), PROMPT
    for turn in range(3):
        request = Request(prompt, 5, 1.0, (turn,), has_next_turn=True)
        (tokens,) = rig.sample(request)
        assert rig.gap(request, tokens).max() < 1e-4
        prompt = prompt + [token.id for token in tokens] + [1, 2, 3]
    assert rig.engine.counters()["prefilled_tokens"] == len(PROMPT) + 2 * (1 + 3)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "qwen3_next", "lfm2", "granitemoehybrid"])
def test_random_arrivals_cancellations_and_a_small_cache_leave_every_logprob_right(model_folder, family, device):
    rig, rng = make_rig(model_folder(family), device, cache_gb=1e-3), np.random.default_rng(0)
    rig.engine.decoder._prefill_tokens = 24

    async def client(number):
        await asyncio.sleep(rng.uniform(0, 0.3))
        prompt = PROMPT[: rng.integers(1, 40)] + rng.integers(5, 9, rng.integers(0, 3)).tolist()
        request = Request(prompt, int(rng.integers(1, 50)), 1.0, (number,), has_next_turn=bool(number % 2))
        tokens, stream = [], rig.engine.generate(request)
        async for token in stream:
            tokens.append(token)
            if number % 5 == 0 and len(tokens) == 2:
                await stream.aclose()
        return request, tokens

    async def crowd():
        return await asyncio.gather(*map(client, range(60)))

    assert max(rig.gap(request, tokens).max() for request, tokens in rig.run(crowd())) < 1e-4


def test_bfloat16_keeps_the_fast_path(model_folder, device):
    rig, request = make_rig(model_folder(), device, "bfloat16"), Request(PROMPT, 8, 1.0, (0,))
    assert isinstance(rig.engine.decoder.run, FusedLlama)
    assert rig.gap(request, rig.sample(request)[0]).max() < 0.1


def test_logits_that_are_not_finite_are_an_error_and_not_a_sample(model_folder):
    rig = make_rig(model_folder())
    rig.engine.model.model.norm.weight[0] = torch.nan
    with pytest.raises(EngineError, match="not finite"):
        rig.sample(Request(PROMPT, 3, 1.0, (0,)))


def test_the_sampler_draws_from_the_tempered_softmax(device):
    logits, draws = torch.linspace(-2, 2, 11, device=device), 20_000
    ids, _ = sample(logits.expand(draws, -1), [0.7] * draws, [np.random.default_rng(0)] * draws)
    expected = draws * (logits / 0.7).softmax(0)
    assert ((ids.bincount(minlength=11) - expected) ** 2 / expected).sum() < 29.6  # chi-square, 10 degrees, p = 0.001
