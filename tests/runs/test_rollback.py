"""Runs in which one batch gives a huge gradient that nothing clips."""

import json

import logged
import pytest
import reference
from harness import episodes_of, mlflow_run, settings

import baton
from baton.commands import export
from baton.controller.checkpoints.earlier_run import EarlierRun

LR = 0.02
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
CHAT = [{"role": "user", "content": "What is the number?"}, {"role": "assistant", "content": "The answer is twelve"}]


def test_a_step_of_ones_own_goes_back_skips_the_batch_across_a_resume_and_does_so_only_so_often(
    ray_cluster, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("baton.controller.outputs.episode_files._TOKENS_PER_TASK", 1)
    changes = {"checkpoint": {"every": 5, "keep": 1, "keep_lowest": "age"}, "health": {"max_rollbacks": 1}}
    changes |= {"rollout": {"max_new_tokens": 3}, "train": {"steps": 14, "lr": LR}, "env": ONE_THREAD}
    for name, value in logged.wandb_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    config = settings(tmp_path, model_folder(), loggers=["wandb", "tensorboard"], **changes)
    run, visits = tmp_path / "run", []

    def step(session):
        visits.append(session.step)
        if visits[-2:] == [12, 11]:
            raise RuntimeError("the job ends just after the rollback")
        groups = session.sample(session.draw())
        session.log({"age": session.step})
        session.train(groups, [[300.0, -300.0, 0.0, 0.0]] * 3 if session.step in (12, 16) else None)

    with pytest.raises(baton.BatonError, match="just after the rollback"):
        baton.train(config, step=step)
    baton.train(config, step=step)
    assert visits == [*range(1, 13), 11, 11, 12, 13, 14]
    assert [{e["dropped"] for e in episodes_of(config, step)} for step in (11, 12, 13)] == [{None}, {"skipped"}, {None}]
    assert [e["row"] for e in episodes_of(config, 12)[::4]] == [draw % 7 for draw in (33, 34, 35)]
    model = reference.load(model_folder())
    for number in (*range(1, 12), 13, 14):
        reference.sgd_step(model, episodes_of(config, number), LR, 1.0)
    assert reference.largest_difference(reference.load(run / "model").state_dict(), model.state_dict()) < 1e-5
    assert sorted(folder.name for folder in (run / "checkpoints").iterdir()) == ["step-000005", "step-000014"]
    assert json.loads((run / "checkpoints/step-000014/commit.json").read_text())["skipped_steps"] == [12]
    export.run(run, tmp_path / "best", "best")
    assert json.loads((tmp_path / "best/.baton-export.json").read_text())["step"] == 5
    top = (run / "report.html").read_text().partition('class="headlines"')[0]
    assert "The gradient has spiked" in top and "Going back to the checkpoint of step 10" in top
    assert {"events/gradient_spike", "events/rollback"} <= mlflow_run(config)[1].data.metrics.keys()
    surviving = {line["step"]: line["time/step"] for line in reference.records(run / "metrics.jsonl")}
    client, tracked = mlflow_run(config)
    history = sorted(client.get_metric_history(tracked.info.run_id, "time/step"), key=lambda metric: metric.timestamp)
    assert {metric.step: metric.value for metric in history} == surviving
    assert {row["step"]: row["time/step"] for row in logged.wandb_rows(run) if "time/step" in row} == surviving
    saved_id = json.loads((run / "checkpoints/step-000014/commit.json").read_text())["run_id"]
    assert {record["run_id"] for record in logged.wandb_records(run, "run")} == {saved_id}
    board = logged.tensorboard_values(logged.tensorboard_reader(run / "tensorboard"), "time/step")
    assert board == [(number, pytest.approx(seconds)) for number, seconds in surviving.items()]

    with pytest.raises(baton.BatonError, match=r"(?s)max_rollbacks \(1\) is used up.*checkpoint of step 15"):
        baton.train(config, ["train.steps=20"], step=step)


def test_a_session_that_collapses_before_any_checkpoint_is_back_at_the_start(ray_cluster, model_folder, tmp_path):
    changes = {"rollout": {"replicas": 0}, "health": {"max_rollbacks": 1}, "train": {"lr": LR}, "env": ONE_THREAD}
    with baton.Session(settings(tmp_path, model_folder(), **changes)) as session:

        def twelve_steps():
            for scale in [1.0] * 11 + [1000.0]:
                yield session.train([session.episode(CHAT)], loss=lambda logprobs, w: -w * logprobs, w=[scale])

        first = list(twelve_steps())
        with pytest.raises(baton.RolledBack, match=r"The run collapsed.* after step 0"):
            session.draw()
        second = list(twelve_steps())
    assert [line["loss"] for line in second[:11]] == pytest.approx([line["loss"] for line in first[:11]])
    assert (second[11]["updates"], second[11]["groups/dropped"]) == (0, 1)


def test_an_evaluation_that_comes_after_its_steps_save_still_ranks_the_checkpoint(ray_cluster, model_folder, tmp_path):
    """As when a run is stopped during an evaluation, and makes it again when it resumes."""
    (held_out := tmp_path / "held-out.jsonl").write_text(json.dumps({"messages": CHAT}) + "\n")
    changes = {"rollout": {"replicas": 0}, "algorithm": {"name": "sft"}, "train": {"lr": LR}, "env": ONE_THREAD}
    changes |= {"checkpoint": {"every": 9, "keep": 1, "keep_lowest": "eval/loss"}, "rewards": []}
    config = settings(tmp_path, model_folder(), data={"train": str(held_out), "eval": str(held_out)}, **changes)
    with baton.Session(config) as session:

        def step(sign):
            session.train([session.episode(CHAT)], loss=lambda logprobs, w: -w * logprobs, w=[sign])

        step(1.0)
        session.save()
        first = session.evaluate()["eval/loss"]
        assert json.loads((tmp_path / "run/checkpoints/step-000001/commit.json").read_text())["scores"] == {
            "eval/loss": first
        }
        step(1.0)
        session.draw()  # this ends step 2, for which no save is due
        assert session.evaluate()["eval/loss"] < first
        step(-1.0)
        session.evaluate()
    assert EarlierRun(tmp_path / "run").best_step() == 2
