"""The real Saver, run folder and checkpoint store, over trainers that are a plain object: what waits, and what stays."""

import asyncio
import shutil
from pathlib import Path
from types import SimpleNamespace

import curves
import numpy as np
import pytest
from harness import ROOT

from baton.config.load import load_config
from baton.controller.checkpoints.earlier_run import EarlierRun
from baton.controller.checkpoints.saving import Saver
from baton.controller.checkpoints.store import Checkpoints
from baton.controller.outputs.recorder import Recorder
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.schedule.dispatch import WorkerLost
from baton.errors import BatonError, ConfigError


class Trainers:
    """A save in the background ends when `storage_is_free`, and then raises `failure` if there is one."""

    def __init__(self):
        self.storage_is_free, self.failure, self.calls = asyncio.Event(), None, []
        self.storage_is_free.set()

    async def reserve_snapshot(self):
        self.calls.append("reserve")

    async def begin_save(self, folder):
        self.calls.append(f"begin {int(folder[-6:])}")
        Path(folder).mkdir(parents=True)
        Path(folder, "rank-0.bin").write_bytes(b"tensors")
        return True

    async def end_save(self, folder):
        await self.storage_is_free.wait()
        if self.failure:
            raise self.failure

    async def save(self, folder):
        await self.begin_save(folder)

    async def load(self, folder):
        pass


class Process:
    """One process's attempt at the run in `folder`."""

    def __init__(self, folder, *overrides):
        settings = [f"output_dir={folder}", "train.steps=1000", "checkpoint.every=2", "checkpoint.keep=1", *overrides]
        self.config, self.said = load_config(ROOT / "yamls/demo.yaml", settings), []
        folder.mkdir(exist_ok=True)
        self.folder = RunFolder(self.config)
        self.folder.begin({}, False, None)
        tracker = SimpleNamespace(run_id=None, catch_up=lambda: None, log_event=lambda *_: None)
        console = SimpleNamespace(say=self.said.append)
        self.recorder = Recorder(self.config, self.folder, console, None, tracker=lambda *_, **__: tracker)
        self.saver, self.trainers = Saver(self.config, {}, self.recorder), Trainers()

    async def resume(self):
        self.progress = await self.saver.restore(self.trainers)
        await self.recorder.rewind(self.progress.step)
        return self

    async def step(self, line=None, held_out=None):
        """Returns whether the run must go back."""
        step = self.progress.step + 1
        self.progress = type(self.progress)(**vars(self.progress) | {"step": step})
        line = {"grad_norm": 1.0} | (line or {}) | {"step": step}
        self.folder.append("metrics.jsonl", line)
        self.recorder.watch.add(line)
        if await self.saver.review(step, line["grad_norm"]):
            return True
        if held_out is not None:
            self.folder.append("eval.jsonl", {"step": step, "eval/loss": held_out})
        await self.saver.save_if_due(self.trainers, self.progress, last=False)
        return False

    async def steps(self, lines):
        for line in lines:
            if await self.step(line):
                return True
            await self.saver.wait()
        return False

    def whole(self):
        return sorted(checkpoint.step for checkpoint in Checkpoints(self.config).newest_first())


def in_event_loop(test):
    def run(tmp_path):
        asyncio.run(asyncio.wait_for(test(tmp_path), 60))

    return run


@in_event_loop
async def test_the_marker_waits_for_the_ranks_and_the_episodes_and_the_next_save_for_the_marker(tmp_path):
    run = await Process(tmp_path).resume()
    await run.steps([{}] * 3)
    run.trainers.storage_is_free.clear()
    run.folder.episodes._pending.append(episode_file := asyncio.Future())
    for _ in (4, 5):
        await run.step()
    sixth = asyncio.create_task(run.step())
    for release in (run.trainers.storage_is_free.set, lambda: episode_file.set_result(None)):
        await asyncio.sleep(0.05)
        assert run.whole() == [2] and run.folder.state()["saved"] == 2 and not sixth.done()
        release()
    await sixth
    await run.saver.wait()
    assert run.whole() == [4, 6]  # no step has tested the newest yet
    assert run.trainers.calls == ["reserve", "begin 2", "reserve", "begin 4", "reserve", "begin 6"]


@in_event_loop
async def test_a_save_that_fails_in_the_background_leaves_the_older_one_and_a_stop_saves_again(tmp_path):
    run = await Process(tmp_path).resume()
    await run.steps([{}] * 2)
    for run.trainers.failure in (WorkerLost("train-0", "died"), OSError("No space left")):
        await run.steps([{}] * 2)
        assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]
    assert run.said == ["Warning: Step 6 could not be saved; older checkpoints stand. No space left"]
    await run.saver.save_on_leaving(run.trainers, run.progress)
    assert run.whole() == [2, 6] and "Saved step 6" in run.said[-1]


@in_event_loop
async def test_a_stop_waits_for_the_save_in_flight_and_does_not_write_it_twice(tmp_path):
    run = await Process(tmp_path).resume()
    run.trainers.storage_is_free.clear()
    for _ in (1, 2):
        await run.step()
    asyncio.get_running_loop().call_later(0.05, run.trainers.storage_is_free.set)
    await run.saver.save_on_leaving(run.trainers, run.progress)
    assert run.whole() == [2] and run.trainers.calls.count("begin 2") == 1 and "Saved step 2" in run.said[-1]


@in_event_loop
async def test_the_best_evaluation_is_saved_and_outlasts_pruning_and_a_resume(tmp_path):
    for losses, best, whole in (
        ([9, 8, 3, 4, 5, 3], 3, [3, 6]),
        ([4, 5, 6, 7], 3, [3, 10]),
        ([2, 3, 4, 5], 11, [11, 14]),
    ):
        run = await Process(tmp_path, "checkpoint.keep_lowest=eval/loss").resume()
        for loss in losses:
            await run.step(held_out=loss)
        await run.saver.finish()
        assert (EarlierRun(tmp_path).best_step(), run.whole()) == (best, whole)
        assert f"Best checkpoint: step {best}," in run.said[-1]
    Process(tmp_path)
    with pytest.raises(ConfigError, match="set neither"):
        EarlierRun(tmp_path).best_step()


@in_event_loop
async def test_a_training_metric_is_averaged_between_checkpoints(tmp_path):
    run = await Process(tmp_path, "checkpoint.keep_highest=mine").resume()
    await run.steps([{"mine": value} for value in (0, 9, 5, 6, 1, None, 2, 2)])
    await run.saver.finish()
    assert run.whole() == [4, 8] and "step 4, with mine 5.5" in run.said[-1]


def collapsing_after(step):
    return curves.made_up(0, np.where(np.arange(step + 30) < step, 1, -6), groups=4)


@in_event_loop
async def test_with_one_checkpoint_kept_there_is_always_a_healthy_one_to_go_back_to(tmp_path):
    for culprit in (1, 20, 45, 70):
        shutil.rmtree(tmp_path)
        lines = collapsing_after(culprit) if culprit > 1 else curves.demo(1e-2)
        overrides = "health.max_rollbacks=1", "checkpoint.every=5"
        run = await Process(tmp_path, *overrides).resume()
        most = 0
        while not await run.steps([lines[run.progress.step]]):
            most = max(most, len(run.whole()))
        again = await Process(tmp_path, *overrides).resume()
        assert max(culprit - 45, min(culprit - 1, 5)) <= again.progress.step < culprit and most <= 4
        assert culprit in again.progress.skipped_steps and again.progress.rollbacks == 1
        start = again.progress.step
        with pytest.raises(BatonError, match=r"health.max_rollbacks \(1\) is used up"):
            await again.steps(lines[start:])
        assert again.saver.has_diverged and max(again.whole(), default=0) < culprit


@in_event_loop
async def test_a_run_that_may_not_go_back_keeps_its_last_healthy_checkpoint_and_can_be_sent_back_later(tmp_path):
    lines, overrides = collapsing_after(45), ("checkpoint.every=10", "checkpoint.keep=2")
    run = await Process(tmp_path, *overrides).resume()
    assert not await run.steps(lines[:70])
    await run.saver.finish()
    assert run.whole() == [40, 60, 70] and "no sign of recovery" in run.said[-1] and "--step 40" in run.said[-1]
    again = await Process(tmp_path, *overrides, "health.max_rollbacks=1").resume()
    assert await again.steps(lines[70:]) and again.whole() == [40]


@in_event_loop
async def test_a_long_run_with_no_healthy_checkpoint_is_not_sent_back_to_its_start(tmp_path):
    lines = collapsing_after(45)
    run = await Process(tmp_path).resume()
    await run.steps(lines[:60])
    kept = run.whole()
    assert run.recorder.watch.collapse and min(kept) > 45
    again = await Process(tmp_path, "health.max_rollbacks=1").resume()
    with pytest.raises(BatonError, match=r"No checkpoint from before step \d+ is left"):
        await again.step(lines[60])
    assert again.whole() == kept
