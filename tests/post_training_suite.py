"""What supervised training, distillation and a step's own options must do, on any backend and number of ranks.

Each check compares an SGD update with one that plain transformers computes in float64, from the loss's definition.
"""

import math

import numpy as np
import papers
import pytest
import reference
import torch
import torch.distributed as dist
from backend_suite import as_batch, make_episodes, start, train_on, weights_of
from papers import trained_logprobs

from baton.errors import BatonError, StepRefused
from baton.types import NOT_SAMPLED

LR, BETA = 0.1, 0.3
LENGTHS = (2, 12, 7, 3)
REWARDS = [[1.0, 0.0, None, 0.25, 0.5], [0.3], [2.0, 2.0]]


def given_episodes(model, groups):
    """Supervised data: no scores, and no sampler's log-probs."""
    episodes = make_episodes(model, [[None] * size for size in groups], LENGTHS, version=NOT_SAMPLED)
    for episode in episodes:
        episode["scores"] = {}
        for sequence in episode["sequences"]:
            sequence["logprobs"] = [0.0] * len(sequence["logprobs"])
    return episodes


def assert_same_update(backend, metrics, model, loss):
    norm = papers.descend(model, loss, LR)
    assert norm > 0.01
    assert math.isclose(metrics["grad_norm"], norm, rel_tol=1e-4)
    assert all(map(math.isfinite, metrics.values())), metrics
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


def weighted(logprobs, weight):
    return -weight * logprobs


def dpo_step(learner, episodes, step):
    """Each group is a pair, the chosen reply first. Returns the step's metrics and the DPO loss."""
    batch = as_batch(episodes, step)
    policy, frozen = (np.array([a.sum() for a in learner.logprobs(*batch, m, 1.0)]) for m in ("policy", "reference"))
    margins = (policy - frozen)[::2] - (policy - frozen)[1::2]
    factors = BETA / (1 + np.exp(BETA * margins)) / len(margins)
    weights = np.outer(factors, [1, -1]).flatten() * len(episodes)  # `sums` divides by the number of episodes
    metrics = train_on(learner, episodes, step, loss=weighted, columns={"weight": list(weights)}).metrics
    return metrics, np.logaddexp(0, -BETA * margins).mean()


def check_sft(folder, **settings):
    """Given conversations, then sampled ones, whose temperature and stale log-probs must play no part in the loss."""
    backend, learner = start(folder, algorithm={"name": "sft"}, rollout={"temperature": 0.6}, **settings)
    model = reference.load(folder)
    episodes = given_episodes(model, [1, 1, 3, 1])
    result = train_on(learner, episodes)
    loss = -torch.cat([trained_logprobs(model, episode) for episode in episodes]).mean()
    assert math.isclose(result.metrics["loss"], loss.item(), rel_tol=1e-5)
    assert_same_update(backend, result.metrics, model, loss)
    assert (result.rewards, result.advantages) == ([None] * 6, [0] * 6)
    assert result.metrics["logprob_error/stale_max"] == 0

    for step, noise in ((2, 0.0), (3, 0.7)):
        episodes = make_episodes(model, REWARDS, LENGTHS, noise, temperature=0.6, version=step - 1)
        for index, reason in ((0, "unused"), (3, "unused"), (5, "flat")):
            episodes[index]["dropped"] = reason
        metrics = train_on(learner, episodes, step).metrics
        trained = torch.cat([trained_logprobs(model, episode) for episode in episodes if "dropped" not in episode])
        assert_same_update(backend, metrics, model, -trained.mean())
        assert (metrics["groups/dropped"], metrics["tokens/in_loss"]) == (1, len(trained))
        assert metrics["logprob_error/max"] > 0.1 if noise else metrics["logprob_error/max"] < 1e-4


def check_distillation(folder, teacher_folder, **settings):
    teacher = reference.load(teacher_folder)
    for algorithm, coefficient, rewards in (
        ({"name": "distill"}, 1.0, [[None], [None] * 3]),
        ({"name": "grpo", "teacher_coef": 0.4}, 0.4, REWARDS),
    ):
        sections = {"algorithm": algorithm, "teacher": {"name": teacher_folder}, "rollout": {"temperature": 0.8}}
        backend, learner = start(folder, **sections, **settings)
        model = reference.load(folder)
        for step in (1, 2):
            episodes = make_episodes(model, rewards, LENGTHS, temperature=0.8, seed=step, version=step - 1)
            result = train_on(learner, episodes, step)
            student = [trained_logprobs(model, episode, 0.8) for episode in episodes]
            gaps = [(now - trained_logprobs(teacher, episode, 0.8)).detach() for now, episode in zip(student, episodes)]
            advantages = [own - coefficient * gap for own, gap in zip(reference.advantages(episodes), gaps)]
            assert math.isclose(result.metrics["teacher_kl"], torch.cat(gaps).mean().item(), abs_tol=1e-4)
            assert np.allclose(result.advantages, [each.mean().item() for each in advantages], atol=1e-4)
            assert_same_update(backend, result.metrics, model, -(torch.cat(advantages) * torch.cat(student)).mean())


def check_dpo(folder, **settings):
    """The config has no need of a reference, so it is loaded on first use."""
    backend, learner = start(folder, algorithm={"normalizer": "sums"}, **settings)
    model, frozen = reference.load(folder), reference.load(folder).requires_grad_(False)
    episodes = given_episodes(model, [2, 2, 2])
    for step in (1, 2):
        metrics, found = dpo_step(learner, episodes, step)
        ratios = torch.stack(
            [(trained_logprobs(model, episode) - trained_logprobs(frozen, episode)).sum() for episode in episodes]
        )
        loss = -torch.nn.functional.logsigmoid(BETA * (ratios[::2] - ratios[1::2])).mean()
        assert math.isclose(found, loss.item(), rel_tol=1e-3)
        assert_same_update(backend, metrics, model, loss)
    assert found < 0.9 * math.log(2)


def check_own_advantages(folder, **settings):
    """They are final, though the config would whiten them. Stale tokens are corrected, and given ones are not."""
    backend, learner = start(folder, algorithm={"name": "reinforce_pp"}, **settings)
    model = reference.load(folder)
    episodes = [*make_episodes(model, REWARDS, LENGTHS, noise=0.7), given_episodes(model, [1])[0] | {"group": 3}]
    episodes[1]["dropped"] = "unused"
    now = [trained_logprobs(model, episode) for episode in episodes]
    advantages = [np.random.default_rng(i).normal(size=len(each)) for i, each in enumerate(now)]
    advantages[:4] = 2.0, None, -1.0, 0.0
    result = train_on(learner, episodes, advantages=advantages)
    terms = []
    for episode, advantage, trained in zip(episodes, advantages, now):
        if advantage is not None:
            sampler = torch.cat([papers.sampled(s, torch.tensor(s["logprobs"][1:])) for s in episode["sequences"]])
            correction = 1 if episode["group"] == 3 else (trained.detach() - sampler).exp().clamp(max=2)
            terms.append(-torch.tensor(advantage) * correction * trained)
    assert_same_update(backend, result.metrics, model, torch.cat(terms).mean())
    assert result.advantages == pytest.approx([0 if each is None else np.mean(each) for each in advantages])


def check_unused_episodes(folder, **settings):
    """They are no part of their group's baseline."""
    backend, learner = start(folder, **settings)
    model = reference.load(folder)
    episodes = make_episodes(model, REWARDS, LENGTHS)
    episodes[0]["dropped"] = "unused"
    result = train_on(learner, episodes)
    reference.sgd_step(model, episodes[1:], LR)
    assert (result.rewards[0], result.metrics["groups/dropped"]) == (1.0, 0)
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


def check_frozen_models(folder, other_folder, **settings):
    """`logprobs` and a loss both get the teacher and a named reference, token for token."""

    def pulled(logprobs, reference_logprobs, teacher_logprobs, mix):
        return (logprobs - mix * reference_logprobs - (1 - mix) * teacher_logprobs).square() / 10

    backend, learner = start(folder, teacher={"name": folder}, reference={"name": other_folder}, **settings)
    model, teacher, other = reference.load(folder), reference.load(folder), reference.load(other_folder)
    episodes = given_episodes(model, [2, 3])
    mix = [np.linspace(0, 1, len(trained_logprobs(model, episode))) for episode in episodes]
    metrics = train_on(learner, episodes, loss=pulled, columns={"mix": mix}).metrics
    inputs = (torch.cat([trained_logprobs(each, episode) for episode in episodes]) for each in (model, other, teacher))
    assert_same_update(backend, metrics, model, pulled(*inputs, torch.tensor(np.concatenate(mix))).mean())

    empty = {"group": 9, "index": 0, "reward": None, "sequences": []}
    for name, expected in (("policy", model), ("teacher", teacher), ("reference", other)):
        for chosen in (episodes, episodes[:1]):  # one episode leaves a second rank with nothing
            nothing, *found = learner.logprobs(*as_batch([empty, *chosen]), name, 0.5)
            assert (len(nothing), len(found)) == (0, len(chosen))
            for array, episode in zip(found, chosen):
                assert array.dtype == np.float32
                np.testing.assert_allclose(array, trained_logprobs(expected, episode, 0.5).detach(), atol=2e-4)


class Interrupted(Exception):
    pass


def check_refusals(folder, **settings):
    """Only the last rank fails, after a gradient has built up. The next update must be as if nothing had happened."""
    backend, learner = start(folder, **settings | {"max_tokens_per_microbatch": 1, "steps": 1})
    model = reference.load(folder)
    episodes = given_episodes(model, [4, 4])
    last_rank = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1

    def failing(mistake, call=2):
        calls = iter(range(1, 100))
        return lambda logprobs: mistake(logprobs) if next(calls) == call and last_rank else -logprobs

    for mistake, message in (
        (lambda logprobs: 1 / 0, r"(?s)post_training_suite\.py.*1 / 0.*ZeroDivisionError"),
        (lambda logprobs: logprobs.mean(), r"returned shape \(\)"),
        (lambda logprobs: None, "returned NoneType"),
        (lambda logprobs: logprobs.detach().numpy(), "no gradient"),
        (lambda logprobs: logprobs.exp().mul_(2), "cannot be differentiated"),
    ):
        with pytest.raises(StepRefused, match=message):
            train_on(learner, episodes, loss=failing(mistake))
    for options, message in (
        ({"advantages": [np.ones(99)] * 8}, r"entry 0 has shape \(99,\), but its episode has 2 trained tokens"),
        ({"advantages": [1.0] * 7}, "7 entries for 8 episodes"),
        ({"advantages": [1.0] * 7 + [None]}, "entry 7 is missing or not finite"),
        ({"advantages": [1.0] * 8, "loss": "cross_entropy"}, "would be ignored"),
        ({"loss": "missing.py:loss" if last_rank else "cross_entropy"}, "there is no file"),
        ({"loss": lambda logprobs, teacher_logprobs: logprobs}, r"Set teacher\.name"),
    ):
        with pytest.raises(StepRefused, match=message):
            train_on(learner, episodes, **options)

    passes = iter(range(100))

    def interrupt_the_third_pass():
        if next(passes) == 2:
            raise Interrupted

    backend.before_pass = interrupt_the_third_pass
    with pytest.raises(Interrupted):
        train_on(learner, episodes, loss="cross_entropy")
    for step in (1, 2):  # the second is past train.steps
        metrics = train_on(learner, episodes, step, loss="cross_entropy").metrics
        assert_same_update(backend, metrics, model, -torch.cat([trained_logprobs(model, e) for e in episodes]).mean())

    _, learner = start(folder, algorithm={"epochs": 2}, **settings | {"max_tokens_per_microbatch": 4096})
    with pytest.raises(BatonError, match=r"(?s)already changed the weights.*ZeroDivisionError") as failure:
        train_on(learner, episodes, loss=failing(lambda logprobs: 1 / 0))
    assert not isinstance(failure.value, StepRefused)


def save_adapter(folder, target):
    """A PEFT adapter that changes the model, as peft itself saves it."""
    import peft

    torch.manual_seed(1)
    settings = peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(reference.load(folder).float(), settings).save_pretrained(target)
    return {"rank": 3, "alpha": 6, "targets": ["q_proj", "down_proj"], "adapter": str(target)}


def check_starting_adapter(folder, lora, **settings):
    """Training goes on from the adapter, which is also the reference. Returns the backend and peft's model."""
    import peft

    backend, learner = start(folder, lora=lora, algorithm={"kl_coef": 0.5}, **settings)
    model, frozen = (
        peft.PeftModel.from_pretrained(reference.load(folder), lora["adapter"], is_trainable=trains).double()
        for trains in (True, False)
    )
    for step in (1, 2, 3):
        episodes = make_episodes(model, REWARDS, LENGTHS, seed=step, version=step - 1)
        metrics = train_on(learner, episodes, step).metrics
        _, norm = reference.sgd_step(model, episodes, LR, kl=0.5, start=frozen)
        assert math.isclose(metrics["grad_norm"], norm, rel_tol=1e-3)
        assert metrics["kl"] < 1e-9 if step == 1 else metrics["kl"] > 1e-4
    assert reference.largest_difference(weights_of(backend), model.merge_and_unload().state_dict()) < 1e-5
    return backend


def check_everything(folder, other_folder, lora, **settings):
    settings = {"lr": LR, "max_tokens_per_microbatch": 30} | settings
    check_sft(folder, **settings)
    check_distillation(folder, other_folder, **settings)
    check_dpo(folder, **settings)
    check_own_advantages(folder, **settings)
    check_unused_episodes(folder, **settings)
    check_frozen_models(folder, other_folder, **settings)
    check_refusals(folder, **settings)
    if lora:
        check_starting_adapter(folder, lora, **settings)
