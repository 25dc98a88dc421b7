"""Which replica gets which group, and how finished episodes come back."""

import asyncio
import random

import pytest

from baton.actors.rollout.outbox import Outbox
from baton.controller.schedule.dispatch import Dispatcher
from baton.types import Episode, GroupRequest


class Replica:
    def __init__(self, rng):
        self.rng, self.version, self.requests = rng, 0, []

    async def generate(self, request, finished):
        self.requests.append(request)
        version = self.version
        for index in self.rng.sample(request.indices, len(request.indices)):
            for _ in range(int(self.rng.paretovariate(0.8)) % 200):
                await asyncio.sleep(0)
            finished([Episode(request.step, request.row, request.group, index, oldest_version=version)])
        return [(request.row, index) for index in request.indices]


def block(step, groups, size):
    return [GroupRequest(step, g, (step - 1) * groups + g, {}, "", range(size), (), 1.0) for g in range(groups)]


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (4, [[(0, range(8)), (2, range(8))], [(1, range(8)), (3, range(8))]]),
        (1, [[(0, range(4))], [(0, range(4, 8))]]),
    ],
    ids=["AAAA BBBB", "split only when a replica would idle"],
)
def test_requests_are_contiguous_and_go_to_the_least_loaded_replica(groups, expected):
    replicas = [Replica(random.Random(0)) for _ in range(2)]

    async def main():
        await Dispatcher(lambda: replicas, 100).submit(block(1, groups, 8), 0)

    asyncio.run(main())
    assert [[(request.group, request.indices) for request in replica.requests] for replica in replicas] == expected


def test_the_queued_groups_of_a_cancelled_block_are_never_sent():
    replica = Replica(random.Random(0))

    async def main():
        dispatcher = Dispatcher(lambda: [replica], 8)
        dispatcher.submit(block(1, 50, 8), 0).cancel()
        await dispatcher.submit(block(2, 1, 8), 0)

    asyncio.run(main())
    assert [request.step for request in replica.requests] == [1, 2]


def test_a_group_that_a_reward_compares_is_never_split():
    replicas = [Replica(random.Random(0)) for _ in range(2)]

    async def main():
        dispatcher = Dispatcher(lambda: replicas, 100)
        dispatcher.may_split = False
        await dispatcher.submit(block(1, 1, 8), 0)

    asyncio.run(main())
    assert [request.indices for replica in replicas for request in replica.requests] == [range(8)]


@pytest.mark.parametrize(("capacity", "most_messages"), [(1, 600), (256, 18)])
def test_an_outbox_reports_each_episode_once_in_few_messages_and_does_not_wait_for_a_later_step(
    capacity, most_messages
):
    rng, never = random.Random(0), asyncio.Event()

    async def play(request):
        if request.step == 2:
            await never.wait()
        for index in rng.sample(request.indices, len(request.indices)):
            for _ in range(rng.randrange(200)):
                await asyncio.sleep(0)
            yield [(Episode(1, request.row, request.group, index), (request.group, index))]

    async def main():
        outbox, seen, stored, messages = Outbox(play, capacity), [], {}, 0
        outbox.start(dict(enumerate(block(1, 64, 8) + block(2, 1, 8))))
        while len(stored) < 64:
            results, bundle = await asyncio.wait_for(outbox.take(), 10)
            seen += [(ticket, e.index) for ticket, episodes in results.episodes.items() for e in episodes]
            stored |= {ticket: bundle[first : first + 8] for ticket, first in results.complete.items()}
            messages += 1
            assert all((ticket, index) in seen for ticket in results.complete for index in range(8))
        return seen, stored, messages

    seen, stored, messages = asyncio.run(main())
    assert sorted(seen) == [place for ticket in range(64) for place in stored[ticket]]
    assert messages <= most_messages
