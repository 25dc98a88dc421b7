"""The large configs, placed by real Ray on nodes that only claim to have GPUs."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from harness import ROOT, wait_for
from ray.cluster_utils import Cluster

from baton.config.load import load_config
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import plan
from baton.controller.cluster.reservation import Reservation
from baton.controller.preflight import readiness
from baton.errors import ConfigError


def add_node(nodes):
    nodes.add_node(num_cpus=0, num_gpus=8, object_store_memory=80 << 20, include_dashboard=False)


@pytest.fixture(scope="module")
def eight_nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        nodes = Cluster()
        try:
            for _ in range(8):
                add_node(nodes)
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.mark.parametrize("gpus", [16, 64])
def test_every_gpu_has_one_owner_and_train_ranks_are_packed(eight_nodes, gpus):
    config = load_config(ROOT / f"yamls/gsm8k-{gpus}gpu.yaml")
    placement = plan(config, ray_runtime.nodes()[: gpus // 8])

    class Witness:
        def __init__(self, setup):
            self.gpus = setup.gpus

        async def seen(self):
            return [(ray.get_runtime_context().get_node_id(), gpu) for gpu in self.gpus]

    async def look():
        reservation = Reservation(config, placement)
        try:
            await reservation.wait()
            return await asyncio.gather(
                *(
                    actor.seen.remote()
                    for actor in [reservation.spawn(Witness, s) for s in placement.train + placement.rollout]
                )
            )
        finally:
            reservation.release()

    seen = asyncio.run(look())
    assert len({device for devices in seen for device in devices}) == gpus
    assert list(Counter(devices[0][0] for devices in seen[: gpus // 2]).values()) == [8] * (gpus // 16)
    assert {len(devices) for devices in seen[gpus // 2 :]} == {config.rollout.tensor_parallel}


def test_a_cluster_that_is_too_small_is_asked_for_more_and_waited_for_up_to_a_limit(eight_nodes):
    """The test plays the autoscaler, and reads the request where that does."""

    def place(seconds):
        overrides = ["train.replicas=40", "rollout.engine=torch", "rollout.tensor_parallel=1", "rollout.replicas=32"]
        overrides += ["rollout.engine_args={}", f"cluster.join_timeout={seconds}"]
        return readiness.place(load_config(ROOT / "yamls/gsm8k-64gpu.yaml", overrides))

    def requested():
        return json.loads(ray.experimental.internal_kv._internal_kv_get("autoscaler_resource_request") or "[]")

    with pytest.raises(ConfigError, match=r"After cluster.join_timeout \(1 s\), the cluster is still too small"):
        place(1)
    with ThreadPoolExecutor(1) as thread:
        placing = thread.submit(place, 120)
        assert len(wait_for(requested, 30)) == 72
        add_node(eight_nodes)
        assert len(placing.result().train) == 40
    assert requested() == []
