"""Whole runs of supervised training, distillation and each recipe, recomputed in float64."""

import json
import runpy

import papers
import pytest
import recompute
import reference
import torch
from harness import LR, ROOT, TASKS, settings

import baton

pytestmark = pytest.mark.usefixtures("ray_cluster")


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_sft_makes_its_passes_with_no_replica_and_measures_the_held_out_loss(model_folder, tmp_path, capsys):
    texts = [(f"What is number {i}?", "The answer is twelve" + " said the user" * i) for i in range(7)]
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in texts]
    data = {"train": write(tmp_path / "train.jsonl", rows[:5]), "eval": write(tmp_path / "eval.jsonl", rows[5:])}
    config = settings(tmp_path, model_folder(), data=data, algorithm={"name": "sft"}, rollout={"temperature": 0.5})
    del config["rewards"]
    result = baton.train(config, ["train.passes=1", "train.replicas=2"])

    model = reference.load(model_folder())

    def loss(pairs):
        return recompute.cross_entropy([recompute.reply_logprobs(model, *pair) for pair in pairs])

    held_out, losses = [loss(texts[5:]).item()], []
    for batch in (texts[:3], texts[3:5]):
        losses.append(loss(batch).item())
        papers.descend(model, loss(batch), LR)
    held_out.append(loss(texts[5:]).item())
    recompute.assert_exported(model, result.model_path)
    metrics = reference.records(tmp_path / "run/metrics.jsonl")
    assert [line["loss"] for line in metrics] == pytest.approx(losses, rel=1e-5)
    assert [line["eval/loss"] for line in reference.records(tmp_path / "run/eval.jsonl")] == pytest.approx(
        held_out, rel=1e-5
    )
    assert "reward/mean" not in metrics[0]
    assert {log.name.split("-")[0] for log in (tmp_path / "run/logs").iterdir()} == {"train"}
    assert "Warning" not in capsys.readouterr().out

    baton.train(config, ["train.passes=1.8"])  # 9 draws, which undisturbed would have been three steps
    assert [[e["row"] for e in recompute.episodes(tmp_path / "run", step)] for step in (3, 4)] == [[0, 1, 2], [3]]


def test_distillation_needs_no_reward_and_measures_the_held_out_kl(model_folder, tmp_path, capsys):
    held_out = write(tmp_path / "eval.jsonl", [{"prompt": f"Hello {i}"} for i in range(8)])
    teacher_folder = model_folder("qwen3", seed=1)
    changes = {"teacher": {"name": teacher_folder}, "algorithm": {"name": "distill"}, "data": {"eval": held_out}}
    config = settings(tmp_path, model_folder(), eval={"generations": 16}, **changes)
    del config["rewards"]
    result = baton.train(config)

    model, teacher, run = reference.load(model_folder()), reference.load(teacher_folder), tmp_path / "run"
    metrics = reference.records(run / "metrics.jsonl")
    for line in metrics:
        episodes = recompute.episodes(run, line["step"])
        own, taught = (torch.cat([papers.trained_logprobs(m, e) for e in episodes]) for m in (model, teacher))
        assert line["teacher_kl"] == pytest.approx((own - taught).mean().item(), abs=1e-4)
        papers.descend(model, ((own - taught).detach() * own).mean(), LR)
    recompute.assert_exported(model, result.model_path)
    before, _ = reference.records(run / "eval.jsonl")
    assert before["eval/teacher_kl"] == pytest.approx(metrics[0]["teacher_kl"], rel=0.3)
    assert 0 < before["eval/teacher_kl/stderr"] < 0.1 * before["eval/teacher_kl"]
    assert "Warning" not in capsys.readouterr().out


def test_the_rejection_sampling_recipe_trains_on_each_groups_best(model_folder, tmp_path):
    config = settings(tmp_path, model_folder(), train={"step": f"{ROOT}/recipes/rejection_sampling.py:step"})
    result = baton.train(config)

    model = reference.load(model_folder())
    for step in (1, 2):
        episodes = recompute.episodes(tmp_path / "run", step)
        best = [max(episodes[first : first + 4], key=lambda e: e["reward"]) for first in (0, 4, 8)]
        assert [e for e in episodes if not e["dropped"]] == best
        papers.descend(model, recompute.cross_entropy([papers.trained_logprobs(model, e) for e in best]), LR)
    recompute.assert_exported(model, result.model_path)
    assert result.metrics["accepted"] == 1
    assert result.metrics["reward/mean"] == pytest.approx(sum(e["reward"] for e in episodes) / 12)


def test_the_dpo_recipe_descends_the_dpo_loss(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    overrides = [f"output_dir={tmp_path}/run", f"model.name={model_folder()}", "data.shuffle=false", "train.steps=3"]
    overrides += ["train.optimizer=sgd", f"train.lr={LR}", "train.max_grad_norm=null", "train.replicas=2"]
    tracking = settings(tmp_path, "")["mlflow"]["tracking_uri"]
    result = baton.train("yamls/dpo.yaml", [*overrides, f"mlflow.tracking_uri={tracking}"])

    model, start = reference.load(model_folder()), reference.load(model_folder())
    rows = reference.records("examples/sums/preferences.jsonl")

    def log_ratio(row, name):
        now, before = (recompute.reply_logprobs(m, row["prompt"], row[name]).sum() for m in (model, start))
        return now - before.detach()

    for line, first in zip(reference.records(tmp_path / "run/metrics.jsonl"), (0, 4, 8), strict=True):
        margins = torch.stack(
            [log_ratio(row, "chosen") - log_ratio(row, "rejected") for row in rows[first : first + 4]]
        )
        loss = -torch.nn.functional.logsigmoid(0.1 * margins).mean()
        assert line["dpo/loss"] == pytest.approx(loss.item(), abs=1e-5)
        papers.descend(model, loss, LR)
    recompute.assert_exported(model, result.model_path)


def sums_task(tmp_path, model, **changes):
    files = {"train": f"{ROOT}/examples/sums/train.jsonl", "eval": f"{ROOT}/examples/sums/test.jsonl"}
    data = files | {"prompt_template": "What is {a} + {b}?", "completion_column": "answer"}
    return settings(tmp_path, model, data=data, eval={"max_rows": 2}, **changes)


def test_the_curriculum_recipe_moves_up_and_stops_early(model_folder, tmp_path):
    """The reward passes every level, and never improves."""
    train = {"step": f"{ROOT}/recipes/curriculum.py:step", "steps": 50}
    baton.train(sums_task(tmp_path, model_folder(), rewards=[lambda completion: 1.0], train=train))

    run = tmp_path / "run"
    assert [line["level"] for line in reference.records(run / "metrics.jsonl")] == [0, 1, 2, 2, 2, 2, 2, 2]
    assert [line["step"] for line in reference.records(run / "eval.jsonl")] == [0, 2, 4, 6, 8]
    saved = json.loads((run / "checkpoints/step-000008/commit.json").read_text())
    assert saved["state"] == {"level": 2, "best": 1.0, "best_step": 2}
    assert (run / "model/model.safetensors").exists()


def test_the_sft_then_rl_recipe_samples_from_the_fine_tuned_weights(model_folder, tmp_path):
    config = sums_task(tmp_path, model_folder(), rewards=[f"{TASKS}:varied"], train={"lr": 0.05})
    runpy.run_path(f"{ROOT}/recipes/sft_then_rl.py")["main"](config)

    model, run = reference.load(model_folder()), tmp_path / "run"
    rows = reference.records(config["data"]["train"])
    for first in (0, 3):
        texts = [("What is {a} + {b}?".format(**row), row["answer"]) for row in rows[first : first + 3]]
        papers.descend(model, recompute.cross_entropy([recompute.reply_logprobs(model, *t) for t in texts]), 0.05)
    for step in (3, 4, 5, 6):
        gap, _ = reference.sgd_step(model, recompute.episodes(run, step), 0.05)
        assert gap < 1e-4
    recompute.assert_exported(model, run / "model")
    assert [line["step"] for line in reference.records(run / "eval.jsonl")] == [6]
