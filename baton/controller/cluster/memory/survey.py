"""Asking a placement's nodes how much memory they have."""

from __future__ import annotations

from contextlib import suppress

import ray
from ray.exceptions import RayError

from baton.actors.worker import on_node
from baton.controller.cluster.memory.hardware import Hardware, visible_cards
from baton.controller.cluster.placement import Placement

# The task reserves no GPU, so that it need not wait for one. Ray would then hide the node's GPUs from it.
_SEES_EVERY_GPU = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
_answers: dict[str, list[Hardware]] = {}  # by node id


def survey(placement: Placement, timeout: float) -> Hardware | None:
    """None if no node can tell. One that is lost meanwhile is left out, and is dealt with when its actors start."""
    nodes = {bundle.node.id for bundle in placement.bundles if bundle.gpus}
    asked = {
        on_node(visible_cards, node).options(runtime_env=_SEES_EVERY_GPU).remote(): node
        for node in nodes - _answers.keys()
    }
    answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=timeout) if asked else ([], [])
    for answer in answered:
        with suppress(RayError):
            _answers[asked[answer]] = ray.get(answer)
    cards = [card for node in nodes for card in _answers.get(node, [])]
    if not cards:
        return None
    trainers = {slot.bundle.node.id for slot in placement.train} or nodes
    offers = [node["Resources"] for node in ray.nodes() if node["NodeID"] in trainers]
    hosts = [offer["memory"] + offer.get("object_store_memory", 0) for offer in offers if "memory" in offer]
    has_bfloat16 = all(card.has_bfloat16 for card in cards)
    return Hardware(min(card.card for card in cards), has_bfloat16, min(hosts, default=Hardware.host))
