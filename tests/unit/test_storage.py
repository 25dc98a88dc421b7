"""Checkpoint folders, the run folder and its lock, without any actors."""

import json
import os
import shutil
import socket
import threading
import time

import fsspec
import pytest
from harness import ROOT

from baton.config.load import load_config
from baton.controller.checkpoints import export
from baton.controller.checkpoints.store import Checkpoint, Checkpoints
from baton.controller.health import Health
from baton.controller.outputs import run_lock
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.preflight.folder_checks import check_resumable, check_writable
from baton.errors import BatonError, ConfigError, WeightUpdateError
from baton.support.storage import finish_interrupted_writes


def configured(folder, *overrides):
    return load_config(ROOT / "yamls/demo.yaml", [f"output_dir={folder}", *overrides])


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    url = f"{request.getfixturevalue('s3_bucket')}/{tmp_path.name}" if request.param == "s3" else "null"
    return lambda keep: Checkpoints(configured(tmp_path, f"checkpoint.dir={url}", f"checkpoint.keep={keep}"))


def save(checkpoints, step, commit=True, data=b"tensors"):
    with fsspec.open(f"{checkpoints.folder(step)}/rank-0.bin", "wb") as file:
        file.write(data)
    if commit:
        return checkpoints.commit(Checkpoint(step, 4 * step, {}))


def failing(patch, checkpoints, methods, when=lambda path: True):
    """Makes the storage refuse some of its operations."""
    kind = type(checkpoints._fs)

    def refusing(original):
        def method(path, *arguments, **options):
            if when(str(path)):
                raise OSError("the storage is away")
            return original(path, *arguments, **options)

        return method

    patch.setattr(time, "sleep", lambda _: None)
    for name in filter(lambda name: hasattr(kind, name), methods):
        patch.setattr(checkpoints._fs, name, refusing(getattr(checkpoints._fs, name)))


def steps_in(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints.newest_first()]


def test_an_uncommitted_or_truncated_checkpoint_is_passed_over_with_the_reason(store):
    checkpoints, said = store(keep=5), []
    for step in (1, 2):
        save(checkpoints, step)
    save(checkpoints, 2, commit=False, data=b"ten")
    save(checkpoints, 3, commit=False)
    assert next(checkpoints.newest_first(said.append)) == Checkpoint(1, 4, {})
    assert "never committed" in said[0]
    assert "rank-0.bin is missing or cut short" in said[1]


def test_pruning_comes_after_a_commit_and_works_from_what_is_stored(store):
    save(store(keep=1), 1)
    save(store(keep=1), 2, commit=False)
    assert [checkpoint.step for checkpoint in store(keep=1).newest_first()] == [1]
    for step in (3, 4):
        save(store(keep=1), step)
    assert store(keep=1)._steps() == [4]


def test_a_checkpoint_that_cannot_be_read_is_neither_deleted_nor_passed_over(store):
    checkpoints = store(keep=2)
    for step in (1, 2):
        save(checkpoints, step)
    with pytest.MonkeyPatch.context() as patch:
        failing(patch, checkpoints, ["cat_file"], lambda path: path.endswith("commit.json"))
        problems = save(checkpoints, 3)
        assert checkpoints._steps() == [3, 2, 1]
        assert "the storage is away" in problems[0]
        with pytest.raises(BatonError, match="cannot be read"):
            steps_in(checkpoints)
    assert steps_in(checkpoints) == [3, 2, 1]
    save(checkpoints, 4)
    assert steps_in(checkpoints) == [4, 3]


def test_a_new_checkpoint_stands_when_an_old_one_cannot_be_deleted(store):
    checkpoints = store(keep=1)
    save(checkpoints, 1)
    with pytest.MonkeyPatch.context() as patch:
        failing(patch, checkpoints, ["rm", "rm_file"], lambda path: "step-000001" in path)
        (problem,) = save(checkpoints, 2)
    assert "Step 1" in problem
    assert steps_in(checkpoints) == [2, 1]


def test_pruning_leaves_files_that_baton_did_not_write(store):
    checkpoints = store(keep=1)
    save(checkpoints, 1)
    with fsspec.open(notes := f"{checkpoints.folder(1)}/notes.txt", "w") as file:
        file.write("mine")
    save(checkpoints, 2)
    assert steps_in(checkpoints) == [2]
    with fsspec.open(notes, "r") as file:
        assert file.read() == "mine"


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("{tmp}/session/runtime_resources/working_dir_files/_ray_pkg_1/runs/a", "Ray's temporary copy"),
        pytest.param(
            "/Volumes/a/b",
            "/Volumes is not mounted",
            marks=pytest.mark.skipif(os.path.isdir("/Volumes"), reason="it is"),
        ),
    ],
)
def test_a_folder_that_would_go_with_the_job_is_refused(tmp_path, folder, message):
    folder = folder.format(tmp=tmp_path)
    for config in (configured(folder), configured(tmp_path, f"checkpoint.dir={folder}")):
        with pytest.raises(ConfigError, match=message):
            check_writable(config)


def test_a_copy_of_a_run_folder_does_not_prune_the_originals_checkpoints(tmp_path):
    original = configured(tmp_path / "a", shared := f"checkpoint.dir={tmp_path}/shared")
    (tmp_path / "a").mkdir()
    RunFolder(original).update_state(identity={})
    save(Checkpoints(original), 1, commit=False)
    Checkpoints(original).commit(Checkpoint(1, 4, {}, original.output_dir))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ConfigError, match="holds the checkpoints of the run in"):
        check_resumable(configured(tmp_path / "b", shared), {})
    shutil.rmtree(tmp_path / "a")  # which makes it a move
    assert check_resumable(configured(tmp_path / "b", shared), {}).step == 1


def test_a_checkpoint_from_a_later_format_is_refused(tmp_path):
    checkpoints = Checkpoints(configured(tmp_path))
    save(checkpoints, 1, commit=False)
    (tmp_path / "checkpoints/step-000001/commit.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="needs a newer Baton"):
        next(checkpoints.newest_first())


def test_a_folder_of_other_files_or_a_run_that_cannot_resume_is_never_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "cut sh')
    with pytest.raises(ConfigError, match="is not a Baton run"):
        check_resumable(configured(tmp_path), {})
    (tmp_path / "run.json").write_text('{"format": 1, "identity": {}}')
    assert list(RunFolder(configured(tmp_path)).records("metrics.jsonl")) == [{"step": 1}]
    with pytest.raises(ConfigError, match="no checkpoint to go on from"):
        check_resumable(configured(tmp_path, "checkpoint.every=null"), {})


def test_an_owner_on_another_host_holds_the_folder_only_while_its_heart_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "HEARTBEAT_SECONDS", 0.25)

    def beat():
        (tmp_path / ".owner").write_text(
            json.dumps({"host": f"not-{socket.gethostname()}", "pid": 1, "time": time.time()})
        )

    beat()
    threading.Timer(0.3, beat).start()
    with pytest.raises(ConfigError, match="is using"), run_lock.exclusive(tmp_path):
        pass
    with run_lock.exclusive(tmp_path):
        assert json.loads((tmp_path / ".owner").read_text())["pid"] == os.getpid()


def test_flat_rewards_and_cut_off_answers_are_each_warned_of_once(tmp_path):
    said = []
    health = Health(configured(tmp_path), lambda kind, message: said.append(message))
    calm = dict.fromkeys(["update/skipped", "endings/context_full", "endings/max_turns", "logprob_error/mean"], 0)
    for step in range(1, 20):
        health.check_step(calm | {"step": step, "endings/length": 1, "groups/flat": step % 5 > 0})
    assert len(said) == 2
    assert "rollout.max_new_tokens" in said[0]


def test_a_gap_between_sampler_and_trainer_that_rounding_cannot_explain_stops_the_run(tmp_path):
    with pytest.raises(WeightUpdateError, match="did not take"):
        Health(configured(tmp_path), print).check_step({"step": 1, "logprob_error/mean": 0.25})


def test_a_new_run_does_not_adopt_anothers_checkpoints_but_a_lost_folder_resumes(tmp_path):
    shared = f"checkpoint.dir={tmp_path}/shared"
    checkpoints = Checkpoints(configured(tmp_path / "a", shared))
    save(checkpoints, 1, commit=False)
    checkpoints.commit(Checkpoint(1, 4, {}, str(tmp_path / "a"), "run-id"))
    assert check_resumable(configured(tmp_path / "a", shared), {}).mlflow_run_id == "run-id"
    with pytest.raises(ConfigError, match="holds the checkpoints of the run in"):
        check_resumable(configured(tmp_path / "b", shared), {})


def test_a_run_whose_checkpoints_have_gone_missing_does_not_start_over(tmp_path):
    RunFolder(configured(tmp_path)).update_state(identity={}, saved=10)
    with pytest.raises(ConfigError, match="checkpoint of step 10 is not in"):
        check_resumable(configured(tmp_path), {})


def test_a_rewrite_that_was_killed_half_way_is_finished_or_dropped(tmp_path):
    for name, content in {
        "copying": "ab",
        ".copying.partial": "abcd",
        "writing": "abcd",
        ".writing.partial": "ab",
    }.items():
        (tmp_path / name).write_text(content)
    finish_interrupted_writes(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"copying": "abcd", "writing": "abcd"}


@pytest.mark.parametrize("killed_at", ["writing", 0, 1, 2])
def test_an_export_that_is_killed_leaves_the_old_model_or_the_new_one_but_never_a_mix(tmp_path, killed_at):
    old = {
        "config.json": "old",
        "model-00001.safetensors": "old",
        "model-00002.safetensors": "old",
        "notes.txt": "mine",
    }
    new = {"config.json": "new", "model.safetensors": "new", "tokenizer.json": "new"}
    for folder, files in (("model", old), (".model-new", new)):
        (tmp_path / folder).mkdir()
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
    if killed_at != "writing":
        (tmp_path / ".model-ready").write_text("\n".join(new) + "\n\n")
        moves = iter([export.move_file] * killed_at)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(export, "move_file", lambda *paths: next(moves)(*paths))
            export.finish_interrupted_export(tmp_path)
        assert not (tmp_path / "model/config.json").exists()  # so nothing can load the mix
    export.finish_interrupted_export(tmp_path)
    found = {file.name: file.read_text() for file in tmp_path.rglob("*") if file.is_file()}
    assert found == (old if killed_at == "writing" else new | {"notes.txt": "mine"})
