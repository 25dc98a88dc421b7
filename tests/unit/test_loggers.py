"""The loggers beside MLflow: what each is sent through outages, rollbacks and resumes, and their own files."""

import asyncio
import json
import shutil
import sys
import threading
from dataclasses import replace

import logged
import pytest
from harness import wait_for

from baton.config.loggers import LoggerConfig
from baton.controller.outputs import tracking
from baton.controller.outputs.loggers import delivery
from baton.controller.outputs.loggers.choosing import chosen_loggers
from baton.controller.outputs.loggers.interface import Logger, Record
from baton.controller.outputs.loggers.ledger import Ledger
from baton.controller.outputs.run_folder import RunFolder
from baton.errors import ConfigError

SECRET = "hunter2-hunter2"


class NoMlflow(Logger):
    """A store takes seconds to make. test_tracking.py has a real one."""

    title = "MLflow"

    def __init__(self, *_):
        pass

    def open(self, run, say):
        return "nowhere"

    def log_metrics(self, records):
        pass


def destination(name="Own"):
    """A logger class of a user's. It keeps what it is sent, and first calls `trouble` with each step."""

    class Own:
        runs, calls, statuses, shown = [], [], [], {}
        trouble = staticmethod(lambda step: None)

        def __init__(self, **args):
            type(self).args = args

        def open(self, run):
            self.trouble(None)
            self.runs.append(run)

        def log_metrics(self, step, metrics):
            self.trouble(step)
            self.calls.append(step)
            self.shown.setdefault(step, {}).update(metrics)
            metrics.clear()  # which the other loggers must not notice

        def rewind(self, step):
            self.calls.append(f"back to {step}")
            for later in [other for other in self.shown if other > step]:
                del self.shown[later]

        def log_status(self, status):
            self.statuses.append(status)

    Own.__name__ = name
    return Own


def raising(error, at=None):
    def trouble(step):
        if at is None or step in at:
            raise error

    return staticmethod(trouble)


class Process:
    """Does to the run folder and the tracker what the recorder does."""

    def __init__(self, config, after):
        self.folder, self.said = RunFolder(config), []
        self.folder.path.mkdir(exist_ok=True)
        self.folder.begin({}, False, None)
        self.tracker = tracking.Tracker(config, self.folder, self.said.append)
        self.rewind(after)

    def rewind(self, step):
        asyncio.run(self.folder.rewind(step))
        self.tracker.catch_up()
        return self

    def steps(self, losses, file="metrics.jsonl", name="loss"):
        for step, loss in losses.items():
            self.folder.append(file, line := {"step": step, name: loss, "undefined": float("nan")})
            self.tracker.log_metrics(line)
        return self

    def close(self, status="FINISHED", report=None):
        self.tracker.close(status, report)
        return self.said


@pytest.fixture
def start(load, tmp_path, monkeypatch):
    """start(*loggers, after=step) opens the run, as after a checkpoint of that step."""
    monkeypatch.setattr(tracking, "MlflowLogger", NoMlflow)
    monkeypatch.setattr(tracking, "_PATIENCE_ON_FAILURE", 0)
    monkeypatch.setattr(delivery, "_RETRY_SECONDS", 0.005)
    for name, value in logged.wandb_variables(tmp_path).items():
        monkeypatch.setenv(name, value)

    def begin(*loggers, after=0, folder="run"):
        entries = [each if isinstance(each, LoggerConfig) else LoggerConfig(name=each) for each in loggers]
        return Process(replace(load("", f"output_dir={tmp_path / folder}"), loggers=entries), after)

    return begin


def losses(own):
    return {step: metrics["loss"] for step, metrics in own.shown.items() if "loss" in metrics}


def test_a_hung_logger_holds_up_neither_training_nor_the_others_and_gets_the_rest_next_time(start, monkeypatch):
    hung, sound, release = destination("Hung"), destination(), threading.Event()
    hung.trouble = staticmethod(lambda step: step == 2 and release.wait(60))
    run = start(hung, sound).steps({1: 1.0, 2: 2.0, 3: 3.0})
    wait_for(lambda: sound.calls == [1, 2, 3] and hung.calls == [1], 30)
    with monkeypatch.context() as patch:
        patch.setattr(tracking, "_FLUSH_SECONDS", 0.5)
        assert "Hung has not taken everything. Run the same command again to send it the rest." in run.close()
    release.set()
    wait_for(lambda: not any(thread.name == "logger Hung" for thread in threading.enumerate()), 30)
    assert (hung.calls, hung.statuses) == ([1, 2], [])  # nothing reaches it once the run has let go of the folder
    start(hung, sound, after=3).close()
    assert losses(hung) == losses(sound) == {1: 1.0, 2: 2.0, 3: 3.0}
    assert sound.calls == [1, 2, 3]


@pytest.mark.parametrize("at", [[None], [2]], ids=["as it opens", "later"])
def test_an_outage_is_told_once_without_secrets_and_what_it_held_up_follows_in_order(start, at):
    own = destination()
    own.trouble = raising(RuntimeError(f"503 for {SECRET}"), at)
    run = start(LoggerConfig(name=own, args={"api_key": SECRET, "room": 7})).steps({1: 1.0, 2: 2.0, 3: 3.0})
    wait_for(lambda: run.said, 30)
    run.rewind(1).steps({2: -2.0})
    own.trouble = raising(None, at=[])
    assert run.close() == [
        "Own cannot be reached. Training goes on, and its metrics will follow. RuntimeError: 503 for ***"
    ]
    assert (own.calls, own.shown, own.statuses) == (
        [1, 2, 3, "back to 1", 2],
        {1: {"loss": 1.0}, 2: {"loss": -2.0}},
        ["FINISHED"],
    )
    assert own.args == {"api_key": SECRET, "room": 7}
    assert SECRET not in json.dumps(own.runs[0].config) and own.runs[0].config["loggers"][0]["args"]["room"] == 7


def test_steps_that_were_done_again_while_a_logger_was_down_or_left_out_replace_the_old_ones(start):
    down, left_out = destination("Down"), destination("LeftOut")
    start(down, left_out).steps({1: 1.0, 2: 2.0, 3: 3.0}).close("KILLED")
    down.trouble = raising(OSError("no route"))
    said = start(down, after=1).steps({2: -2.0, 3: -3.0, 4: -4.0}).close("KILLED")
    assert said[-1] == "Down is still unreachable. Run the same command again to send it the rest."
    down.trouble = raising(None, at=[])
    start(down, left_out, after=4).close()
    assert down.calls == left_out.calls == [1, 2, 3, "back to 1", 2, 3, 4]
    assert losses(down) == losses(left_out) == {1: 1.0, 2: -2.0, 3: -3.0, 4: -4.0}


def test_a_logger_added_at_a_resume_gets_the_history_and_one_that_has_it_gets_nothing_twice(start):
    first, added = destination("First"), destination("Added")
    run = start(first).steps({0: 9.0}, "eval.jsonl", "eval/loss").steps({1: 1.0, 2: float("inf")})
    run.steps({2: 8.0}, "eval.jsonl", "eval/loss").steps({3: 3.0})
    run.folder.replace_last("metrics.jsonl", {"step": 3, "loss": 3.0, "late": 1})
    run.tracker.log_metrics({"step": 3, "late": 1})
    run.close()
    sent = list(first.calls)
    start(first, added, after=3).close()
    assert first.calls == sent
    assert added.shown == {0: {"eval/loss": 9}, 1: {"loss": 1}, 2: {"eval/loss": 8}, 3: {"loss": 3, "late": 1}}
    assert len({run.id for run in first.runs + added.runs}) == 1


@pytest.mark.parametrize("error", [ValueError("a bad name"), KeyError("a bad name")])
def test_a_step_that_a_logger_refuses_holds_up_no_other_and_is_offered_again(start, error):
    own = destination()
    own.trouble = raising(error, at=[2])
    (warning,) = start(own).steps({1: 1.0, 2: 2.0, 3: 3.0}).close()
    assert "Own refused something" in warning and "a bad name" in warning
    own.trouble = raising(None, at=[])
    start(own, after=3).close()
    assert own.calls == [1, 3, 2]


def test_a_logger_that_cannot_open_stops_nothing(start):
    broken, sound = destination("Broken"), destination()
    broken.trouble = raising(TypeError("oops"))
    run = start(broken, sound).steps({1: 1.0})
    run.tracker.check()
    assert run.close() == ["Warning: Broken cannot be opened, so training goes on without it. TypeError: oops"]
    assert sound.calls == [1]


def test_a_copy_of_a_folder_is_a_new_run_with_the_history_and_a_moved_one_goes_on(start, tmp_path):
    own = destination()
    start(own).steps({1: 1.0}).close()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    start(own, after=1, folder="copy").close()
    (tmp_path / "run").rename(tmp_path / "moved")
    start(own, after=1, folder="moved").close()
    original, copy, moved = (run.id for run in own.runs)
    assert original == moved != copy
    assert own.calls == [1, 1]


def test_only_what_arrived_and_was_written_whole_counts_as_sent(tmp_path):
    old, history = Record(2, {"loss": 9.0}), [Record(step, {"loss": float(step)}) for step in (1, 2, 3)]
    ledger = Ledger(path := tmp_path / "ledger.jsonl", "there")
    ledger.add([history[0], old])
    ledger.rewind(1)
    ledger.add(history[1:])
    path.write_bytes(path.read_bytes()[:-4])
    assert Ledger(path, "there").unsent(history) == history[2:]
    behind = Ledger(path, "there", received=2)
    assert (behind.first_outdated_step(history), behind.unsent(history)) == (2, history[1:])
    assert Ledger(path, "elsewhere").unsent(history) == history


def test_tensorboard_shows_the_surviving_steps_also_after_a_failed_write(start, tmp_path, monkeypatch):
    from baton.controller.outputs.loggers import tensorboard_logger

    def half_then_whole(path, data):
        monkeypatch.setattr(tensorboard_logger, "append_file", append)
        append(path, data[: len(data) // 2])
        raise OSError("No space left on device")

    append = tensorboard_logger.append_file
    start("tensorboard").steps({1: 1.0, 2: 2.0, 3: 3.0, 4: 4.0}).rewind(2).steps({3: -3.0, 4: -4.0}).close("KILLED")
    run = start("tensorboard", after=3)
    wait_for(lambda: run.said, 30)
    monkeypatch.setattr(tensorboard_logger, "append_file", half_then_whole)
    run.steps({4: 0.5}).tracker.log_event(4, "warning", "# not a title\n<b>")
    assert "No space left" in run.close()[1]
    reader = logged.tensorboard_reader(tmp_path / "run/tensorboard")
    assert logged.tensorboard_values(reader, "loss") == [(1, 1.0), (2, 2.0), (3, -3.0), (4, 0.5)]
    assert logged.tensorboard_values(reader, "events/warning") == [(4, b"    # not a title\n    <b>")]

    start(LoggerConfig(name="tensorboard", args={"dir": str(tmp_path / "boards")}), after=4).close()
    elsewhere = logged.tensorboard_reader(tmp_path / "boards/run")
    assert logged.tensorboard_values(elsewhere, "loss") == logged.tensorboard_values(reader, "loss")


@pytest.mark.slow
def test_wandb_gets_every_step_through_an_outage_and_a_kill_and_no_secret(start, tmp_path, monkeypatch, capfd):
    from wandb.errors import CommError
    from wandb.errors.util import ProtobufErrorHandler

    failures = [CommError("timed out")]  # as wandb-core answers `wandb.init` when it cannot reach the server
    monkeypatch.setattr(ProtobufErrorHandler, "to_exception", lambda _: failures.pop() if failures else None)
    monkeypatch.setattr(sys, "argv", ["baton", f"rollout.api_key={SECRET}"])
    args = {"project": "sums", "entity": "team", "name": 2024, "tags": ["a", "b"], "mode": "offline"}
    loggers = LoggerConfig(name="wandb", args=args), LoggerConfig(name=destination(), args={"token": SECRET})
    run = start(*loggers).steps({1: 1.0, 2: 2.0, 3: 0.375})
    run.tracker.log_samples({"step": [1], "text": ["Hi"], "reward": [None]})
    wait_for(lambda: len(run.said) == 2, 20)
    print(SECRET)
    assert [line[:12] for line in run.close("KILLED")] == ["W&B cannot b", "W&B: offline"]
    folder = tmp_path / "run"
    assert [end["exit_code"] for end in logged.wandb_records(folder, "exit")] == [1]
    (file,) = (file for file in folder.glob("wandb/offline-run-*/*.wandb") if b"0.375" in file.read_bytes())
    data = file.read_bytes()
    # A kill can leave the file so, with the last step in its summary but not among its rows.
    file.write_bytes(data[: data.index(b"0.375", data.index(b"0.375") + 1)])
    (report := tmp_path / "report.html").write_text("<p>The report</p>")
    run = start(*loggers, after=3).rewind(1).steps({2: -2.0}).steps({2: 7.0}, "eval.jsonl", "eval/loss")
    (said,) = run.close(report=report)
    assert said.startswith("W&B: offline") and capfd.readouterr() == (f"{SECRET}\n", "")

    rows = logged.wandb_rows(folder)
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == [(1, 1), (2, 2), (3, 0.375), (2, -2)]
    assert (rows[-1]["step"], rows[-1]["eval/loss"]) == (2, 7)
    assert {each["step_metric"] for each in logged.wandb_records(folder, "metric") if "glob_name" in each} == {"step"}
    runs = logged.wandb_records(folder, "run")
    assert {(run["run_id"], run["project"], run["entity"], run["display_name"], *run["tags"]) for run in runs} == {
        (json.loads((folder / "run.json").read_text())["run_id"], "sums", "team", "2024", "a", "b")
    }
    assert "model" in runs[0]["config"]["update"]
    assert [end["exit_code"] for end in logged.wandb_records(folder, "exit")] == [0]
    files = [file.read_bytes() for file in folder.glob("wandb/**/*") if file.is_file()]
    assert all(any(text in data for data in files) for text in (b"The report", b'"Hi"'))
    assert not any(SECRET.encode() in data for data in files)
    assert logged.wandb_records(folder, "environment") == logged.wandb_records(folder, "output_raw") == []


class Asynchronous:
    async def log_metrics(self, step, metrics): ...


class Narrow:
    def __init__(self, room): ...

    def log_metrics(self, metrics): ...


@pytest.mark.parametrize(
    ("loggers", "message"),
    [
        ("[wanbd]", "loggers.0: there is no logger 'wanbd'. Did you mean 'wandb'?"),
        ("[mlflow]", "every run is logged to MLflow"),
        ("[tensorboard, tensorboard]", "loggers.1: TensorBoard is in the list twice"),
        ("[{name: tensorboard, args: {dir: 's3://b'}}]", "not a URL"),
        ("[{name: wandb, args: {projet: a}}]", "Did you mean 'project'?"),
        ("[{name: wandb, args: {mode: ofline}}]", "loggers.0.args.mode: Input should be 'online'"),
        ("[{name: wandb, args: {project: a/b}}]", "project name"),
        ("[{name: wandb, args: {mode: online}}]", "W&B has no credentials"),
        ("[missing.py:Own]", "there is no file"),
        ("['json:dumps']", "must be a class with the method log_metrics"),
        (f"['{__name__}:Asynchronous']", "not be async"),
        (f"['{__name__}:Narrow']", "missing a required argument: 'room'"),
        (f"[{{name: '{__name__}:Narrow', args: {{room: 1}}}}]", "def log_metrics(self, step, metrics)"),
    ],
)
def test_mistakes_are_named_before_the_run(load, start, monkeypatch, loggers, message):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError) as caught:
        chosen_loggers(load(f"loggers: {loggers}"))
    assert message in str(caught.value)


def test_each_missing_package_gives_its_install_line(load, monkeypatch):
    monkeypatch.setattr("baton.support.extras.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"(?s)2 problems.*pip install.*\[wandb\].*pip install.*\[tensorboard\]"):
        chosen_loggers(load("loggers: [wandb, tensorboard]"))


def test_an_override_gives_arguments_to_a_logger_that_is_only_named(load):
    config = load("loggers: [wandb]", "loggers.0.args.project=sums")
    assert config.loggers == [LoggerConfig(name="wandb", args={"project": "sums"})]
