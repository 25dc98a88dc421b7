"""A whole run with routing replay, recomputed in float64 from its episode files."""

import pytest
import reference
from harness import LR, TASKS, settings
from replay_suite import MIXTURES, own_experts, replaying

import baton

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_stale_episodes_of_an_agent_are_trained_with_the_experts_that_sampled_them(model_folder, tmp_path):
    folder = model_folder("glm4_moe", **MIXTURES["glm4_moe"])
    config = settings(
        tmp_path,
        folder,
        rewards=[],
        algorithm={"replay_routing": True, "max_staleness": 1},
        rollout={"agent": f"{TASKS}:agent", "max_turns": 3, "max_new_tokens": 6},
        train={"replicas": 2, "prompts_per_step": 2, "activation_checkpointing": True},
    )
    batches = []

    def step(session):
        """The starting weights sample both batches, so the first update perturbs the routers for the second."""
        if session.step == 1:
            batches.extend(session.sample(session.draw()) for _ in range(2))
        session.train(batches[session.step - 1])

    result = baton.train(config, step=step)
    sampler, model = reference.load(folder), reference.load(folder)
    metrics = reference.records(tmp_path / "run/metrics.jsonl")
    for line in metrics:
        recorded = reference.records(tmp_path / f"run/episodes/{line['step']:06d}.jsonl")
        episodes = [episode for episode in recorded if not episode["dropped"]]
        sequences = [sequence for episode in episodes for sequence in episode["sequences"]]
        assert {(episode["turns"], len(episode["sequences"])) for episode in episodes} == {(3, 2)}
        assert all(sequence.keys() == {"token_ids", "loss_mask", "logprobs", "versions"} for sequence in sequences)
        with replaying(model, [own_experts(sampler, sequence["token_ids"]) for sequence in sequences]):
            _, norm = reference.sgd_step(model, episodes, LR)
        assert line["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert metrics[0]["experts/overridden"] == 0
    assert metrics[1]["experts/overridden"] > 0.05
    assert reference.largest_difference(reference.load(result.model_path).state_dict(), model.state_dict()) < 1e-5
    assert "Share of expert choices that replay overrode" in (tmp_path / "run/report.html").read_text()
