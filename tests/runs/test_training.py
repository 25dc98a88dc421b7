"""Whole runs on real Ray actors and a real MLflow store, each recomputed from its episode files."""

import pytest
import reference
import tiny
from harness import LR, TASKS, episodes_of, mlflow_run, settings, wait_for

import baton
from baton.controller.outputs.loggers import mlflow_logger

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.mark.parametrize(
    ("family", "rollouts", "trainers", "budget"),
    [("qwen3", 2, 1, 1), ("qwen3_moe", 1, 2, 4096), ("gpt2", 1, 1, 40), ("gemma2", 1, 1, 4096)],
)
def test_other_architectures_with_one_group_spread_over_the_replicas(
    model_folder, tmp_path, family, rollouts, trainers, budget
):
    rollout = {"replicas": rollouts, "generations_per_prompt": 8}
    train = {"replicas": trainers, "prompts_per_step": 1, "max_tokens_per_microbatch": budget}
    config = settings(
        tmp_path, model_folder(family), seed=1, rewards=[f"{TASKS}:sometimes_unscored"], rollout=rollout, train=train
    )
    baton.train(config)
    reference.check_run(config["output_dir"], model_folder(family), LR)
    assert len({tuple(e["sequences"][0]["token_ids"]) for e in episodes_of(config)}) > 6


def test_rollouts_run_ahead_by_no_more_than_the_bound(model_folder, tmp_path):
    config = settings(
        tmp_path,
        model_folder(),
        algorithm={"max_staleness": 2},
        rollout={"top_p": 0.9},
        train={"steps": 6},
        rewards=[f"{TASKS}:place_in_group"],
    )
    baton.train(config)
    assert [episode["reward"] for episode in episodes_of(config)] == [0, 0.25, 0.5, 0.75] * 3
    reference.check_run(config["output_dir"], model_folder(), LR, on_policy=False)
    lines = reference.records(tmp_path / "run/metrics.jsonl")
    for line in lines:
        sequences = [episode["sequences"][0] for episode in episodes_of(config, line["step"])]
        versions = [version for s in sequences for version, mask in zip(s["versions"], s["loss_mask"]) if mask]
        assert line["staleness/max"] == line["step"] - 1 - min(versions) <= 2
        sizes = reference.kept_sizes(episodes_of(config, line["step"]))
        assert line["kept/mean"] == pytest.approx(sum(sizes) / len(sizes))
    assert max(line["staleness/max"] for line in lines) == 2
    assert max(line["logprob_error/stale_max"] for line in lines) > 0.01


def test_a_run_of_reward_errors_stops_with_the_users_traceback_and_the_status_failed(model_folder, tmp_path):
    config = settings(
        tmp_path, model_folder(), rewards=[f"{TASKS}:fails_in_training"], train={"steps": 50, "prompts_per_step": 1}
    )
    with pytest.raises(baton.BatonError, match=r"(?s)4 episodes in a row.*tasks.py.*the user's own mistake"):
        baton.train(config, ["rollout.max_errors_in_a_row=4"])
    assert mlflow_run(config)[1].info.status == "FAILED"
    assert reference.records(tmp_path / "run/metrics.jsonl")[0]["episodes/errors"] == 4


def test_a_request_that_the_cluster_cannot_meet_fails_and_says_what_exists(model_folder, tmp_path):
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group

    cpus, config = int(ray.cluster_resources()["CPU"]), settings(tmp_path, model_folder())
    with pytest.raises(baton.ConfigError, match=f"{cpus + 1} actors x 1 CPUs are needed .* has {cpus}"):
        baton.train(config, ["cluster.cpus_per_actor=1", f"rollout.replicas={cpus}"])
    held = placement_group([{"CPU": cpus}])
    try:
        assert held.wait(30)
        with pytest.raises(baton.BatonError, match=r"could not reserve .* 1 CPUs.* 0 CPUs are free"):
            baton.train(config, ["cluster.cpus_per_actor=0.5", "cluster.join_timeout=1"])
    finally:
        remove_placement_group(held)


def test_an_environments_episodes_end_each_in_its_own_way_and_train_exactly(model_folder, tmp_path, capsys):
    rollout = {
        "environment": f"{TASKS}:Maze",
        "max_turns": 3,
        "generations_per_prompt": 16,
        "max_observation_tokens": 100,
        "top_p": 0.9,
        "top_k": 50,
    }
    (tmp_path / "crash").touch()  # the first step of the maze ends its worker process, whose episodes are replayed
    config = settings(tmp_path, model_folder(), rewards=[], rollout=rollout, env={"CRASH_ONCE": f"{tmp_path}/crash"})
    baton.train(config)
    reference.check_run(config["output_dir"], model_folder(), LR)
    (log,) = tmp_path.glob("run/logs/rollout*")
    assert log.read_text().count("An episode worker was lost") == 1
    episodes = episodes_of(config) + episodes_of(config, 2)
    assert {"exception", "long_observation", "max_turns"} < {episode["ending"] for episode in episodes}
    assert all((episode["reward"] is None) == ("the maze fell in" in (episode["error"] or "")) for episode in episodes)
    failed = sum(episode["reward"] is None for episode in episodes_of(config))
    assert f"(of 48 episodes, {failed} failed and {failed} unscored)" in capsys.readouterr().out
    assert {len(episode["sequences"]) for episode in episodes} == {1}
    assert all(0 < size < 50 for size in reference.kept_sizes(episodes))
    words = tiny.tokenizer()  # and tokenising the text again would have given other tokens
    assert any(words.encode(words.decode(ids := e["sequences"][0]["token_ids"])) != ids for e in episodes)


def test_a_replica_that_an_async_call_blocks_is_replaced_and_the_episode_is_penalised(model_folder, tmp_path, capsys):
    rollout = {"environment": f"{TASKS}:Spinning", "episode_timeout": 5, "error_reward": -1, "run_in": "threads"}
    config = settings(tmp_path, model_folder(), rewards=[], rollout=rollout, env={"SPIN": 1})
    baton.train(config)
    assert "rollout-0 is blocked: the async function `step`" in capsys.readouterr().out
    assert {episode["reward"] for episode in episodes_of(config) if episode["ending"] == "timeout"} == {-1}
    assert [episode["error"] for episode in episodes_of(config, 2)] == [None] * 12
    reference.check_run(config["output_dir"], model_folder(), LR)


@pytest.mark.parametrize(("options", "sequences"), [({}, 2), ({"enable_thinking": False}, 3)], ids=["kept", "stripped"])
def test_an_unmodified_openai_agent_trains_token_for_token(model_folder, tmp_path, trl_template, options, sequences):
    """With thinking off, Qwen3's template opens each reply with an empty reasoning block, and strips it afterwards."""
    model = model_folder(template=trl_template("qwen3"))
    rollout = {"agent": f"{TASKS}:agent", "max_turns": 3}
    config = settings(tmp_path, model, rewards=[], rollout=rollout, data={"chat_template_kwargs": options})
    baton.train(config)
    reference.check_run(config["output_dir"], model, LR)
    assert {(episode["turns"], len(episode["sequences"])) for episode in episodes_of(config)} == {(3, sequences)}


def test_a_local_mlflow_store_that_refuses_late_stops_the_run_before_it_saves(model_folder, tmp_path, monkeypatch):
    """The first step does not wait for the store. Here the store does not answer until that step is over."""

    def slowly(config):
        wait_for((tmp_path / "run/episodes/000001.jsonl").exists)
        return open_client(config)

    (tmp_path / "damaged.db").write_text("This is no database. " * 20)
    open_client = mlflow_logger.open_client
    monkeypatch.setattr(mlflow_logger, "open_client", slowly)
    mlflow = {"tracking_uri": f"sqlite:///{tmp_path}/damaged.db"}
    with pytest.raises(baton.ConfigError, match=r"mlflow\.tracking_uri: cannot log to"):
        baton.train(settings(tmp_path, model_folder(), mlflow=mlflow, checkpoint={"every": 1}))
    assert len(reference.records(tmp_path / "run/metrics.jsonl")) == 1
    assert list(tmp_path.glob("run/checkpoints/*/commit.json")) == []
