"""One whole run on real Ray actors and a real MLflow store, seen from every side. `make test` includes it."""

import asyncio
import json
from pathlib import Path

import pytest
import reference
import tiny
from harness import LR, TASKS, episodes_of, mlflow_run, settings

import baton
from baton.config.load import load_config

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture(scope="module")
def first_run(ray_cluster, model_folder, tmp_path_factory):
    """From inside a running event loop, as in a notebook, with awkward reward names and a secret."""
    folder = tmp_path_factory.mktemp("first")
    rewards = [
        {"fn": f"{TASKS}:varied", "name": "pass@1"},
        {"fn": f"{TASKS}:hidden_answer", "name": "f(x)", "weight": 0.5},
        {"fn": lambda completion, scale: len(completion) * scale, "args": {"scale": 0.01}},
        f"{TASKS}:from_variables",
    ]
    env = {"FROM_CONFIG": 2, "SERVICE_API_KEY": "hunter2-hunter2", "RANKER_URL": "${env:NOT_FORWARDED}"}
    config = settings(folder, model_folder(), rewards=rewards, env=env, rollout={"temperature": 0.6})
    config["data"]["eval"] = config["data"]["train"]

    async def notebook_cell():
        return baton.train(config)

    with pytest.MonkeyPatch.context() as patch:  # Ray is already running, so it cannot have inherited these
        patch.setenv("BATON_FROM_DRIVER", "10")
        patch.setenv("NOT_FORWARDED", "http://host/hunter2")
        yield config, asyncio.run(notebook_cell())


def test_the_run_is_the_reference_computation(first_run, model_folder):
    config, result = first_run
    reference.check_run(config["output_dir"], model_folder(), LR, temperature=0.6)
    assert result.model_path == Path(config["output_dir"], "model")
    assert {"reward/mean", "loss", "grad_norm", "time/step", "eval/reward/mean"} <= result.metrics.keys()
    assert (result.metrics["step"], result.metrics["staleness/max"]) == (2, 0)


def test_a_group_is_one_draw_of_one_row_even_where_rows_read_the_same(first_run):
    episodes = episodes_of(first_run[0], 2)
    assert [(e["step"], e["row"], e["group"], e["index"]) for e in episodes] == [
        (2, 3 + g, g, i) for g in range(3) for i in range(4)
    ]
    twins = episodes_of(first_run[0])[:8]
    assert [episode["scores"]["f(x)"] for episode in twins] == [0] * 4 + [1] * 4
    assert len({episode["text"] for episode in twins}) == 8


def test_episodes_hold_the_sampled_tokens_and_nothing_else(first_run):
    words, stops = tiny.tokenizer(), {0, *range(150, 174)}
    episodes = episodes_of(first_run[0]) + episodes_of(first_run[0], 2)
    for episode in episodes:
        (sequence,) = episode["sequences"]
        assert len({len(column) for column in sequence.values()}) == 1
        sampled = [token for token, mask in zip(sequence["token_ids"], sequence["loss_mask"]) if mask]
        prompt = words.apply_chat_template(episode["messages"][:1], add_generation_prompt=True, return_dict=False)
        assert sequence["token_ids"] == prompt + sampled
        assert (sampled[-1] in stops) == (episode["finish_reason"] == "stop")
        assert set(sequence["versions"][len(prompt) :]) == {episode["step"] - 1}
        assert episode["reward"] == pytest.approx(sum(episode["scores"].values()) - episode["scores"]["f(x)"] / 2)
    assert {episode["finish_reason"] for episode in episodes} == {"stop", "length"}


def test_listed_variables_reach_the_workers_and_others_do_not(first_run):
    assert episodes_of(first_run[0])[0]["scores"]["from_variables"] == 12


def test_mlflow_has_the_params_every_metric_the_samples_and_the_status(first_run):
    config, _ = first_run
    client, run = mlflow_run(config)
    assert (run.info.status, run.data.params["train.lr"]) == ("FINISHED", str(LR))
    lines = reference.records(f"{config['output_dir']}/metrics.jsonl")
    for name in lines[0].keys() - {"scores/pass@1", "scores/f(x)"}:
        history = client.get_metric_history(run.info.run_id, name)
        assert sorted((m.step, m.value) for m in history if m.step)[-1] == (2, lines[1][name])
    assert [m.value for m in client.get_metric_history(run.info.run_id, "loss")] == [line["loss"] for line in lines]
    assert sum(name.startswith("scores/") for name in run.data.metrics) == 4
    table = json.loads(Path(client.download_artifacts(run.info.run_id, "episodes.json")).read_text())
    assert table["data"][0][table["columns"].index("text")] == episodes_of(config)[0]["text"]


def test_a_secret_reaches_no_file_and_the_saved_config_loads_again(first_run, monkeypatch):
    import ray

    folder = Path(first_run[0]["output_dir"])
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    for file in [*folder.rglob("*"), folder.parent.parent / "mlflow.db", *logs.rglob("*")]:
        assert file.is_dir() or b"hunter2" not in file.read_bytes(), file
    monkeypatch.setenv("SERVICE_API_KEY", "hunter2-hunter2")
    assert load_config(folder / "config.yaml").env == load_config(first_run[0]).env


def test_a_finished_run_is_left_as_it_is_and_a_changed_one_is_refused(first_run, model_folder, tmp_path, capsys):
    config, result = first_run
    written = (result.model_path / "model.safetensors").stat().st_mtime_ns
    assert baton.train(config, ["train.lr=0.1", "rewards.0.weight=2"]).metrics == pytest.approx(
        result.metrics, nan_ok=True
    )
    assert "the changes to rewards.0.weight, train.lr had no effect" in capsys.readouterr().out
    assert (result.model_path / "model.safetensors").stat().st_mtime_ns == written
    (tmp_path / "short.jsonl").write_text('{"prompt": "Hello", "answer": 1}\n')
    with pytest.raises(baton.ConfigError) as refusal:
        baton.train(
            config, [f"data.train={tmp_path}/short.jsonl", f"model.name={model_folder(seed=1)}", "train.steps=3"]
        )
    assert [problem.split(":")[0] for problem in refusal.value.problems] == ["data.train", "model.name"]


def test_two_replicas_a_side_and_tiny_microbatches_give_the_same_episodes_and_weights(first_run, tmp_path):
    config, result = first_run
    layout = ["rollout.replicas=2", "train.replicas=2", "train.max_tokens_per_microbatch=30", "data.eval=null"]
    other = baton.train(config, [f"output_dir={tmp_path}/run", *layout])
    for step in (1, 2):
        ours, theirs = episodes_of(config, step), episodes_of({"output_dir": tmp_path / "run"}, step)
        assert [e["sequences"][0]["token_ids"] for e in ours] == [e["sequences"][0]["token_ids"] for e in theirs]
    weights = (reference.load(run.model_path).state_dict() for run in (result, other))
    assert reference.largest_difference(*weights) < 1e-5
