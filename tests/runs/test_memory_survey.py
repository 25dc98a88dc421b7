"""Asking real Ray workers for their cards. The driver's answer is made up, since there may be no GPU."""

from baton.controller.cluster import placement, ray_runtime
from baton.controller.cluster.memory import survey
from baton.controller.cluster.memory.hardware import Hardware
from baton.controller.cluster.memory.lengths import Lengths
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
