"""Moving weights from the trainers to the replicas. Train rank r mod M feeds replica r, on a link of their own."""

from __future__ import annotations

import asyncio

from baton.actors.rollout.actor import RolloutActor
from baton.actors.train.actor import TrainActor
from baton.controller.fleet.handles import despite_failures
from baton.controller.fleet.replicas import Replica
from baton.controller.fleet.trainers import Trainers
from baton.errors import WeightUpdateError


async def link(trainers: Trainers, index: int, replica: Replica, engine_ranks: int, limit: float) -> None:
    sender = trainers.ranks[index % len(trainers.ranks)]
    address = await sender.call(TrainActor.listen, index)
    joining = replica.within(limit, replica.call(RolloutActor.connect, address))
    _, connected = await asyncio.gather(joining, sender.call(TrainActor.connect, index, engine_ranks))
    if not connected:
        raise replica.lose("could not be linked to its trainer.", raised=True)


async def unlink(trainers: Trainers, index: int) -> None:
    """Ends a transfer that is waiting for a lost replica."""
    await asyncio.gather(*(rank.call(TrainActor.disconnect, index) for rank in trainers.ranks))


async def transfer(trainers: Trainers, targets: dict[int, Replica], limit: float) -> None:
    """Each target serves the new version once all its ranks have confirmed it. The caller holds `trainers.lock`."""
    count = len(trainers.ranks)
    sending = asyncio.gather(
        *(
            rank.call(TrainActor.send_weights, trainers.version, [index for index in targets if index % count == i])
            for i, rank in enumerate(trainers.ranks)
        )
    )
    loads = (replica.within(limit, replica.call(RolloutActor.load_weights)) for replica in targets.values())
    loaded, sent = await asyncio.gather(despite_failures(loads), sending)
    for (index, replica), receipts in zip(targets.items(), loaded):
        receipt, broken_links = sent[index % count]
        if receipts is None or index in broken_links:
            replica.lose("was lost during a weight transfer.")
        elif set(receipts) != {receipt}:
            raise WeightUpdateError(
                f"The weight update did not take on {replica.slot.name}. It was sent {receipt}, and its ranks hold "
                f"{receipts}."
            )
        else:
            replica.serve(trainers.version)
