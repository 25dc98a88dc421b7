"""What every engine and every train backend must do under top_p and top_k."""

import asyncio
import math
from collections import Counter

import numpy as np
import pytest
import reference
import torch
from backend_suite import make_episodes, start, train_on, weights_of
from engine_suite import PROMPT

from baton.actors.rollout.engines.interface import Request
from baton.support.kept_sets import KeptSets

LR = 0.1
TEMPERATURE = 0.7
REWARDS = [[1.0, 0.0, 0.25, 0.5, 0.9], [0.0, 2.0, 0.5]]


def finite(row):
    return row.isfinite().nonzero()[:, 0].tolist()


def with_limit(logprobs, limit):
    return reference.warped(logprobs, top_k=limit)


def assert_frequencies(ids, logprobs):
    """Pearson's statistic is within five standard deviations of its mean, and no cut token is drawn."""
    counts, kept = Counter(ids), finite(logprobs)
    assert counts.keys() <= set(kept)
    expected = logprobs.detach()[kept].exp() * len(ids)
    statistic = ((torch.tensor([counts[token] for token in kept]) - expected).square() / expected).sum()
    assert statistic < len(kept) - 1 + 5 * math.sqrt(2 * (len(kept) - 1))


def expected_rows(model, request, tokens):
    """Transformers' distribution for each token of a reply."""
    ids = request.prompt + [token.id for token in tokens]
    rows = reference.distributions(model, ids, request.temperature or 1)[-len(tokens) :]
    return reference.warped(rows, request.top_p, request.top_k) if request.temperature else rows


def assert_drawn_from(tokens, rows, tolerance, recorded=True):
    for token, row in zip(tokens, rows, strict=True):
        assert sorted(token.kept.tolist()) == finite(row) if recorded else token.kept is None
        assert token.logprob == pytest.approx(row[token.id].item(), abs=tolerance)


class TruncationSuite:
    """For an engine. A test module subclasses it and supplies the `rig` fixture."""

    @pytest.fixture
    def limit(self, monkeypatch):
        """The tiny vocabulary is below the real limit."""
        for module in ("truncation", "vllm.engine"):
            monkeypatch.setattr(f"baton.actors.rollout.engines.{module}.MAX_KEPT", 6)
        return 6

    def test_each_request_of_a_batch_keeps_the_tokens_that_transformers_keeps(self, rig):
        cuts = [(0.8, None), (1.0, 5), (0.6, 20), (1e-6, None), (1.0, 1), (0.5, 1000)]
        recorded = [Request(PROMPT, 6, 0.7, (i,), top_logprobs=8, top_p=p, top_k=k) for i, (p, k) in enumerate(cuts)]
        others = [
            Request(PROMPT, 6, 1.0, (7,), top_logprobs=8),
            Request(PROMPT, 6, 0.0, (8,), top_logprobs=8, top_p=0.5, top_k=3),
            Request(PROMPT, 6, 1.3, (9,), top_logprobs=8, top_k=3, record_kept=False),
            Request(PROMPT, 6, 1.0, (10,), top_logprobs=8, top_p=0.5, top_k=10**12, record_kept=False),
        ]
        for request, tokens in zip(recorded + others, rig.sample(*recorded, *others)):
            rows = expected_rows(rig.model, request, tokens)
            assert_drawn_from(tokens, rows, rig.tolerance, request in recorded)
            for token, row in zip(tokens, rows):
                assert len(token.top) == min(8, len(finite(row)))
                assert all(value == pytest.approx(row[i].item(), abs=rig.tolerance) for i, value in token.top)

    def test_a_wide_nucleus_is_cut_to_the_limit_only_where_it_is_recorded(self, rig, limit):
        recorded = Request(PROMPT, 12, 0.5, (0,), top_p=0.5)
        free = Request(PROMPT, 12, 0.5, (0,), top_p=0.5, record_kept=False)
        cut, whole = rig.sample(recorded, free)
        nuclei = expected_rows(rig.model, recorded, cut)
        assert len(cut) == 12 and nuclei.isfinite().sum(-1).max() > 2 * limit
        assert_drawn_from(cut, with_limit(nuclei, limit), rig.tolerance)
        assert_drawn_from(whole, expected_rows(rig.model, free, whole), rig.tolerance, recorded=False)

    def test_tokens_of_a_nucleus_that_was_cut_come_as_often_as_their_logprobs_say(self, rig, limit):
        requests = [Request(PROMPT[:4], 1, 0.3, (i,), top_p=0.9) for i in range(300)]
        replies = rig.sample(*requests)
        (row,) = with_limit(expected_rows(rig.model, requests[0], replies[0]), limit)
        assert_frequencies([token.id for (token,) in replies], row)

    def test_a_request_in_flight_keeps_the_set_of_each_tokens_own_version(self, rig):
        request, old = Request(PROMPT, 150, 1.0, (4,), top_k=4), rig.model
        rig.change_weights()
        weights = rig.weights()

        tokens = rig.run(asyncio.wait_for(rig.collect_across_update(request, weights), 120))
        count = sum(token.version != rig.version for token in tokens)
        assert 0 < count < len(tokens) == 150
        assert_drawn_from(tokens[:count], expected_rows(old, request, tokens)[:count], rig.tolerance)
        assert_drawn_from(tokens[count:], expected_rows(rig.model, request, tokens)[count:], rig.tolerance)


@torch.no_grad()
def truncated_episodes(model, rewards=REWARDS, top_p=0.3, version=0):
    """`make_episodes`, with each token's set as `model`'s nucleus and the token itself.

    So siblings that share a place have different sets. Every fourth set is the token alone, and the second episode has
    no sets, as a given conversation has none.
    """
    episodes = make_episodes(model, rewards, (2, 12, 7, 3), temperature=TEMPERATURE, version=version)
    for sequence in (each for episode in episodes[:1] + episodes[2:] for each in episode["sequences"]):
        ids, mask = sequence["token_ids"], np.array(sequence["loss_mask"])
        nuclei = reference.warped(reference.distributions(model, ids, TEMPERATURE), top_p)
        sets = [[*{ids[i], *(finite(nuclei[i - 1]) if i % 4 else [])}] for i in np.flatnonzero(mask)]
        sequence |= KeptSets.of(sets).as_json(mask)
        sequence["logprobs"] = [0.0, *reference.logprobs(model, ids, TEMPERATURE, reference.kept_sets(sequence))]
    return episodes


def start_truncated(folder, device="cpu", **train):
    return start(folder, device, rollout={"temperature": TEMPERATURE}, lr=LR, **train)


def check_truncated_updates(folder, device, **train):
    """An on-policy step and then a stale one, whose sets are no longer the nuclei, with a KL penalty."""
    backend, learner = start_truncated(
        folder, device, algorithm={"kl_coef": 0.3}, max_tokens_per_microbatch=60, **train
    )
    model, first = reference.load(folder), reference.load(folder)
    episodes = truncated_episodes(model)
    fresh, stale = (train_on(learner, episodes, step).metrics for step in (1, 2))
    for metrics in (fresh, stale):
        gap, norm = reference.sgd_step(model, episodes, LR, TEMPERATURE, kl=0.3, start=first)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5
    assert fresh["logprob_error/max"] < 1e-4 and fresh["kl"] < 1e-8
    assert stale["logprob_error/stale_max"] == pytest.approx(gap, abs=1e-4) and gap > 0.1
    sizes = [size for e in episodes for s in e["sequences"] for size in s.get("kept_sizes", []) if size]
    assert (fresh["kept/mean"], fresh["kept/at_limit"]) == (pytest.approx(np.mean(sizes)), 0)
