"""A session that the test drives, as a notebook's user would: on two train ranks, and then again on one."""

import json
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import papers
import psutil
import pytest
import ray
import recompute
import reference
import torch
from harness import LR, Command, is_running, settings, wait_for

import baton

CHAT = [{"role": "user", "content": "What is the number?"}, {"role": "assistant", "content": "The answer is twelve"}]


def as_line(episode):
    return {"sequences": episode.sequences}


def kill_a_trainer():
    (actor, *_) = [
        a for a in ray._private.state.actors().values() if a["State"] == "ALIVE" and "TrainActor" in a["ActorClassName"]
    ]
    psutil.Process(actor["Pid"]).kill()


def test_a_session_trains_exactly_refuses_mistakes_rolls_back_and_opens_again(ray_cluster, model_folder, tmp_path):
    changes = {"train": {"replicas": 2}, "checkpoint": {"every": None}, "cluster": {"colocate": True}}
    config = settings(tmp_path, model_folder(), **changes)
    model, start, run = reference.load(model_folder()), reference.load(model_folder()), tmp_path / "run"

    with baton.Session(config) as session:
        with pytest.raises(baton.ConfigError, match=r"has .* open"):
            baton.Session(config)
        assert (session.step, session.state) == (0, {})

        # Step 1: advantages of one's own, for each token.
        groups = session.sample(session.draw())
        episodes = [episode for group in groups for episode in group]
        advantages = [np.sin(i + np.arange(episode.sampled_tokens)) for i, episode in enumerate(episodes)]
        with pytest.raises(baton.BatonError, match=r"(?s)logprobs\[10\*\*6\].*IndexError"):
            session.train(groups, loss=lambda logprobs: logprobs[10**6])
        assert session.train(groups, advantages)["step"] == session.step == 1
        session.log({"mine": 3, "loss": 4})
        terms = [torch.tensor(a) * papers.trained_logprobs(model, as_line(e)) for a, e in zip(advantages, episodes)]
        papers.descend(model, -torch.cat(terms).mean(), LR)
        recompute.assert_exported(model, session.export(tmp_path / "first"))
        for name, expected in (("policy", model), ("reference", start)):
            for found, episode in zip(session.logprobs(groups, name)[1], groups[1], strict=True):
                assert found == pytest.approx(papers.trained_logprobs(expected, as_line(episode)).tolist(), abs=1e-4)
        session.state["phase"] = "first"
        session.save()
        session.state["phase"] = "saved again"
        session.save()

        # Step 2 is made and lost.
        waiting = session.submit(session.draw())
        session.train([session.episode(CHAT)], loss="cross_entropy")
        session.state["phase"] = "lost"
        kill_a_trainer()
        with pytest.raises(baton.RolledBack, match="after step 1") as rollback:
            session.logprobs(groups)
        assert (rollback.value.step, session.step, session.state) == (1, 1, {"phase": "saved again"})
        assert [row["answer"] for row in session.draw()] == [3, 4, 5]

        # Ctrl-C ends one call, and the session goes on.
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            while True:
                session.logprobs(groups)
        time.sleep(0.1)

        # Step 2: a given conversation beside samples that were asked for before the rollback.
        kept = pickle.loads(pickle.dumps(waiting.result()[0][0]))
        session.train([session.episode(CHAT), kept], loss="cross_entropy")
        logprobs = [recompute.reply_logprobs(model, CHAT[0]["content"], CHAT[1]["content"])]
        papers.descend(model, recompute.cross_entropy([*logprobs, papers.trained_logprobs(model, as_line(kept))]), LR)
        unread = session.sample(session.draw(1))[0][0]
        session.save()
        session.log({"late": 5})

    recompute.assert_exported(model, run / "model")
    sampled = torch.tensor(unread.sequences[0]["logprobs"])[torch.tensor(unread.sequences[0]["loss_mask"]).bool()]
    assert sampled.tolist() == pytest.approx(papers.trained_logprobs(model, as_line(unread)).tolist(), abs=1e-4)
    first, second = reference.records(run / "metrics.jsonl")
    assert (first["mine"], first["user/loss"], second["late"]) == (3, 4, 5)
    line = recompute.episodes(run, 1)[5]
    assert {name: getattr(episodes[5], name) for name in line} == line
    assert [e["dropped"] for e in recompute.episodes(run, 2)] == [None, None] + ["unused"] * 11
    with pytest.raises(baton.BatonError, match="closed"):
        session.draw()

    marker = (run / "checkpoints/step-000002/commit.json").read_text()
    del config["data"], config["rewards"]
    overrides = ["train.replicas=1", "rollout.replicas=0", "checkpoint.every=1"]
    with pytest.raises(baton.BatonError, match="has diverged"), baton.Session(config, overrides) as again:
        assert (again.step, again.state) == (2, {"phase": "saved again"})
        (found,) = again.logprobs([again.episode(CHAT)])
        expected = recompute.reply_logprobs(model, CHAT[0]["content"], CHAT[1]["content"])
        assert found == pytest.approx(expected.tolist(), abs=1e-4)
        for message, mistake in {
            "no data.train": again.draw,
            "rollout.replicas is 0": lambda: again.sample([{"prompt": "Hello"}]),
            "nothing to train on": lambda: again.episode(CHAT[:1]),
            "None of these episodes has a reward": lambda: again.train([again.episode(CHAT)]),
            "from another session": lambda: again.train([kept], loss="cross_entropy"),
        }.items():
            with pytest.raises(baton.BatonError, match=message):
                mistake()
        again.save()
        while True:  # weights that get no finite gradient are not saved, also not on closing
            again.train([again.episode(CHAT)], loss=lambda logprobs: logprobs * float("nan"))
    assert max(folder.name for folder in (run / "checkpoints").iterdir()) == "step-000002"
    assert json.loads((run / "checkpoints/step-000002/commit.json").read_text()) == json.loads(marker)


FORGETFUL = """
import json, sys, time, baton
session = baton.Session(json.loads(sys.argv[1]))
session.train([session.episode(json.loads(sys.argv[2]))], loss="cross_entropy")
print("Trained.")
time.sleep(600)
"""


def test_a_script_that_never_closes_its_session_is_saved_when_it_is_terminated(model_folder, tmp_path):
    config = settings(tmp_path, model_folder(), rollout={"replicas": 0})
    with Command([sys.executable, "-c", FORGETFUL, json.dumps(config), json.dumps(CHAT)], tmp_path / "log") as script:
        script.wait_for("Trained.")
        children = script.children()
        script.process.terminate()
        assert script.status() != 0
        wait_for(lambda: not any(map(is_running, children)))
        assert "Exception ignored" not in script.output
    assert (tmp_path / "run/checkpoints/step-000001/commit.json").exists()
    assert (tmp_path / "run/model/model.safetensors").exists()
