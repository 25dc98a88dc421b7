"""top_p and top_k: the sampler against transformers' warpers, and the trainer against plain transformers in float64."""

import json
from contextlib import closing

import numpy as np
import pytest
import reference
import tiny
import torch
from backend_suite import as_batch, make_episodes, train_on, weights_of
from engine_suite import PROMPT, Rig
from memory_suite import failing
from truncation_suite import (
    LR,
    TEMPERATURE,
    TruncationSuite,
    assert_frequencies,
    check_truncated_updates,
    expected_rows,
    finite,
    start_truncated,
    truncated_episodes,
    with_limit,
)

from baton.actors.rollout.engines.interface import Request, Token
from baton.actors.rollout.engines.sampler import sample
from baton.actors.rollout.engines.torch_engine import TorchEngine
from baton.actors.rollout.engines.truncation import Truncation
from baton.actors.rollout.engines.vllm.candidates import Candidates
from baton.actors.rollout.episodes.kept_records import kept_sets_of
from baton.actors.rollout.episodes.prompting import Context, Turn
from baton.actors.train import policy
from baton.actors.train.kept_logprobs import kept_logprobs
from baton.support.kept_sets import MAX_KEPT, KeptSets
from baton.types import NOT_SAMPLED, TokenSequence


@pytest.fixture(scope="module", params=tiny.DEVICES)
def device(request):
    return request.param


def built_in_rig(folder, device):
    return Rig(lambda: TorchEngine(tiny.config(folder).model, torch.device(device)), folder, 1e-4)


@pytest.fixture(scope="module")
def rig(device, model_folder):
    with closing(built_in_rig(model_folder(), device)) as rig:
        yield rig


@pytest.fixture(scope="module")
def episodes(model_folder):
    return truncated_episodes(reference.load(model_folder()))


class TestBuiltInEngine(TruncationSuite):
    pass


def draw(logits, requests):
    truncation = Truncation(requests)
    rngs = [np.random.default_rng(request.seed) for request in requests]
    ids, logprobs = sample(logits, [request.temperature for request in requests], rngs, truncation)
    return ids.tolist(), logprobs.cpu(), truncation.kept


def test_sets_over_a_large_vocabulary_are_transformers_own_up_to_the_limit(device):
    torch.manual_seed(0)
    logits = torch.randn(4, 150_000) * torch.tensor([6.0, 4.0, 1.0, 1.0])[:, None]
    cuts = [(0.95, None, True), (0.9, 1000, True), (0.95, None, True), (0.3, None, False)]
    requests = [Request([], 1, 1.0, (0,), top_p=p, top_k=k, record_kept=record) for p, k, record in cuts]
    _, logprobs, kept = draw(logits.to(device), requests)
    for row, (top_p, top_k, record) in enumerate(cuts):
        expected = reference.warped(logits[row, None].double(), top_p, top_k)
        expected = with_limit(expected, MAX_KEPT) if record else expected
        torch.testing.assert_close(logprobs[row].double(), expected[0], rtol=0, atol=1e-4)
        assert sorted(kept[row]) == finite(expected[0]) if record else row not in kept
    assert len(kept[0]) < len(kept[2]) == MAX_KEPT < len(finite(logprobs[3]))


def test_the_sampler_draws_kept_tokens_at_their_renormalised_rates(device):
    torch.manual_seed(0)
    logits = torch.randn(1, 50)
    requests = [Request([], 1, 0.7, (i,), top_p=0.8, top_k=20) for i in range(4000)]
    ids, _, _ = draw(logits.to(device).expand(len(requests), -1), requests)
    assert_frequencies(ids, reference.warped(logits.double() / 0.7, 0.8, 20)[0])


def test_a_row_without_truncation_is_the_same_beside_one_with_it(device):
    logits = torch.randn(2, 500, device=device)
    before = logits.clone()
    plain = Request([], 1, 1.0, (0,))
    alone, beside = (draw(logits, [plain, other]) for other in (plain, Request([], 1, 1.0, (1,), top_k=3)))
    assert alone[0][0] == beside[0][0] and torch.equal(alone[1][0], beside[1][0])
    assert torch.equal(logits, before)  # a decoder may use them again


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.5}])
def test_truncation_does_not_hide_logits_that_are_not_finite(cut, device):
    logits = torch.tensor([[0.0, torch.nan, 1.0, 2.0, 3.0]], device=device)
    (token,), logprobs, _ = draw(logits, [Request([], 1, 1.0, (0,), **cut)])
    assert logprobs[0, token].isnan()


def test_replacing_vllms_unlisted_tokens_gives_the_distribution_of_the_listed():
    probabilities = np.array([0.3, 0.2, 0.1, *[0.05] * 8])
    listed = np.arange(3), np.log(probabilities[:3])
    drawn = np.random.default_rng(0).choice(11, 3000, p=probabilities)
    found = [Candidates(token, 0.0, *listed).among_the_listed(3, (i,)) for i, token in enumerate(drawn)]
    expected = torch.tensor(listed[1]).log_softmax(0)
    assert_frequencies([each.drawn for each in found], expected)
    assert np.allclose([each.logprob for each in found], [expected[each.drawn] for each in found])


def test_the_sets_of_trained_turns_reach_the_episode_file():
    def turn(prompt, sets):
        tokens = [Token(9, 0.0, 0, kept=own and np.array(own)) for own in sets]
        return Turn(Context([], [], {}, "", [1] * prompt), tokens, {}, False, "", None)

    chain = [turn(1, [[150_000, 9], [9]]), turn(3, [[9, 4]]), turn(4, [None]), turn(6, [[9, 0, 70_000]])]
    mask = np.array([0, 1, 1, 0, 0, 0, 1])
    line = json.dumps(TokenSequence(mask, mask, mask, mask, kept=kept_sets_of(chain, mask)).as_json())
    assert reference.kept_sets(json.loads(line)) == [[], [9, 150_000], [9], [], [], [], [0, 9, 70_000]]
    assert kept_sets_of(chain, mask * 0) is None
    with pytest.raises(ValueError, match="some without"):
        kept_sets_of(chain, np.ones(7))


@pytest.mark.parametrize("family", ["gemma2", "bloom"])  # one with a soft cap, and one that cannot be packed
def test_fresh_and_stale_updates_are_the_references_with_logits_in_chunks(model_folder, family, device, monkeypatch):
    monkeypatch.setattr(policy, "rows_per_chunk", lambda *_: 5)
    check_truncated_updates(model_folder(family), device)


def trained_rows(model, episodes, temperature=TEMPERATURE, truncated=True):
    """The distribution of each trained token, and its log-prob."""
    rows, ids = [], []
    for sequence in (each for episode in episodes for each in episode["sequences"]):
        mask = torch.tensor(sequence["loss_mask"][1:], dtype=torch.bool)
        kept = reference.kept_sets(sequence) if truncated else None
        rows.append(reference.distributions(model, sequence["token_ids"], temperature, kept)[mask])
        ids.append(torch.tensor(sequence["token_ids"][1:])[mask])
    return torch.cat(rows), torch.cat(rows).gather(1, torch.cat(ids)[:, None])[:, 0]


def descend(model, loss):
    model.zero_grad()
    loss.mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= LR * parameter.grad


@pytest.mark.parametrize(("top_p", "top_k"), [(0.7, None), (1.0, 5), (0.7, 20)])
def test_what_the_engine_samples_trains_as_transformers_warpers_define_it(model_folder, device, top_p, top_k):
    """Here the reference finds the sets for itself."""
    folder = model_folder()
    requests = [Request(PROMPT, 3 + 2 * i, TEMPERATURE, (i,), top_p=top_p, top_k=top_k) for i in range(4)]
    with closing(built_in_rig(folder, device)) as rig:
        replies = rig.sample(*requests)
    episodes = []
    for i, tokens in enumerate(replies):
        mask = np.array([0] * len(PROMPT) + [1] * len(tokens))
        ids = np.array(PROMPT + [token.id for token in tokens])
        logprobs = np.array([0.0] * len(PROMPT) + [token.logprob for token in tokens])
        sequence = TokenSequence(ids, mask, logprobs, mask * 0, kept=KeptSets.of([token.kept for token in tokens]))
        episodes.append({"group": 0, "index": i, "reward": i % 3, "sequences": [sequence.as_json()]})
    backend, learner = start_truncated(folder, device)
    found = np.concatenate(learner.logprobs(*as_batch(episodes), "policy", None))
    metrics = train_on(learner, episodes).metrics
    assert metrics["logprob_error/max"] < 1e-4 and metrics["tokens/packed"] < metrics["tokens/unpacked"]

    expected = [
        expected_rows(rig.model, request, tokens)[range(len(tokens)), [token.id for token in tokens]]
        for request, tokens in zip(requests, replies)
    ]
    assert found == pytest.approx(torch.cat(expected).tolist(), abs=1e-4)
    descend(rig.model, torch.cat([-a * each for a, each in zip(reference.advantages(episodes), expected)]))
    assert reference.largest_difference(weights_of(backend), rig.model.state_dict()) < 1e-5


def test_the_gradient_of_siblings_with_wide_sets_repeats_bit_for_bit(device):
    torch.manual_seed(0)
    logits = torch.randn(2, 2000, device=device, requires_grad=True)
    rows, targets = torch.arange(128, device=device) % 2, torch.arange(128, device=device)
    kept, weights = KeptSets.of([np.arange(MAX_KEPT)] * 128), torch.randn(1, 128, device=device)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        first, *others = (
            torch.autograd.grad(kept_logprobs(logits, rows, targets, kept, False), logits, weights)[0] for _ in range(6)
        )
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)


def test_several_updates_with_entropy_a_teacher_and_a_retry_all_use_the_sets(model_folder, episodes, device):
    algorithm = {"minibatches": 2, "epochs": 2, "entropy_coef": 0.2, "teacher_coef": 0.3}
    teacher = model_folder(seed=1)
    backend, learner = start_truncated(model_folder(), device, algorithm=algorithm, teacher={"name": teacher})
    with failing(backend.policy, [4], backward=True):
        metrics = train_on(learner, episodes).metrics
    assert metrics["memory/retries"] == 1 and metrics["clipped"] > 0

    model, halves = reference.load(model_folder()), []
    for members in (slice(4), slice(4, 8)):
        half = episodes[members]
        with torch.no_grad():
            old, taught = (trained_rows(each, half)[1] for each in (model, reference.load(teacher)))
        lengths = torch.tensor([sum(sum(s["loss_mask"]) for s in episode["sequences"]) for episode in half])
        advantages = torch.tensor(reference.advantages(episodes)[members]).repeat_interleave(lengths)
        halves.append((half, old, advantages - 0.3 * (old - taught)))
    for half, old, advantages in halves * 2:
        rows, now = trained_rows(model, half)
        ratio = (now - old).exp()
        entropy = -(rows.exp() * rows.nan_to_num(neginf=0)).sum(-1)
        descend(model, -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) - 0.2 * entropy)
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


def test_a_supervised_loss_is_over_the_whole_vocabulary_and_still_checks_the_sampler(model_folder, episodes):
    model = reference.load(model_folder())
    backend, learner = start_truncated(model_folder())
    metrics = train_on(learner, episodes, loss="cross_entropy").metrics
    descend(model, -trained_rows(model, episodes, 1.0, truncated=False)[1])
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5
    assert 0 < metrics["logprob_error/max"] < 1e-4


@torch.no_grad()
def test_logprobs_are_as_sampled_unless_a_temperature_is_given(model_folder, episodes):
    model = reference.load(model_folder())
    (given,) = make_episodes(model, [[None]], version=NOT_SAMPLED)
    mixed = [*episodes, given | {"group": 2}]
    _, learner = start_truncated(model_folder())
    for temperature in (None, TEMPERATURE):
        found = np.concatenate(learner.logprobs(*as_batch(mixed), "policy", temperature))
        assert np.allclose(found, trained_rows(model, mixed, truncated=temperature is None)[1], atol=1e-4)


@torch.no_grad()
def test_a_teacher_with_a_smaller_embedding_normalises_over_the_kept_ids_that_it_has(model_folder, device):
    student, teacher = model_folder(vocab_size=400), model_folder()
    _, learner = start_truncated(student, device, teacher={"name": teacher})
    sequence = {"token_ids": [1, 5, 6, 399], "loss_mask": [0, 1, 1, 1], "logprobs": [0] * 4, "versions": [0] * 4}
    sequence |= KeptSets.of([[5, 7, 398], [6], [399]]).as_json(np.array(sequence["loss_mask"]))
    episode = {"group": 0, "index": 0, "reward": None, "sequences": [sequence]}
    (found,) = learner.logprobs(*as_batch([episode]), "teacher", None)
    (first,) = reference.logprobs(reference.load(teacher), [1, 5], TEMPERATURE, [[], [5, 7]])
    assert found == pytest.approx([first.item(), 0, -20], abs=1e-4)


def test_sets_of_one_token_have_no_gradient_and_no_nan(model_folder, device):
    episodes = make_episodes(reference.load(model_folder()), [[0.0, 1.0]], lengths=(3, 5))
    for sequence in (each for episode in episodes for each in episode["sequences"]):
        ids, mask = np.array(sequence["token_ids"]), np.array(sequence["loss_mask"])
        sequence |= KeptSets.of(ids[mask > 0, None]).as_json(mask) | {"logprobs": [0.0] * len(ids)}
    _, learner = start_truncated(model_folder(), device, algorithm={"entropy_coef": 0.1, "kl_coef": 0.1})
    metrics = train_on(learner, episodes).metrics
    assert metrics["grad_norm"] < 1e-6
    assert [metrics[name] for name in ("update/skipped", "entropy", "kl", "logprob_error/max")] == [0] * 4
