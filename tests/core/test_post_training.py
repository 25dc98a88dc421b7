import importlib.util

import numpy as np
import papers
import post_training_suite as suite
import pytest
import reference
import tiny
import torch
from backend_suite import as_batch, make_episodes, on_ranks, start, train_on, weights_of
from post_training_suite import LR

from baton.actors.train.export import model_files
from baton.actors.train.models import UNKNOWN_TOKEN_LOGPROB
from baton.actors.train.parallel import sharding
from baton.algorithms.parts import Loss, training_identity
from baton.errors import ConfigError

HAS_PEFT = importlib.util.find_spec("peft") is not None
needs_peft = pytest.mark.skipif(not HAS_PEFT, reason="needs peft")


@pytest.fixture
def teacher(model_folder):
    """Of another family than the policy, and with a larger embedding."""
    return model_folder("qwen3", seed=1, vocab_size=tiny.VOCABULARY + 16)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("check", ["sft", "dpo", "own_advantages", "unused_episodes", "refusals"])
def test_one_rank_makes_the_float64_update(model_folder, check, device):
    getattr(suite, f"check_{check}")(model_folder(), device=device, lr=LR)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("check", ["distillation", "frozen_models"])
def test_one_rank_makes_the_float64_update_with_a_second_model(model_folder, teacher, check, device):
    getattr(suite, f"check_{check}")(model_folder(), teacher, device=device, lr=LR)


def everything(folder, teacher, lora, scratch):
    suite.check_everything(folder, teacher, lora)
    # The way in which ranks gather a weight, with rows that do not divide evenly.
    rows = torch.arange(10.0).view(5, 2)
    mine = rows.chunk(2)[torch.distributed.get_rank()]
    assert sharding._gather_rows(mine, 5, torch.distributed.group.WORLD).equal(rows)


@pytest.mark.slow
def test_two_sharded_ranks_with_small_microbatches_make_the_same(model_folder, teacher, tmp_path):
    lora = suite.save_adapter(model_folder(), tmp_path) if HAS_PEFT else None
    on_ranks(2, everything, model_folder(), teacher, lora)


def test_a_teacher_that_cannot_read_packed_sequences_gets_them_one_at_a_time(model_folder):
    suite.check_distillation(model_folder(), model_folder("bloom"), lr=LR)


def test_a_padding_id_that_the_teacher_lacks_is_very_unlikely(model_folder):
    padded = model_folder(vocab_size=tiny.VOCABULARY + 16)
    _, learner = start(padded, teacher={"name": model_folder()})
    (episode,) = make_episodes(reference.load(padded), [[None]], lengths=[5])
    expected = papers.trained_logprobs(reference.load(model_folder()), episode).detach()
    episode["sequences"][0]["token_ids"][-3] = tiny.VOCABULARY + 3
    (found,) = learner.logprobs(*as_batch([episode]), "teacher", 1.0)
    np.testing.assert_allclose(found[:3], [*expected[:2], UNKNOWN_TOKEN_LOGPROB], atol=1e-4)
    assert np.isfinite(found).all()


def test_whitening_leaves_out_the_teachers_term_and_unscored_episodes(model_folder, teacher):
    episodes = make_episodes(reference.load(model_folder()), suite.REWARDS, suite.LENGTHS)

    def advantages(**algorithm):
        _, learner = start(model_folder(), algorithm=algorithm, teacher={"name": teacher})
        return np.array(train_on(learner, episodes).advantages)

    apart = advantages(name="ppo") + advantages(name="distill", advantage="group_centered", whiten=True)
    apart -= advantages(advantage="group_centered", whiten=True)
    np.testing.assert_allclose(advantages(name="ppo", teacher_coef=1.0), apart, atol=1e-5)


def test_an_rl_presets_own_loss_is_a_policy_gradient_loss_whatever_it_asks_for(model_folder):
    """So it trains only scored episodes, at the sampling temperature."""
    settings = {"algorithm": {"loss": lambda logprobs: -logprobs}, "rollout": {"temperature": 0.6}}
    backend, learner = start(model_folder(), lr=LR, **settings)
    model = reference.load(model_folder())
    episodes = make_episodes(model, [[1.0, None, 0.0]], suite.LENGTHS, temperature=0.6)
    loss = -torch.cat([papers.trained_logprobs(model, episode, 0.6) for episode in episodes[::2]]).mean()
    suite.assert_same_update(backend, train_on(learner, episodes).metrics, model, loss)


def test_a_loss_is_checked_against_its_columns():
    def check_loss(loss, columns, key):
        return Loss(loss, key, {}, columns).asks_for

    assert check_loss("cross_entropy", [], "loss") == {"logprobs"}
    assert check_loss(suite.weighted, ["weight"], "loss") == {"logprobs", "weight"}
    assert check_loss(lambda **given: 0, ["a"], "loss") == {"logprobs", "old_logprobs", "advantages", "sequences", "a"}
    for loss, columns, message in (
        ("cross_entropi", [], "Did you mean 'cross_entropy'"),
        (suite.weighted, ["weights"], "nothing supplies the parameter 'weight'. Did you mean 'weights'"),
        (suite.weighted, ["weight", "other"], "no parameter 'other'"),
        ("clipped", ["old_logprobs"], "Give the column another name"),
        (3, [], "but got 3"),
    ):
        with pytest.raises(ConfigError, match=f"the key: .*{message}"):
            check_loss(loss, columns, "the key")


def test_adamw_takes_its_betas_and_epsilon(model_folder):
    backend, learner = start(model_folder(), optimizer="adamw", lr=1e-2, betas=[0.5, 0.7], eps=1e-3)
    model = reference.load(model_folder())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.5, 0.7), 1e-3, weight_decay=0)
    episodes = suite.given_episodes(model, [3])
    for step in (1, 2):
        train_on(learner, episodes, step, loss="cross_entropy")
        optimizer.zero_grad()
        (-torch.cat([papers.trained_logprobs(model, episode) for episode in episodes]).mean()).backward()
        optimizer.step()
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5


@needs_peft
def test_all_linear_is_the_empty_list_of_targets(model_folder):
    spellings = [{"rank": 2, "targets": targets} for targets in ("all-linear", [])]
    assert reference.largest_difference(*(start(model_folder(), lora=lora)[0].trained() for lora in spellings)) == 0
    assert [training_identity(tiny.config("unused", lora=lora))["lora"] for lora in spellings] == ["(2, 32.0, [])"] * 2


@needs_peft
def test_a_starting_adapter_is_trained_on_and_exported_for_the_same_base(model_folder, tmp_path):
    import peft

    backend = suite.check_starting_adapter(model_folder(), suite.save_adapter(model_folder(), tmp_path / "a"), lr=LR)
    (tmp_path / "adapter").mkdir()
    for name, data in model_files(backend, leader=True):
        (tmp_path / name).write_bytes(data)
    exported = peft.PeftModel.from_pretrained(reference.load(model_folder()), tmp_path / "adapter")
    assert reference.largest_difference(exported.merge_and_unload().state_dict(), weights_of(backend)) < 1e-6


@needs_peft
def test_an_adapter_that_does_not_fit_is_refused(model_folder, tmp_path):
    lora = suite.save_adapter(model_folder(), tmp_path)
    for change, message in (
        ({"rank": 4}, "need other shapes"),
        ({"targets": ["q_proj"]}, "no place for .*down_proj"),
        ({"targets": []}, "lacks .*gate_proj"),
        ({"adapter": str(tmp_path / "nothing")}, r"there is no adapter_model\.safetensors"),
    ):
        with pytest.raises(ConfigError, match=f"lora.adapter: .*{message}"):
            start(model_folder(), lora=lora | change)
