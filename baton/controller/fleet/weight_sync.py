"""Moving weights from the trainers to the replicas. Each replica is fed by one train rank, on a link of their own."""

from __future__ import annotations

import asyncio

from baton.actors.rollout.actor import RolloutActor
from baton.actors.train.actor import TrainActor
from baton.controller.cluster.placement import ActorSlot, Placement
from baton.controller.fleet.handles import despite_failures
from baton.controller.fleet.replicas import Replica
from baton.controller.fleet.trainers import Trainers
from baton.errors import WeightUpdateError


class WeightSync:
    """The links of one fleet. A replica goes by its index in the placement."""

    def __init__(self, trainers: Trainers, placement: Placement, limit: float) -> None:
        self._trainers = trainers
        self._senders = choose_senders(placement) if placement.train else []
        self._limit = limit

    async def link(self, index: int, replica: Replica, engine_ranks: int) -> None:
        sender = self._trainers.ranks[self._senders[index]]
        address = await sender.call(TrainActor.listen, index)
        joining = replica.within(self._limit, replica.call(RolloutActor.connect, address))
        hosting = sender.call(TrainActor.connect, index, engine_ranks)
        replica.takes_adapter, connected = await asyncio.gather(joining, hosting)
        if not connected:
            raise replica.lose("could not be linked to its trainer.", raised=True)

    async def unlink(self, index: int) -> None:
        """Ends a transfer that is waiting for a lost replica."""
        await asyncio.gather(*(rank.call(TrainActor.disconnect, index) for rank in self._trainers.ranks))

    async def transfer(self, targets: dict[int, Replica]) -> None:
        """Each target serves the new version once all its ranks have confirmed it. The caller holds the lock."""
        version = self._trainers.version
        adapter_only = all(replica.takes_adapter for replica in targets.values())  # the replicas are all alike

        def fed_by(rank: int) -> list[int]:
            return [index for index in targets if self._senders[index] == rank]

        ranks = enumerate(self._trainers.ranks)
        sending = asyncio.gather(*(r.call(TrainActor.send_weights, version, fed_by(i), adapter_only) for i, r in ranks))
        loads = (replica.within(self._limit, replica.call(RolloutActor.load_weights)) for replica in targets.values())
        loaded, sent = await asyncio.gather(despite_failures(loads), sending)
        for (index, replica), receipts in zip(targets.items(), loaded):
            receipt, broken_links = sent[self._senders[index]]
            if receipts is None or index in broken_links:
                replica.lose("was lost during a weight transfer.")
            elif set(receipts) != {receipt}:
                raise WeightUpdateError(
                    f"The weight update did not take on {replica.slot.name}. It was sent {receipt}, and its ranks "
                    f"hold {receipts}."
                )
            else:
                replica.serve(version)


def choose_senders(placement: Placement) -> list[int]:
    """The train rank that feeds each replica: the one on its GPU, or else the least busy, on its node if possible.

    A rank feeds its replicas one after another, so an even load matters more than being on the same node.
    """
    senders: dict[int, int] = {}
    loads = [0] * len(placement.train)

    def shares_gpu(rank: ActorSlot, replica: ActorSlot) -> bool:
        return rank.bundle is replica.bundle and not set(rank.gpus).isdisjoint(replica.gpus)

    def cost(rank: int, replica: ActorSlot) -> tuple[bool, int, bool]:
        slot = placement.train[rank]
        return not shares_gpu(slot, replica), loads[rank], slot.bundle.node != replica.bundle.node

    def has_no_neighbour(replica: ActorSlot) -> tuple[bool, bool]:
        same_gpu = any(shares_gpu(rank, replica) for rank in placement.train)
        return not same_gpu, all(rank.bundle.node != replica.bundle.node for rank in placement.train)

    for index, replica in sorted(enumerate(placement.rollout), key=lambda entry: has_no_neighbour(entry[1])):
        senders[index] = min(range(len(loads)), key=lambda rank: cost(rank, replica))
        loads[senders[index]] += 1
    return [senders[index] for index in sorted(senders)]
