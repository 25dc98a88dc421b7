"""The tracker, on a real MLflow store."""

import shutil
from concurrent.futures import Future
from types import SimpleNamespace

import mlflow
import pytest
from mlflow.exceptions import RestException

from baton.controller.outputs import tracking
from baton.controller.outputs.loggers import delivery, mlflow_logger
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.outputs.traces import sampled_traces
from baton.types import Batch, Episode, StepResult, Stored, Transcript


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return mlflow.MlflowClient(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db")


@pytest.fixture
def track(load, client, monkeypatch):
    """track(folder) opens a tracker. Returns it, and the list that gets its warnings."""
    monkeypatch.setattr(delivery, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(tracking, "_FLUSH_SECONDS", 10)

    def start(folder):
        folder.mkdir(exist_ok=True)
        config, said = load("", f"output_dir={folder}", f"mlflow.tracking_uri={client.tracking_uri}"), []
        tracker = tracking.Tracker(config, RunFolder(config), said.append)
        tracker.check()
        return tracker, said

    return start


def test_a_request_that_always_fails_is_set_aside_and_holds_up_nothing(track, client, tmp_path, monkeypatch):
    def refuse(*_):
        raise RestException({"error_code": "INTERNAL_ERROR", "message": "the artifact store is full"})

    monkeypatch.setattr(mlflow.MlflowClient, "log_table", refuse)
    tracker, said = track(tmp_path / "run")
    tracker.log_samples({"text": ["Hi"]})
    tracker.log_metrics({"step": 1, "loss": 0.5})
    tracker.close("FINISHED")
    run = client.get_run(tracker.run_id)
    assert (run.data.metrics.get("loss"), run.info.status) == (0.5, "FINISHED")
    assert len(said) == 1 and "the artifact store is full" in said[0]


def test_catching_up_sends_each_missing_line_once_whatever_its_metrics(track, client, tmp_path):
    tracker, _ = track(tmp_path / "run")
    folder = RunFolder(tracker._config)
    for step in (1, 2):
        lines = {
            "metrics.jsonl": {"step": step, "loss": 1 / step, "wins@3": step, "reward/mean": None},
            "eval.jsonl": {"step": step, "eval/loss": 2 / step},
        }
        for name, line in lines.items():
            folder.append(name, line)
            if step == 1:
                tracker.log_metrics(line)
    tracker.catch_up()
    tracker.catch_up()
    tracker.close("FINISHED")
    for name in ("loss", "eval/loss", mlflow_logger.legal_name("wins@3")):
        assert sorted(metric.step for metric in client.get_metric_history(tracker.run_id, name)) == [1, 2]


def test_a_given_episode_is_traced_in_the_runs_store_and_not_in_the_programs(track, client, tmp_path):
    programs_uri = mlflow.get_tracking_uri()
    tracker, said = track(tmp_path / "run")
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2]
    bundle = Future()
    bundle.set_result([Transcript("Hi", messages, [])])
    batch = Batch(1, [Episode(1, None, 3, 0, turns=2)], [Stored(SimpleNamespace(future=lambda: bundle), 0)])
    for trace in sampled_traces(batch, StepResult({}, [None], [0.0]), 2, str):
        tracker.log_trace(trace.send)
    tracker.close("FINISHED")
    experiment = client.get_run(tracker.run_id).info.experiment_id
    (trace,) = client.search_traces(locations=[experiment], run_id=tracker.run_id)
    assert [span.name for span in trace.data.spans] == ["step 1, group 3", "turn 1", "observation", "turn 2"]
    assert (said, "row" in trace.info.tags, mlflow.get_tracking_uri()) == ([], False, programs_uri)


def test_a_copy_of_a_folder_gets_a_run_of_its_own_and_a_moved_one_keeps_its_run(track, tmp_path):
    def run_of(name):
        tracker, _ = track(tmp_path / name)
        tracker.close("FINISHED")
        return tracker.run_id

    original = run_of("a")
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    assert original != run_of("copy") == run_of("copy")
    (tmp_path / "a").rename(tmp_path / "moved")
    assert run_of("moved") == original


def test_the_closing_line_names_the_experiment_of_the_platforms_run(track, client, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", client.create_run(client.create_experiment("the job's")).info.run_id)
    tracker, _ = track(tmp_path / "run")
    tracker.close("FINISHED")
    monkeypatch.setattr(mlflow_logger, "tracking_uri", lambda _: "databricks")
    assert "in the experiment 'the job's'" in tracker.how_to_open()
