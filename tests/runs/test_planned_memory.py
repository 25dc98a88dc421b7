"""The memory plan on real Ray. The cards are made up, since there may be no GPU."""

from dataclasses import replace

import reference
from harness import settings

import baton
from baton.config.load import load_config
from baton.controller import opening
from baton.controller.cluster import placement, ray_runtime
from baton.controller.cluster.memory import survey
from baton.controller.cluster.memory.hardware import Hardware
from baton.controller.cluster.memory.lengths import Lengths
from baton.controller.cluster.memory.settings import MemoryPlan
from baton.controller.preflight.memory_checks import with_memory_plan

GIB = 2**30


def test_the_smallest_card_decides_and_nodes_that_cannot_tell_get_a_warning(ray_cluster, load, monkeypatch):
    config = load("train: {replicas: 1}")
    here = ray_runtime.nodes()[0]
    placed = placement.plan(config, [placement.Node(here.id, here.host, 2, gpus=2)])
    monkeypatch.setattr(survey, "_answers", {})
    monkeypatch.setattr(survey, "visible_cards", lambda: [])
    memory = with_memory_plan(config, placed, Lengths(8, 8, 8)).memory
    assert not memory.settings and "did not say how much memory" in memory.lines[0]

    monkeypatch.setattr(survey, "_answers", {})
    monkeypatch.setattr(survey, "visible_cards", lambda: [Hardware(80 * GIB), Hardware(16 * GIB, has_bfloat16=False)])
    found = survey.survey(placed, timeout=60)
    assert (found.card, found.has_bfloat16) == (16 * GIB, False) and GIB < found.host < float("inf")


def test_the_plan_reaches_the_actors_is_said_once_and_is_not_saved(
    ray_cluster, model_folder, tmp_path, monkeypatch, capsys
):
    plan = MemoryPlan({"train.max_tokens_per_microbatch": 1}, lines=["Planned: one sequence a pass"])
    monkeypatch.setattr(opening, "with_memory_plan", lambda config, placed, lengths: replace(placed, memory=plan))
    baton.train(settings(tmp_path, model_folder(), train={"steps": 1}))
    (metrics,) = reference.records(tmp_path / "run/metrics.jsonl")
    assert metrics["microbatches"] > 3  # the whole batch would fit in one of the usual size
    assert capsys.readouterr().out.count("Planned: one sequence a pass") == 1
    assert load_config(tmp_path / "run/config.yaml").train.max_tokens_per_microbatch is None
