"""Who feeds whom, and who may use a shared GPU when. The actors are stand-ins that keep track of one card."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from harness import ROOT

from baton.actors.worker import Worker
from baton.config.load import load_config
from baton.config.schema import ClusterConfig
from baton.controller.cluster.placement import Node, plan
from baton.controller.fleet.turns import Turns
from baton.controller.fleet.weight_sync import choose_senders


def place(gpus, *overrides):
    config = load_config(ROOT / "yamls/demo.yaml", ["rollout.engine=vllm", *overrides])
    return plan(config, [Node(str(i), f"host{i}", 8, count) for i, count in enumerate(gpus)])


def test_on_shared_gpus_a_replica_is_fed_from_its_own_card():
    layout = "cluster.colocate=true", "train.replicas=8", "rollout.replicas=4", "rollout.tensor_parallel=2"
    assert choose_senders(place([4, 4], *layout)) == [0, 2, 4, 6]


def test_senders_share_the_replicas_evenly_and_prefer_their_own_node():
    placement = place([2, 2, 2], "train.replicas=3", "rollout.replicas=3")
    assert choose_senders(placement) == [2, 0, 1]
    assert sorted(choose_senders(place([8], "train.replicas=2", "rollout.replicas=6"))) == [0, 0, 0, 1, 1, 1]


class Actor:
    """Holds the card from when it is told to work until it is told to leave or sleep."""

    def __init__(self, name, card):
        self.name, self.card = name, card

    async def work(self):
        self.card.add(self.name)
        await asyncio.sleep(0.01)
        return set(self.card)

    async def call(self, method):
        assert method.__name__ in ("leave_device", "sleep")
        await asyncio.sleep(0.001)
        self.card.discard(self.name)

    async def within(self, _, call):
        await call

    async def free_memory(self, *_):
        self.card.discard(self.name)


@pytest.fixture
def shared():
    def make(samples_ahead=False):
        card = {"trainer"}
        trainer, replicas = Actor("trainer", card), [Actor("a", card), Actor("b", card)]
        trainers = SimpleNamespace(ranks=[trainer], lock=asyncio.Lock(), started=asyncio.Event())
        return Turns(trainers, lambda: replicas, place([1]), ClusterConfig(), samples_ahead), trainers, replicas

    return make


async def load(turns, replica):
    async with turns.to_load(replica):
        return await replica.work()


async def train(turns, trainers):
    async with turns.of_the_trainers(lambda: False):
        return await trainers.ranks[0].work()


def test_replicas_load_together_but_never_beside_a_trainer_that_loads_or_works(shared):
    async def run():
        turns, trainers, (a, b) = shared()
        loading = asyncio.gather(load(turns, a), load(turns, b))
        await asyncio.sleep(0.02)
        assert a.card == {"trainer"}
        trainers.started.set()
        assert await loading == [{"a", "b"}] * 2
        assert not a.card
        found = await asyncio.gather(train(turns, trainers), load(turns, a), train(turns, trainers))
        assert found == [{"trainer"}, {"a"}, {"trainer"}]

    asyncio.run(run())


def test_a_replica_that_fails_to_load_gives_the_turn_back(shared):
    async def run():
        turns, trainers, (a, _) = shared()
        trainers.started.set()
        with pytest.raises(MemoryError):
            async with turns.to_load(a):
                raise MemoryError
        assert not trainers.lock.locked()

    asyncio.run(run())


@pytest.mark.parametrize(("samples_ahead", "left"), [(False, set()), (True, {"trainer"})])
def test_the_trainers_leave_for_the_replicas_unless_both_work_at_once(shared, samples_ahead, left):
    async def run():
        turns, trainers, (a, _) = shared(samples_ahead)
        await train(turns, trainers)
        async with turns.of_the_replicas():
            assert a.card == left

    asyncio.run(run())


def test_a_metric_that_the_driver_cannot_read_is_left_out(monkeypatch):
    class NVMLError(Exception):
        pass

    def unsupported(_):
        raise NVMLError

    monkeypatch.setattr(torch.cuda, "device_memory_used", lambda _: 2**30)
    monkeypatch.setattr(torch.cuda, "utilization", unsupported)
    assert Worker.usage(SimpleNamespace(setup=SimpleNamespace(gpus=["3"]))) == {"gpu3/memory_gb": 1}
