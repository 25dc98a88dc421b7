"""The allocator that workers without a GPU are started with."""

import asyncio
import os

import psutil
import pytest
import ray
from harness import settings

from baton.actors.worker import Worker
from baton.config.load import load_config
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import plan

SIZE = 256 << 20


@pytest.mark.parametrize(("env", "share_kept"), [({}, 1), ({"GLIBC_TUNABLES": ""}, 0)])
def test_a_worker_keeps_freed_memory_unless_told_not_to(ray_cluster, tmp_path, env, share_kept):
    class Probe(Worker):
        def churn(self):
            before = psutil.Process().memory_info().rss
            block = b"x" * SIZE
            del block
            return (psutil.Process().memory_info().rss - before) / SIZE, os.environ.get("GLIBC_TUNABLES")

    config = load_config(settings(tmp_path, "unused", env=env, cluster={"device": "cpu"}))
    placement = plan(config, ray_runtime.nodes())
    reserved = ray_runtime.Reservation(config, placement)
    try:
        asyncio.run(reserved.wait())
        probe = reserved.spawn(Probe, placement.train[0])
        kept, left_for_children = ray.get(probe.churn.remote())
    finally:
        reserved.release()
    assert kept == pytest.approx(share_kept, abs=0.1)
    assert not left_for_children
