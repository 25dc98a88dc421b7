"""A session whose trainers start on each group as it finishes, recomputed in float64."""

import time

import numpy as np
import papers
import pytest
import recompute
import reference
import torch
from harness import LR, TASKS, settings

import baton


def test_early_work_is_kept_where_train_agrees_with_it_and_every_update_is_exact(ray_cluster, model_folder, tmp_path):
    rewards = [f"{TASKS}:varied", f"{TASKS}:late_on_odd_rows"]
    config = settings(tmp_path, model_folder(), rewards=rewards, train={"overlap": True, "replicas": 2})

    def rows(*answers):
        return [{"prompt": f"What is number {answer}?", "answer": answer} for answer in answers]

    def counts(metrics):
        return metrics.get("overlap/kept", 0), metrics.get("overlap/wasted", 0)

    def rescore(group):
        for episode in group:
            episode.reward = episode.index**2

    with baton.Session(config) as session:
        assert counts(session.train(session.sample(rows(1, 2, 4)))) == (8, 0)

        # The guess that rewards stay as they are is wrong three times, and is then no longer made.
        for wasted in (4, 4, 4, 0):
            groups = session.sample(rows(1, 2))
            rescore(groups[1])
            assert counts(session.train(groups)) == (0, wasted)

        pending = session.submit(rows(1, 2))
        arrived = []
        for group in pending.as_completed():
            rescore(group)
            session.train_ahead(group)
            arrived.append(group)
        assert arrived == pending.result()[::-1]
        kept, wasted = counts(session.train(pending.result()))
        assert kept >= 4 and not wasted

        # With advantages and a loss of one's own.
        sign = torch.tensor(-1.0)

        def loss(logprobs, advantages, size):
            return sign * logprobs * advantages * size

        def advantages(group):
            return [np.sin(episode.index + np.arange(episode.sampled_tokens)) for episode in group]

        model = reference.load(session.export(tmp_path / "before"))
        pending = session.submit(rows(1, 2, 4))
        for group in pending.as_completed():
            session.train_ahead(group, advantages(group), loss, size=[2.0] * 4)
        episodes = [episode for group in pending.result() for episode in group]
        kept, wasted = counts(session.train(episodes, advantages(episodes), loss, size=[2.0] * 12))
        assert kept >= 8 and not wasted
        logprobs = [papers.trained_logprobs(model, {"sequences": episode.sequences}) for episode in episodes]
        terms = [2 * torch.tensor(advantage) * each for advantage, each in zip(advantages(episodes), logprobs)]
        papers.descend(model, -torch.cat(terms).mean(), LR)
        recompute.assert_exported(model, session.export(tmp_path / "after"))

        # A step that takes the first group to finish, and leaves the rest.
        pending = session.submit(session.draw())
        session.train(next(pending.as_completed()))
        assert session._run._scheduler.position == 3

    lines = reference.records(tmp_path / "run/metrics.jsonl")
    model = reference.load(model_folder())
    for line in lines[:-2]:
        reference.sgd_step(model, reference.records(tmp_path / f"run/episodes/{line['step']:06d}.jsonl"), LR)
    recompute.assert_exported(model, tmp_path / "before")


def test_a_run_that_is_ending_saves_without_waiting_for_early_work(ray_cluster, model_folder, tmp_path):
    train = {"overlap": True, "max_tokens_per_microbatch": 1}
    config = settings(tmp_path, model_folder(), train=train, checkpoint={"every": 100})
    passes = tmp_path / "passes"
    passes.touch()

    def slow_loss(logprobs):
        passes.write_text(passes.read_text() + ".")
        time.sleep(1)
        return -logprobs

    def step(session):
        groups = session.sample(session.draw(), generations=16)
        if session.step == 1:
            return session.train(groups)
        session.train_ahead(groups[0], loss=slow_loss)
        while not passes.read_text():
            time.sleep(0.05)
        raise ValueError("the end")

    with pytest.raises(baton.BatonError, match="the end"):
        baton.train(config, step=step)
    assert len(passes.read_text()) < 8
    assert (tmp_path / "run/checkpoints/step-000001/commit.json").exists()
