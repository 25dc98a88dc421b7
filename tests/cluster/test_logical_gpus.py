"""The large configs, placed by real Ray on nodes that only claim to have GPUs."""

import asyncio
from collections import Counter

import pytest
import ray
from harness import ROOT
from ray.cluster_utils import Cluster

from baton.config.load import load_config
from baton.controller import cluster
from baton.controller.placement import plan


@pytest.fixture(scope="module")
def eight_nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        nodes = Cluster()
        try:
            for _ in range(8):
                nodes.add_node(num_cpus=0, num_gpus=8, object_store_memory=80 << 20, include_dashboard=False)
            ray.init(nodes.address, log_to_driver=False)
            yield cluster.nodes()
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.mark.parametrize("gpus", [16, 64])
def test_every_gpu_has_one_owner_and_train_ranks_are_packed(eight_nodes, gpus):
    config = load_config(ROOT / f"yamls/gsm8k-{gpus}gpu.yaml")
    placement = plan(config, eight_nodes[: gpus // 8])

    class Witness:
        def __init__(self, setup):
            self.gpus = setup.gpus

        async def seen(self):
            return [(ray.get_runtime_context().get_node_id(), gpu) for gpu in self.gpus]

    async def look():
        reservation = cluster.Reservation(config, placement)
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
