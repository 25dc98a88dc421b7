"""Whole runs of the presets that need more of the controller than GRPO does."""

import pytest
import reference
from harness import TASKS, settings
from papers import Paper

import baton

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_dapo_replaces_flat_groups_across_a_resume_and_is_the_papers_computation(model_folder, tmp_path):
    algorithm = {"name": "dapo", "minibatches": 2}
    rewards = [f"{TASKS}:flat_on_odd_rows"]
    config = settings(tmp_path, model_folder(), algorithm=algorithm, rewards=rewards, train={"lr": 0.1})
    baton.train(config, ["train.steps=1"])
    result = baton.train(config, ["train.steps=3"])
    paper, drawn = Paper("dapo", reference.load(model_folder()), 0.1, limit=12, minibatches=2), []
    for line in reference.records(tmp_path / "run/metrics.jsonl"):
        episodes = reference.records(tmp_path / f"run/episodes/{line['step']:06d}.jsonl")
        groups = episodes[::4]
        drawn += [episode["row"] for episode in groups]
        assert [e["dropped"] == "flat" for e in groups] == [e["row"] % 2 == 1 for e in groups]
        assert sum(e["dropped"] is None for e in groups) == 3 == len(groups) - line["groups/dropped"]
        assert paper.step(episodes) == pytest.approx([line["loss"], line["grad_norm"]], rel=1e-3, abs=1e-5)
    assert drawn == [draw % 7 for draw in range(len(drawn))]
    assert reference.largest_difference(reference.load(result.model_path).state_dict(), paper.model.state_dict()) < 1e-4
    with pytest.raises(baton.ConfigError) as refusal:
        baton.train(config, ["train.steps=4", "algorithm.name=ppo", "lora.rank=2"])
    assert [problem.split(":")[0] for problem in refusal.value.problems] == ["algorithm.advantage", "lora"]


def test_ppo_with_lora_finishes_early_at_its_kl_limit_and_exports_both_forms(model_folder, tmp_path):
    import peft

    algorithm = {"name": "ppo", "kl_estimator": "k3", "kl_stop": 0.01, "value_lr": 0.01}
    config = settings(tmp_path, model_folder(), algorithm=algorithm, lora={"rank": 4}, train={"steps": 50, "lr": 0.02})
    config["data"]["eval"] = config["data"]["train"]
    with pytest.raises(baton.ConfigError, match=r"lora\.targets: .* 'q_prj'\. Did you mean 'q_proj'"):
        baton.train(config, ["lora.targets=[q_prj]"])
    assert not (tmp_path / "run").exists()  # so no worker had started
    result = baton.train(config, ["rollout.generations_per_prompt=1"])
    lines = reference.records(tmp_path / "run/metrics.jsonl")
    assert [line["kl"] >= 0.01 for line in lines] == [False] * (len(lines) - 1) + [True]
    assert max(line["logprob_error/max"] for line in lines) < 1e-4
    assert [line["step"] for line in reference.records(tmp_path / "run/eval.jsonl")] == [0, len(lines)]
    assert (tmp_path / f"run/checkpoints/step-{len(lines):06d}/commit.json").exists()
    adapted = peft.PeftModel.from_pretrained(reference.load(model_folder()), result.model_path / "adapter")
    merged = reference.load(result.model_path).state_dict()
    assert reference.largest_difference(adapted.merge_and_unload().state_dict(), merged) < 1e-6
    assert reference.largest_difference(reference.load(model_folder()).state_dict(), merged) > 1e-3
