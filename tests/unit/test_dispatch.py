"""The real loop and dispatcher, over replicas whose episodes finish in random orders."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from baton.actors.rollout.outbox import Outbox
from baton.config.schema import AlgorithmConfig, Config
from baton.controller.loop import train_steps
from baton.controller.schedule.admission import Feed
from baton.controller.schedule.dispatch import Dispatcher, WorkerLost
from baton.types import Episode, GroupRequest


class Replica:
    def __init__(self, rng, failure_rate=0.0):
        self.rng, self.failure_rate, self.version, self.requests = rng, failure_rate, 0, []

    async def generate(self, request, finished):
        self.requests.append(request)
        version = self.version
        for index in self.rng.sample(request.indices, len(request.indices)):
            for _ in range(int(self.rng.paretovariate(0.8)) % 200):
                await asyncio.sleep(0)
            if self.rng.random() < self.failure_rate:
                raise WorkerLost("rollout", "died")
            finished([Episode(request.step, request.row, request.group, index, oldest_version=version)])
        return [(request.row, index) for index in request.indices]


def block(step, groups, size):
    return [GroupRequest(step, g, (step - 1) * groups + g, {}, "", range(size), (), 1.0) for g in range(groups)]


@pytest.mark.parametrize("seed", range(60))
def test_groups_stay_whole_and_ordered_the_bound_holds_and_each_is_trained_once(seed):
    rng = random.Random(seed)
    steps, groups, size, bound = 8, rng.randint(1, 5), rng.randint(2, 6), rng.randint(0, 3)
    replicas, trained = [Replica(rng, rng.choice([0, 0.05])) for _ in range(rng.randint(1, 4))], []

    async def nothing(*_):
        pass

    async def train(batch):
        trained.append(batch)
        for _ in range(rng.randrange(50)):
            await asyncio.sleep(0)
        fleet.version += 1

    async def catch_up(replica):  # as a replaced replica does, some time after the others
        for _ in range(rng.randrange(100)):
            await asyncio.sleep(0)
        replica.version = fleet.version
        fleet.dispatcher.pump()

    async def publish():
        lagging.extend(asyncio.create_task(catch_up(replica)) for replica in replicas)

    lagging = []
    fleet = SimpleNamespace(
        version=0, train=train, publish=publish, dispatcher=Dispatcher(lambda: replicas, rng.randint(1, 20))
    )
    config = Config(model=None, data=None, algorithm=AlgorithmConfig(max_staleness=bound))
    run = SimpleNamespace(config=config, last_step=steps, record=nothing, evaluate_if_due=nothing, save_if_due=nothing)
    run.unless_stopped = run.unless_abandoned = lambda work, *_: work
    prompts = SimpleNamespace(position=0, block=lambda step, _: block(step, groups, size))
    asyncio.run(train_steps(run, fleet, Feed(config, prompts, fleet.dispatcher, 0)))

    expected = [(row, index) for row in range(steps * groups) for index in range(size)]
    assert [(episode.row, episode.index) for batch in trained for episode in batch.episodes] == expected
    assert [place for batch in trained for place in batch.transcripts] == expected
    assert all(0 <= batch.step - 1 - e.oldest_version <= bound for batch in trained for e in batch.episodes)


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


def test_a_group_that_a_reward_compares_is_never_split():
    replicas = [Replica(random.Random(0)) for _ in range(2)]

    async def main():
        await Dispatcher(lambda: replicas, 100, may_split=False).submit(block(1, 1, 8), 0)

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
