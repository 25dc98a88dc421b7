"""A trainer that dies, stalls or is merely slow in the middle of its file, while the run trains on."""

import os
import signal
import time
from contextlib import contextmanager

import pytest
import reference
from harness import settings, wait_for

import baton
from baton.commands import export


def test_training_goes_on_during_a_save_and_a_kill_or_a_stall_in_it_leaves_the_older_checkpoint(
    ray_cluster, model_folder, tmp_path
):
    changes = {"checkpoint": {"every": 2, "keep": 1}, "cluster": {"stuck_timeout": 10}, "rollout": {"replicas": 0}}
    config = settings(tmp_path, model_folder(), train={"steps": 10, "replicas": 2}, **changes)
    checkpoints, order = tmp_path / "run/checkpoints", tmp_path / "order"
    orders, visits = ["die", "stall", "go on"], []

    def loss(logprobs):
        """Also makes rank 1 wait for an order at the end of its file of step 4."""
        from baton.actors.train.parallel import shard_files
        from baton.support.storage import durable_file

        @contextmanager
        def troubled(fs, path):
            with durable_file(fs, path) as file:
                yield file
                while path.endswith("step-000004/rank-1.bin") and order.read_text() != "go on":
                    if order.read_text() == "die":
                        os.kill(os.getpid(), signal.SIGKILL)
                    time.sleep(0.02)

        shard_files.durable_file = troubled
        return -logprobs

    def step(session):
        visits.append(session.step)
        if session.step == 4:
            order.write_text("wait")
        chats = [
            [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "So"}]
            for row in session.draw()
        ]
        session.train([[session.episode(chat)] for chat in chats], loss=loss)
        if session.step == 4 and orders == ["go on"]:
            session.export(tmp_path / "expected")
        if session.step == 5:
            wait_for((checkpoints / "step-000004/rank-1.bin").exists)
            assert [marker.parent.name for marker in checkpoints.glob("*/commit.json")] == ["step-000002"]
            order.write_text(orders.pop(0))
            if not orders:
                raise baton.BatonError("a failure, which still waits for the save")

    with pytest.raises(baton.BatonError, match="still waits"):
        baton.train(config, step=step)
    assert [step for step in visits if step != 6] == [1, 2, *[3, 4, 5] * 3]
    restarts = [e["message"] for e in reference.records(tmp_path / "run/events.jsonl") if e["kind"] == "restart"]
    assert restarts[0].startswith("train-1 died") and restarts[1].startswith("train-1 is stuck")
    export.run(tmp_path / "run", tmp_path / "found")
    found, expected = (reference.load(tmp_path / name).state_dict() for name in ("found", "expected"))
    assert reference.largest_difference(found, expected) == 0
