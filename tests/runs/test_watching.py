"""Evaluation, the report and traces, from a real run and in a real MLflow store."""

import json
import signal
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import reference
from harness import mlflow_run, settings

import baton
from baton import cli
from baton.config.load import load_config
from baton.controller.outputs.console import Console
from baton.controller.outputs.recorder import Recorder
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.outputs.run_lock import exclusive
from baton.controller.outputs.traces import sampled_traces
from baton.types import Batch, Episode, StepResult, Stored, TokenSequence, Transcript

GAME = """
class Game:
    def step(self, reply):
        return f"That was {len(reply)} long.", len(reply) % 7 / 7, False
"""


@pytest.fixture(scope="module")
def run(ray_cluster, model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    (folder / "game.py").write_text(GAME)
    rollout = {"environment": f"{folder}/game.py:Game", "max_turns": 2}
    config = settings(folder, model_folder(), rewards=[], rollout=rollout, eval={"every": 1, "generations": 3})
    config["data"]["eval"] = config["data"]["train"]
    baton.train(config)
    return config


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(config, *arguments):
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        return cli.main(["eval", str(tmp_path / "config.yaml"), *arguments])

    return call


def traces_of(config):
    client, run = mlflow_run(config)
    return client.search_traces(locations=[run.info.experiment_id], run_id=run.info.run_id)


def test_mlflow_has_pass_at_k_and_the_report(run, tmp_path):
    client, logged = mlflow_run(run)
    records = reference.records(f"{run['output_dir']}/eval.jsonl")
    history = client.get_metric_history(logged.info.run_id, "eval/pass_at_3/mean")
    assert sorted((m.step, m.value) for m in history) == [
        (step, records[step]["eval/pass_at_3/mean"]) for step in range(3)
    ]
    page = Path(client.download_artifacts(logged.info.run_id, "report.html", str(tmp_path))).read_text()
    assert page == Path(run["output_dir"], "report.html").read_text()
    for part in (">finished</span></h1>", "Held-out pass@3", "<mark title", "That was"):
        assert part in page


def test_each_steps_best_and_worst_episodes_are_traces_of_the_run(run):
    traces = traces_of(run)
    for step in (1, 2):
        episodes = reference.records(f"{run['output_dir']}/episodes/{step:06d}.jsonl")
        rewards = []
        for trace in (trace for trace in traces if trace.info.tags["step"] == str(step)):
            episode = episodes[4 * int(trace.info.tags["group"]) + int(trace.info.tags["index"])]
            root, first, observation, second = trace.data.spans
            assert [span.name for span in trace.data.spans[1:]] == ["turn 1", "observation", "turn 2"]
            assert {span.parent_id for span in trace.data.spans[1:]} == {root.span_id}
            assert first.outputs["choices"][0]["message"] == episode["messages"][1]
            assert observation.outputs == episode["messages"][2]["content"]
            assert second.outputs["choices"][0]["message"]["content"] == episode["text"]
            assessed = {assessment.name: assessment.value for assessment in trace.info.assessments}
            assert root.outputs["reward"] == assessed["reward"] == assessed["scores/environment"] == episode["reward"]
            rewards.append(episode["reward"])
        assert sorted(rewards) == [pick(episode["reward"] for episode in episodes) for pick in (min, max)]


def test_eval_of_the_trained_model_repeats_the_runs_last_figures_and_leaves_the_run_alone(run, command, capsys):
    folder = Path(run["output_dir"])

    def files():
        return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}

    before = files()
    with exclusive(folder):  # as a run in progress holds it
        assert command(run, "--trained", "rollout.max_concurrent_episodes=64") == 0
    (saved,) = (folder / "evals").iterdir()
    assert {path: data for path, data in files().items() if saved not in path.parents} == before
    first, *_, last = reference.records(folder / "eval.jsonl")
    del last["step"]
    result = json.loads((saved / "result.json").read_text())
    assert result == {"model": str(folder / "model"), "data": run["data"]["eval"], "rows": 7} | last
    assert result["eval/reward/mean"] != first["eval/reward/mean"]
    episodes = reference.records(saved / "episodes.jsonl")
    assert [(e["row"], e["index"]) for e in episodes] == [(row, i) for row in range(7) for i in range(3)]
    assert np.mean([episode["reward"] >= 1 - 1e-9 for episode in episodes]) == pytest.approx(
        result["eval/pass_at_1/mean"]
    )
    output = capsys.readouterr().out
    assert f"Held-out reward of {folder / 'model'}: {result['eval/reward/mean']:.3f}" in output
    assert f"pass@3: {result['eval/pass_at_3/mean']:.3f}" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "data.eval: there are no held-out rows"),
        (["--trained"], "holds no finished run"),
        (["data.eval=./missing.jsonl"], "missing.jsonl"),
    ],
)
def test_eval_refuses_mistakes_before_it_writes_anything(model_folder, tmp_path, command, capsys, arguments, message):
    assert command(settings(tmp_path, model_folder()), *arguments) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.fixture
def recording(tmp_path):
    tree = settings(tmp_path, "unused")
    folder = RunFolder(config := load_config(tree))
    folder.path.mkdir()
    folder.begin({}, False, None)
    recorder = Recorder(config, folder, Console(), SimpleNamespace(tokenizer=None))
    recorder.tracker.check()
    return tree, recorder


@pytest.mark.parametrize(
    ("method", "errors"),
    [("start_trace", [ConnectionError("Connection refused")]), ("log_spans", [NotImplementedError()] * 2)],
    ids=["away for a moment", "keeps spans as artifacts"],
)
def test_tool_calls_and_rewritten_histories_become_spans_whatever_is_slow_or_lost(
    recording, monkeypatch, method, errors
):
    from mlflow.tracing.client import TracingClient

    def troubled(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    (config, recorder), real = recording, getattr(TracingClient, method)
    monkeypatch.setattr(TracingClient, method, troubled)
    monkeypatch.setattr("baton.controller.outputs.loggers.delivery._RETRY_SECONDS", 0)
    calls = [{"id": name, "function": {"name": name, "arguments": {"x": x}}} for x, name in enumerate(["add", "halve"])]
    shots = [{"role": "user", "content": "Example"}, {"role": "assistant", "content": "not a turn"}]
    ask, answer = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "Done"}
    results = [
        {"role": "tool", "tool_call_id": "add", "content": "1"},
        {"role": "tool", "tool_call_id": "halve", "content": "2" * 50_000},
    ]
    tools = Transcript(
        "Done", [*shots, ask, {"role": "assistant", "content": "", "tool_calls": calls}, *results, answer], []
    )
    sequences = [
        TokenSequence(np.array(list(ids)), np.array(mask), None, None)
        for ids, mask in [(b"qaob", [0, 1, 0, 1]), (b"sc", [0, 1])]
    ]
    episodes = [Episode(1, 0, 0, i, turns=turns) for i, turns in enumerate([2, 3, 1, 2])]
    episodes[1].error = "It broke."
    slow, lost = Future(), Future()
    lost.set_exception(OSError("the node is gone"))
    places = [(slow, 0), (slow, 1), (slow, 2), (lost, 0)]
    batch = Batch(1, episodes, [Stored(SimpleNamespace(future=lambda at=at: at), place) for at, place in places])
    for trace in sampled_traces(batch, StepResult({}, [1, None, 0, 2], [0] * 4), 8, lambda ids: bytes(ids).decode()):
        recorder.tracker.log_trace(trace.send)
    slow.set_result([tools, Transcript("c", [ask, answer], sequences), None])  # only now, so nothing waited for it
    recorder.close("FINISHED")

    assert not errors
    called, rewritten = sorted(traces_of(config), key=lambda trace: trace.info.tags["index"])
    assert [span.name for span in called.data.spans[1:]] == ["turn 1", "add", "halve", "turn 2"]
    add, halve = called.search_spans(span_type="TOOL")
    assert (add.inputs, add.outputs, halve.inputs) == ({"x": 0}, "1", {"x": 1})
    assert len(halve.outputs) < 9000
    assert [
        span.outputs["choices"][0]["message"]["content"] for span in rewritten.search_spans(span_type="CHAT_MODEL")
    ] == ["a", "b", "c"]
    assert (rewritten.info.state, rewritten.data.spans[0].status.description) == ("ERROR", "It broke.")


def test_a_report_that_cannot_be_written_is_only_a_warning(recording, capsys):
    config, recorder = recording
    recorder.folder.append("metrics.jsonl", {"step": 1, "loss": 1.0})
    (recorder.folder.path / "report.html").mkdir()
    assert recorder.close("FINISHED") is None
    assert "Warning: the report could not be written" in capsys.readouterr().out
    assert mlflow_run(config)[1].info.status == "FINISHED"
