"""A reward model in its own actor, in a whole run."""

import json
from pathlib import Path

import pytest
import reference
import tiny
import torch
import transformers
from harness import settings

import baton
from baton.config.load import load_config
from baton.controller.preflight.inputs import Problems, check_inputs
from baton.rewards.classifier import Classifier
from baton.rewards.model import RewardModel


def save_classifier(folder, family="llama", template="RATE " + tiny.TEMPLATE, **changes):
    words = tiny.tokenizer(template)
    config = transformers.AutoConfig.for_model(
        family,
        **tiny.FAMILIES["llama"] | {"vocab_size": len(words), "num_labels": 1, "initializer_range": 0.1} | changes,
    )
    torch.manual_seed(1)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model, words


@pytest.mark.parametrize(("family", "pad"), [("llama", None), ("llama", 0), ("bert", 0)])
def test_batching_does_not_change_a_score(tmp_path, family, pad):
    model, _ = save_classifier(tmp_path, family, None, pad_token_id=pad, num_labels=2)
    declared = RewardModel(str(tmp_path), label=1, max_tokens=8, batch_tokens=16)
    classifier = Classifier(declared, torch.device("cpu"), torch.float32)
    sequences = [[9, 8, 1], [7, 6, 5, 4, 3, 0], [5], [4, 2]]
    alone = [model(torch.tensor([ids])).logits[0, 1].item() for ids in sequences]
    assert classifier.score(sequences) == pytest.approx(alone, abs=1e-5)
    assert list(classifier.batches(sequences)) == [[1, 0], [3, 2]]
    assert classifier.encode([{"content": "1234567890"}]) == classifier.encode([{"content": "34567890"}])


def test_the_checks_need_no_weights_and_refuse_a_model_that_cannot_score(tmp_path, model_folder):
    save_classifier(tmp_path / "two", num_labels=2)
    (tmp_path / "two/model.safetensors").write_bytes(b"")
    models = [{"model": str(tmp_path / "two"), "label": 1}, {"model": str(tmp_path / "two")}, {"model": model_folder()}]
    rewards = [{"fn": "reward_model", "args": args} for args in [*models, {"model": str(tmp_path / "none")}]]
    check_inputs(load_config(settings(tmp_path, model_folder(), rewards=rewards)), problems := Problems())
    assert [problem.partition(":")[0] for problem in problems] == [
        "rewards.1.args.label",
        "rewards.2.args.model",
        "rewards.3.args.model",
    ]


@pytest.mark.usefixtures("ray_cluster")
def test_a_reward_model_serves_two_replicas_and_is_replaced_when_it_dies(tmp_path, model_folder):
    model, words = save_classifier(tmp_path / "rm")
    logs = tmp_path / "run/logs"

    def saboteur(completions, trainer_state, log_metric):
        """After step 1's scores are in, kills the run's own reward actor, whose log is named after its process."""
        import os

        log_metric("size", len(completions))
        if len(found := list(logs.glob("reward-0-*.log"))) == 1 and trainer_state.global_step == 1:
            os.kill(int(found[0].stem.rpartition("-")[2]), 9)
        return [0] * len(completions)

    rewards = [{"fn": "reward_model", "args": {"model": str(tmp_path / "rm"), "dtype": "float32"}}, saboteur]
    config = settings(
        tmp_path, model_folder(), rewards=rewards, rollout={"replicas": 2}, train={"steps": 3, "prompts_per_step": 1}
    )
    Path(config["data"]["train"]).write_text(
        "".join(json.dumps({"prompt": p}) + "\n" for p in ("Hello", "What?", [1, 70, 71, 0]))
    )
    metrics = baton.train(config).metrics
    assert (metrics["extras/size"], metrics["episodes/unscored"]) == (
        4,
        0,
    )  # with an idle replica, the group stays whole
    assert len(list(logs.glob("reward-0-*.log"))) == 2
    episodes = [e for step in (1, 2, 3) for e in reference.records(f"{config['output_dir']}/episodes/{step:06d}.jsonl")]
    assert len(episodes) == 12 and episodes[-1]["sequences"][0]["token_ids"][:4] == [1, 70, 71, 0]
    for episode in episodes:
        ids = words.apply_chat_template(episode["messages"], return_tensors="pt")["input_ids"]
        assert episode["scores"]["reward_model"] == pytest.approx(model(ids).logits.item(), abs=1e-4)
