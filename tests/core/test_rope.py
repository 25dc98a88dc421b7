"""RoPE whose frequencies depend on a sequence's length."""

import numpy as np
import pytest
import reference
import tiny
import torch
from backend_suite import LR, make_episodes, start, train_on, weights_of
from test_torch_engine import make_rig

from baton.actors.rollout.engines.interface import Request

SWITCH = 32
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
MODELS = {
    "longrope": ("phi3", {"original_max_position_embeddings": SWITCH, "rope_parameters": LONG_ROPE}),
    "dynamic": (
        "llama",
        {
            "max_position_embeddings": SWITCH,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
        },
    ),
}


@pytest.fixture(scope="module", params=list(MODELS))
def folder(request, tmp_path_factory):
    family, changes = MODELS[request.param]
    return tiny.save_model(tmp_path_factory.mktemp(request.param), family, **changes)


def forgetful(folder):
    """The plain model, which starts each sequence as if it had just been loaded."""
    model = reference.load(folder)

    def load_rope_again(*_):
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)

    model.register_forward_pre_hook(load_rope_again)
    return model


def test_each_sequence_is_trained_with_the_frequencies_of_its_own_length(folder):
    backend, learner = start(folder)
    assert backend.policy.supports_packing
    model = forgetful(folder)
    for step, lengths in enumerate([(60, 3, 7, 40), (SWITCH - 11, SWITCH - 10, 5, 30)], 1):  # after a prompt of 11
        episodes = make_episodes(model, [[0.0, 1.0, 0.5, 0.2]] * 2, lengths)
        assert train_on(learner, episodes, step).metrics["logprob_error/max"] < 1e-4
        reference.sgd_step(model, episodes, LR)
        assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


@pytest.mark.parametrize("cache_gb", [None, 1e-4], ids=["roomy", "cramped"])
def test_each_token_is_sampled_as_the_plain_model_would_after_the_tokens_before_it(folder, cache_gb):
    rig, model, rng = make_rig(folder, cache_gb=cache_gb), forgetful(folder), np.random.default_rng(0)
    assert str(rig.engine.decoder).startswith("batches")
    prompts = [rng.integers(10, 300, length).tolist() for length in (5, SWITCH - 4, SWITCH - 4, SWITCH, 60)]
    requests = [Request(prompt, 8, 1.0, (i,)) for i, prompt in enumerate(prompts)]
    for request, tokens in zip(requests, rig.sample(*requests)):
        ids = list(request.prompt)
        assert len(tokens) == 8
        for token in tokens:
            with torch.no_grad():
                expected = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1)[token.id]
            assert abs(token.logprob - expected) < 1e-4
            ids.append(token.id)
    rig.close()
