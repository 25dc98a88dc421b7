import importlib.util

import pytest
import reference
import tiny
from backend_suite import make_episodes, on_ranks, start, train_on, weights_of
from preset_suite import CASES, REWARDS, check_case, check_lora

from baton.actors.train.export import model_files
from baton.actors.train.lora import add_adapters
from baton.algorithms.parts import Algorithm
from baton.config.algorithm import PRESETS
from baton.config.schema import AlgorithmConfig, RolloutConfig
from baton.errors import BatonError, ConfigError
from baton.models.loading import load_model

needs_peft = pytest.mark.skipif(importlib.util.find_spec("peft") is None, reason="needs peft")

PARTS = """
import numpy as np

def above_median(rewards, groups):
    return np.array([reward > np.median(rewards[groups == group]) for reward, group in zip(rewards, groups)], float)

def likelihood(logprobs, advantages):
    return -advantages * logprobs

def unweighted(lengths):
    return np.ones(len(lengths))

def one_number(logprobs):
    return logprobs.mean()

def misspelt(logprob):
    return logprob

def raises(rewards):
    return 1 / 0
"""


def test_every_preset_has_a_case():
    assert PRESETS.keys() - CASES.keys() == {"sft", "distill"}  # test_post_training.py has those two


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_one_rank_makes_the_papers_updates(model_folder, tmp_path, case, device):
    check_case(case, model_folder(), device, 4096, tmp_path)


def every_case(folder, scratch):
    for case in CASES:
        check_case(case, folder, "cpu", 30, scratch)
    if importlib.util.find_spec("peft"):
        check_lora(folder, "cpu", scratch)


@pytest.mark.slow
def test_two_sharded_ranks_with_small_microbatches_make_the_same(model_folder):
    on_ranks(2, every_case, model_folder("qwen3", intermediate_size=96))  # its ratios pass each clip, as they must


@needs_peft
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_lora_trains_as_peft_does_and_exports_the_adapter_and_the_merged_model(model_folder, tmp_path, family):
    import peft

    backend = check_lora(model_folder(family), "cpu", tmp_path, activation_checkpointing=family == "llama")
    (tmp_path / "model/adapter").mkdir(parents=True)
    for name, data in model_files(backend, leader=True):
        (tmp_path / "model" / name).write_bytes(data)
    adapted = peft.PeftModel.from_pretrained(reference.load(model_folder(family)), tmp_path / "model/adapter")
    for model in (reference.load(tmp_path / "model"), adapted.merge_and_unload()):
        assert reference.largest_difference(model.state_dict(), weights_of(backend)) < 1e-6


@needs_peft
def test_adapters_start_the_same_whatever_dtype_the_model_is_loaded_in(model_folder):
    config, drawn = tiny.config(model_folder(), lora={"rank": 4}), []
    for dtype in ("float32", "bfloat16"):
        add_adapters(model := load_model(config.model, dtype), config.lora, config.model, config.seed)
        drawn.append({name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad})
    assert reference.largest_difference(*drawn) == 0


def bfloat16_ppo_with_lora(folder, scratch):
    options = {
        "algorithm": {"name": "ppo", "kl_coef": 1e-3, "lam": 1, "epochs": 2, "value_lr": 0.003},
        "lora": {"rank": 4},
    }
    _, learner = start(folder, "cpu", "bfloat16", optimizer="adamw", lr=1e-3, **options)
    episodes = make_episodes(reference.load(folder), REWARDS)
    return [train_on(learner, episodes, step).metrics for step in range(1, 21)]


@needs_peft
@pytest.mark.slow
def test_a_value_model_learns_with_lora_in_bfloat16(model_folder):
    ((first, *_, last),) = on_ranks(1, bfloat16_ppo_with_lora, model_folder())
    assert first["kl"] == first["value/explained_variance"] == 0
    assert last["kl"] != 0
    assert last["value/explained_variance"] > 0.3


def test_no_other_model_is_loaded_unless_it_is_needed(model_folder, monkeypatch):
    from baton.actors.train.parallel import sharding

    def models(name, lora=None, **more):
        loads.clear()
        teacher = {"name": model_folder()} if name == "distill" else {}
        start(model_folder(), algorithm={"name": name} | more, lora=lora, teacher=teacher)
        return len(loads)

    loads, load = [], sharding.load_model
    monkeypatch.setattr(sharding, "load_model", lambda *given: loads.append(1) or load(*given))
    assert {name: models(name) for name in PRESETS} == dict.fromkeys(PRESETS, 1) | {"ppo": 2, "distill": 2}
    assert (models("grpo", kl_coef=0.1), models("grpo", kl_stop=1), models("ppo", kl_coef=0.1)) == (2, 2, 3)
    assert not importlib.util.find_spec("peft") or models("grpo", {"rank": 2}, kl_coef=0.1) == 1


def test_a_step_makes_no_more_updates_once_it_has_moved_far_enough(model_folder):
    episodes, found = make_episodes(reference.load(model_folder()), REWARDS), []
    for algorithm in ({"epochs": 5, "max_step_kl": 1e-4}, {"epochs": 1}):
        backend, learner = start(model_folder(), algorithm=algorithm)
        assert train_on(learner, episodes).metrics["updates"] == 1
        found.append(weights_of(backend))
    assert reference.largest_difference(*found) == 0


def test_a_step_can_be_given_up_only_before_its_first_update(model_folder):
    backend, learner = start(model_folder(), algorithm={"name": "ppo", "minibatches": 2})
    before, seen = weights_of(backend), set()
    backend.before_pass = lambda: seen.add(
        (learner.updating, reference.largest_difference(weights_of(backend), before) > 0)
    )
    train_on(learner, make_episodes(reference.load(model_folder()), REWARDS))
    assert seen == {(False, False), (True, True)}
    assert not learner.updating


def test_a_users_own_parts_train_as_written(model_folder, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    names = {"advantage": "above_median", "loss": "likelihood", "normalizer": "unweighted"}
    parts = {part: f"{tmp_path}/parts.py:{name}" for part, name in names.items()}
    (backend, learner), model = start(model_folder(), algorithm=parts, lr=0.01), reference.load(model_folder())
    episodes = make_episodes(model, [[0.0, 3.0, 1.0, None]])
    assert train_on(learner, episodes).advantages == [0, 1, 0, 0]
    reference.logprobs(model, episodes[1]["sequences"][0]["token_ids"])[10:].sum().backward()
    expected = {name: p + 0.01 * p.grad for name, p in model.named_parameters(remove_duplicate=False)}
    assert reference.largest_difference(weights_of(backend), expected) < 1e-5


def test_a_wrong_part_is_named(model_folder, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    for part, message in (("cliped", "Did you mean 'clipped'"), (f"{tmp_path}/parts.py:misspelt", "mean 'logprobs'")):
        with pytest.raises(ConfigError, match=f"algorithm.loss: .*{message}"):
            Algorithm(AlgorithmConfig(loss=part), RolloutConfig())
    episodes = make_episodes(reference.load(model_folder()), [[0.0, 1.0]])
    for part, name, message in (("loss", "one_number", r"returned shape \(\)"), ("advantage", "raises", "1 / 0")):
        with pytest.raises(BatonError, match=f"(?s)algorithm.{part} .*{message}"):
            train_on(start(model_folder(), algorithm={part: f"{tmp_path}/parts.py:{name}"})[1], episodes)
