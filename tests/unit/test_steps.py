"""The real loop, session and dispatcher, over actors that are plain objects: which draws each step gets, in which
order and how stale, what the trainers are sent, and what is refused."""

import asyncio
import copy
import json
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import closing, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from baton import BatonError, RolledBack
from baton.controller.checkpoints.store import Checkpoint
from baton.controller.data.sets import CheckedRows
from baton.controller.fleet_calls import FleetCalls
from baton.controller.loop import train_to_the_end
from baton.controller.preflight.inputs import Checked
from baton.controller.run import Run
from baton.controller.schedule.dispatch import Dispatcher, WorkerLost
from baton.controller.signals import ControllerLoop
from baton.controller.step.builtin import built_in_step
from baton.controller.step.calling import own_step
from baton.types import Episode, StepResult, Stored

ROWS, TOKENS = 1000, 3


async def nothing(*_):
    return {}


async def pause(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


class Replica:
    """Its episodes finish in random orders. Groups are flat on the `flat` rows, and unscored on every fifth of those."""

    def __init__(self, world):
        self.world, self.version = world, None

    async def generate(self, request, finished):
        world, version = self.world, self.version
        for index in world.rng.sample(request.indices, len(request.indices)):
            await pause(int(world.rng.paretovariate(0.8)) % 200)
            if world.rng.random() < world.replica_failure_rate:
                raise WorkerLost("rollout", "died")
            score = (0 if request.row % 5 else None) if request.row in world.flat else index
            facts = {"oldest_version": version, "sampled_tokens": TOKENS, "scores": {"r": score}}
            extras = {"seed": request.seed, "prompt": request.prompt}
            finished([Episode(request.step, request.row, request.group, index, extras=extras, **facts)])
        world.requests.append(request)
        return [Stored(request.seed, index) for index in request.indices]


class World:
    """The fleet, its trainers, its recovery and the saver, all in one."""

    def __init__(self, seed=0, replicas=1, capacity=100, flat=(), replica_failure_rate=0, dies_at=(), saved=None):
        self.rng, self.flat, self.replica_failure_rate = random.Random(seed), flat, replica_failure_rate
        self.replicas, self.capacity, self.dies_at = [Replica(self) for _ in range(replicas)], capacity, list(dies_at)
        self.fleet = self.trainers = self
        self.saved = dict(saved or {0: Checkpoint(0, 0, {})})
        self.batches, self.options, self.logged, self.requests, self.lagging = {}, {}, {}, [], []
        self.dispatcher, self.has_diverged, self.killed_replicas, self.overlaps = None, False, False, False
        self.prepare_to_sample = self.publish
        self.wait = self.review = nothing
        self.usage = self.replace_blocked = self.account_for = self.abandon = self.stop_training_ahead = nothing

    async def start(self):
        await self.close()
        self.version = max(self.saved)
        for replica in self.replicas:
            replica.version = None
        self.dispatcher = Dispatcher(lambda: self.replicas, self.capacity)
        await self.publish()
        return self.saved[self.version]

    async def close(self):
        if self.dispatcher:
            self.dispatcher.close()

    def watching(self, work):
        return work(self)

    async def publish(self):
        async def catch_up(replica):  # as a replaced replica does, some time after the others
            await pause(self.rng.randrange(100))
            replica.version = self.version
            self.dispatcher.pump()

        self.lagging += [asyncio.create_task(catch_up(replica)) for replica in self.replicas]

    def kill_replicas(self):
        self.killed_replicas = True

    async def train(self, batch, options):
        await pause(self.rng.randrange(50))
        if self.dies_at and self.dies_at[0] == batch.step:
            raise WorkerLost(f"train-{self.dies_at.pop(0)}", "died")
        self.batches[batch.step], self.options[batch.step] = batch, options
        self.version += 1
        return StepResult({"grad_norm": 1.0}, [0.0] * len(batch.episodes), list(range(len(batch.episodes))))

    async def save(self, _, progress):
        self.saved[progress.step] = progress
        return True

    async def save_if_due(self, _, progress, last):
        if last or progress.step % self.every == 0:
            await self.save(_, progress)

    save_on_leaving = save

    def run(self, step=None, every=1, size=2, prompts=4, steps=12, passes=None, rows=ROWS, **algorithm):
        train = {"prompts_per_step": prompts, "steps": steps, "passes": passes}
        config = tiny.config("m", rollout={"generations_per_prompt": size}, train=train, algorithm=algorithm)
        config.data.shuffle, self.every = False, every
        source = SimpleNamespace(take=lambda numbers: [{"prompt": f"Row {number}"} for number in numbers])
        checked = Checked(config, None, [CheckedRows(source, np.arange(rows), "", 1)], [], True, {}, [], None)

        async def record(batch, result, metrics, logged, last_step):
            self.logged[batch.step] = logged

        recorder = SimpleNamespace(rewind=nothing, step=record, console=SimpleNamespace(say=print))
        self.events, recorder.event = [], lambda _, message: self.events.append(message)
        with closing(ControllerLoop()) as loop, own_step(step or built_in_step(config)) as call:
            run = Run(checked, recorder, self, FleetCalls(loop, self), loop)
            run.finish = lambda: None
            with loop.stopping_on_signals():
                train_to_the_end(run, call)
        return self

    def trained(self):
        return {
            step: [(e.row, e.group, e.index, e.dropped, e.extras["seed"]) for e in batch.episodes]
            for step, batch in self.batches.items()
        }


@pytest.fixture(autouse=True)
def _no_object_store(monkeypatch):
    monkeypatch.setattr("ray.put", lambda value: value)


@pytest.mark.parametrize("seed", range(60))
def test_groups_stay_whole_and_ordered_the_bound_holds_and_each_is_trained_once(seed):
    rng = random.Random(seed)
    steps, groups, size, bound = 8, rng.randint(1, 5), rng.randint(2, 6), rng.randint(0, 3)
    world = World(seed, rng.randint(1, 4), rng.randint(1, 20), replica_failure_rate=rng.choice([0, 0.05]))
    batches = world.run(steps=steps, prompts=groups, size=size, max_staleness=bound).batches.values()

    expected = [(row, index) for row in range(steps * groups) for index in range(size)]
    assert [(episode.row, episode.index) for batch in batches for episode in batch.episodes] == expected
    assert [(seed[-1], index) for batch in batches for seed, index in batch.transcripts] == expected
    assert all(0 <= batch.step - 1 - e.oldest_version <= bound for batch in batches for e in batch.episodes)
    assert sorted((request.row, index) for request in world.requests for index in request.indices) == expected


@pytest.mark.parametrize("refills", [0, 1, 3])
@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_every_draw_is_trained_once_or_dropped_with_its_reason(share, staleness, refills):
    flat, drawn = set(np.flatnonzero(np.random.default_rng(0).random(ROWS) < share).tolist()), []
    world = World(flat=flat).run(refills=refills, max_staleness=staleness)
    for step, batch in world.batches.items():
        groups = batch.episodes[::2]
        drawn += [e.row for e in groups]
        assert drawn == list(range(world.saved[step].position))
        assert [seed[-1] for seed, _ in batch.transcripts] == [e.row for e in batch.episodes]
        assert [(e.step, e.group, e.index) for e in batch.episodes] == [
            (step, group, i) for group in range(len(groups)) for i in range(2)
        ]
        assert all(step - 1 - e.oldest_version <= staleness for e in groups)
        varied = [e.row for e in groups if e.row not in flat]
        why = {row: "flat" if row % 5 else "unscored" for row in flat} | dict.fromkeys(varied[4:], "surplus")
        reasons = [why.get(e.row) for e in groups]
        assert [e.dropped for e in groups] == (reasons if refills else [None] * 4)
        assert len(groups) <= 4 * (refills + 1)
        assert len(varied) >= 4 or len(groups) >= 4 + refills
        assert len(groups) == 4 or share


def test_a_resumed_run_draws_what_the_first_would_have():
    flat = set(range(0, ROWS, 3))
    whole = World(flat=flat).run(refills=3)
    resumed = World(flat=flat, saved={5: whole.saved[5]}).run(refills=3)
    assert resumed.trained() == {step: trained for step, trained in whole.trained().items() if step > 5}


def restless(session):
    """Its draws and its own rows depend on its state, and it swallows every exception."""
    try:
        count = session.state.setdefault("counts", [1])[-1] % 3 + 1
        rows = session.draw(count)
        groups = session.sample(rows) + session.sample([rows[0], {"prompt": "Mine"}], generations=3)
        session.state["counts"].append(count + sum(episode.row or 0 for group in groups for episode in group))
        session.log({"count": count})
        session.train([group[0] for group in groups], loss="cross_entropy")
    except Exception:
        pass


@pytest.mark.parametrize("staleness", [0, 2])
def test_after_rollbacks_a_step_of_ones_own_has_the_same_draws_seeds_and_state(staleness):
    calm = World().run(restless, every=3, max_staleness=staleness)
    troubled = World(seed=1, dies_at=[2, 6, 5, 11]).run(restless, every=3, max_staleness=staleness)
    assert troubled.dies_at == []
    assert (troubled.trained(), troubled.saved, troubled.logged) == (calm.trained(), calm.saved, calm.logged)
    assert len(calm.saved[12].state["counts"]) == 13
    seeds = Counter((e.extras["seed"], e.index) for batch in calm.batches.values() for e in batch.episodes)
    assert set(seeds.values()) == {1}


def test_a_rollback_names_its_step():
    seen = []

    def step(session):
        try:
            session.train(session.sample(session.draw()))
        except RolledBack as rollback:
            seen.append((session.step, rollback.step))
            raise

    World(dies_at=[6]).run(step, every=4)
    assert seen == [(6, 4)]


def test_a_step_of_ones_own_is_sampled_ahead_within_the_bound():
    world = World().run(lambda session: session.train(session.sample(session.draw(3), 5)), max_staleness=2)
    ages = {batch.step - 1 - e.oldest_version for batch in world.batches.values() for e in batch.episodes}
    assert max(ages) == 2
    assert sum(len(request.indices) for request in world.requests) == 12 * 3 * 5


def test_rows_that_a_step_changes_are_sampled_as_changed():
    def step(session):
        rows = session.draw()
        for row in rows * (session.step % 2 == 0):
            row["prompt"] += " with a hint"
        session.train(session.sample(rows))

    for number, batch in World().run(step, max_staleness=1).batches.items():
        assert [e.extras["prompt"] for e in batch.episodes] == [
            f"Row {e.row}" + " with a hint" * (number % 2 == 0) for e in batch.episodes
        ]


def test_draws_that_were_submitted_and_not_collected_are_drawn_again_after_a_resume():
    async def step(session):
        waiting = session.state.get("next") or session.submit(session.draw())
        session.state["next"] = session.submit(session.draw())
        session.train(await waiting)

    world = World(dies_at=[6]).run(step, every=4, max_staleness=1)
    assert [world.saved[number].position for number in (4, 8, 12)] == [16, 32, 48]
    assert [e.row for batch in world.batches.values() for e in batch.episodes[::2]] == list(range(48))


def test_the_last_batch_of_a_pass_is_cut_short():
    world = World().run(passes=1.5, rows=7, steps=3)
    assert [e.row for batch in world.batches.values() for e in batch.episodes[::2]] == [*range(7), 0, 1, 2]
    assert world.saved[3].draws_cut == 2


def test_a_copy_of_an_episode_has_its_own_reward_and_stands_for_the_original():
    def step(session):
        (group,) = session.sample(session.draw(1))
        copies = list(map(copy.copy, group))
        copies[0].reward = np.float32(100)
        session.train(copies if session.step == 1 else group)

    batches = World().run(step, steps=2).batches
    assert [[e.given_reward for e in batches[number].episodes] for number in (1, 2)] == [[100, None], [None, None]]


def test_groups_of_one_are_warned_of_once():
    world = World().run(lambda session: session.train([group[0] for group in session.sample(session.draw())]))
    (warning,) = world.events
    assert "no baseline" in warning


def test_each_value_stays_with_its_episode_and_unused_episodes_are_recorded():
    def loss(logprobs, advantages, weight):
        return -logprobs * advantages * weight

    def step(session):
        a, b, _ = session.sample(session.draw(3))
        b[0].reward = 7
        chosen = [b[2], a[1], b[0], b[2]]
        session.train(chosen, [1, 2, [3, 4, 5], 6], loss, weight=np.array([10, 20, 30, 40]))
        assert (a[1].advantage, b[0].reward) == (5, 7)

    world = World().run(step, steps=1, size=3)
    options, episodes = world.options[1], world.batches[1].episodes
    found = zip(episodes, world.batches[1].transcripts, options.advantages, options.columns["weight"])
    assert [(e.group, e.row, stored.place, e.dropped, np.sum(a), w) for e, stored, a, w in found if w] == [
        (0, 1, 2, None, 1, 10),
        (0, 1, 0, None, 12, 30),
        (0, 1, 2, None, 6, 40),
        (1, 0, 1, None, 2, 20),
    ]
    assert Counter(e.row for e in episodes if e.dropped == "unused") == {1: 1, 0: 2, 2: 3}
    assert [(e.group, e.index) for e in episodes] == sorted({(e.group, e.index) for e in episodes})
    assert [e.given_reward for e in episodes if e.given_reward] == [7]


def test_advantages_may_be_nested_as_the_groups_are_or_flat():
    def step(session):
        values = np.arange(8.0)
        session.train(session.sample(session.draw()), values.reshape(4, 2) if session.step == 1 else values.tolist())

    options = World().run(step, steps=2).options
    assert options[1].advantages == options[2].advantages == list(range(8))


def keeps(key, value):
    def step(session, groups):
        session.state[key] = value
        session.train(groups)

    return step


MISTAKES = {
    "without calling session.train": lambda session, groups: None,
    "called twice": lambda session, groups: [session.train(groups) for _ in range(2)],
    "has 3 entries, but there are 8 episodes": lambda session, groups: session.train(groups, [1, 2, 3]),
    "has 4 entries, but there are 8 episodes": lambda session, groups: session.train(groups, [1, 2, 3, 4]),
    r"episode 0 has shape \(2,\).* 3 trained tokens": lambda session, groups: session.train(groups, [[1, 2]] * 8),
    "episode 7 is not finite": lambda session, groups: session.train(groups, [0] * 7 + [np.nan]),
    "episode 0 must be a number.* str": lambda session, groups: session.train(groups, ["1"] * 8),
    "an entry for each episode": lambda session, groups: session.train(groups, 1.0),
    "found a single episode": lambda session, groups: session.train(groups[0][0]),
    "found dict": lambda session, groups: session.train([{"text": "Hi"}]),
    "found Pending": lambda session, groups: session.train(session.submit(session.draw())),
    "Did you mean 'cross_entropy'": lambda session, groups: session.train(groups, loss="crossentropy"),
    "advantage": lambda session, groups: session.train(groups, advantage=[1] * 8),
    "would have no effect": lambda session, groups: session.train(groups, [1] * 8, "cross_entropy"),
    "cannot be sent to the trainers": lambda session, groups: session.train(groups, loss=lambda logprobs: session),
    "Expected a list of rows": lambda session, groups: session.sample(["Hello"]),
    "no column 'prompt'": lambda session, groups: session.sample([{"question": "Hello"}]),
    "`count` must be a whole number": lambda session, groups: session.draw(0),
    "`generations` must be a whole number": lambda session, groups: session.sample(session.draw(), 2.5),
    "There is no teacher": lambda session, groups: session.logprobs(groups, "teacher"),
    "Did you mean 'reference'": lambda session, groups: session.logprobs(groups, "refrence"),
    "no data.eval": lambda session, groups: session.evaluate(),
    "'note' must be one number": lambda session, groups: session.log({"note": "0.5"}),
    "Did you mean 'reward'": lambda session, groups: groups[0][0].rewards,
    r"state\['a'\]\[0\] is of type tuple": keeps("a", [(1, 2)]),
    "has the key 1": keeps("seen", {1: 2}),
    "is of type defaultdict": keeps("seen", defaultdict(int)),
    "ZeroDivisionError": lambda session, groups: 1 / 0,
    "SystemExit": lambda session, groups: exit(0),
}
AFTER_THE_STEP = ("without calling", "state", "has the key", "is of type")
AFTER_THE_UPDATE = ("called twice", *AFTER_THE_STEP[1:])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_the_users_line_and_the_steps_before_it_are_saved(message, is_async):
    def step(session):
        groups = session.sample(session.draw())
        return MISTAKES[message](session, groups) if session.step == 3 else session.train(groups)

    async def async_step(session):
        step(session)

    world = World()
    with pytest.raises(BatonError, match=message) as raised:
        world.run(async_step if is_async else step, every=50)
    assert "return MISTAKES[message]" in str(raised.value) or message.startswith(AFTER_THE_STEP)
    assert max(world.saved) == (0 if message.startswith(AFTER_THE_UPDATE) else 2)


def test_an_old_episode_is_refused_for_a_policy_gradient_but_not_for_cross_entropy():
    def replay(loss):
        kept = []

        def step(session):
            kept.extend(session.sample(session.draw()))
            session.train(kept, loss=loss)

        return step

    assert len(World().run(replay("cross_entropy"), steps=3).batches[3].episodes) == 24
    with pytest.raises(BatonError, match=r"weights of step 0 sampled, and algorithm.max_staleness is 0"):
        World().run(replay(None))


@pytest.mark.parametrize("trains_first", [False, True])
def test_a_run_that_its_step_stopped_stays_stopped_until_train_steps_is_changed(trains_first):
    def step(session):
        if session.step != 3 or trains_first:
            session.train(session.sample(session.draw()))
        if session.step == 3:
            session.stop()

    stopped = World().run(step, every=50)
    last = 2 + trains_first
    assert max(stopped.saved) == max(stopped.batches) == last
    assert World(saved=stopped.saved).run(step).batches == {}
    assert list(World(saved=stopped.saved).run(steps=5).batches) == list(range(last + 1, 6))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("after_training", [False, True])
def test_a_signal_saves_the_last_whole_step_with_its_own_state(after_training, is_async):
    def step(session):
        session.state["begun"] = session.step
        if session.step == 3 and not after_training:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.5 if is_async else 60)
        session.train(session.sample(session.draw()))
        if session.step == 3:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.5 * is_async)
            session.sample(session.draw())
        session.state["ended"] = session.step

    async def async_step(session):
        step(session)

    world = World()
    with pytest.raises(KeyboardInterrupt):
        world.run(async_step if is_async else step, every=50)
    last = 2 + after_training
    assert (max(world.saved), world.version) == (last, last)
    assert json.dumps(world.saved[last].state) == json.dumps({"begun": last, "ended": last})


def test_a_step_that_has_trained_ends_and_is_saved_although_its_replicas_were_killed_for_a_signal(monkeypatch):
    monkeypatch.setattr("baton.controller.fleet_calls._STOP_SECONDS", 0)
    world = World()

    async def slow_usage():
        if world.version == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            while not world.killed_replicas:
                await asyncio.sleep(0.01)
        return {}

    def step(session):
        session.train(session.sample(session.draw()))
        session.state["groups"] = len(session.sample(session.draw(session.step)))

    world.usage = slow_usage
    with pytest.raises(KeyboardInterrupt):
        world.run(step, every=50)
    assert world.saved[3].state == {"groups": 3}


@pytest.mark.parametrize("trouble", ["a lost trainer", "a signal"])
def test_a_task_group_hides_neither_a_rollback_nor_a_signal(trouble):
    async def work(session):
        if session.step == 3 and trouble == "a signal":
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.5)
        session.train(await session.submit(session.draw()))

    async def step(session):
        async with asyncio.TaskGroup() as group:
            group.create_task(work(session))

    world = World(dies_at=[3] * (trouble == "a lost trainer"))
    with pytest.raises(KeyboardInterrupt) if trouble == "a signal" else nullcontext():
        world.run(step, steps=4, every=50)
    assert max(world.saved) == (2 if trouble == "a signal" else 4)


def test_a_rollback_that_is_not_this_runs_is_the_steps_own_error():
    def step(session):
        raise RolledBack(7)

    with pytest.raises(BatonError, match=r"failed at step 1"):
        World().run(step)


def test_a_row_is_scored_as_it_was_when_it_was_submitted():
    def step(session):
        row, waiting = {"prompt": "Hello", "answer": []}, []
        for number in range(5):
            row["answer"].append(number)
            waiting.append(session.submit([row]))
        session.train([group for pending in waiting for group in pending.result()])

    world = World(capacity=1).run(step, steps=1)
    assert sorted(len(request.data["answer"]) for request in world.requests) == [1, 2, 3, 4, 5]


def test_a_submission_that_the_step_lets_go_of_is_not_drawn_again():
    def step(session):
        session.submit(session.draw())
        session.train(session.sample(session.draw()))

    assert World(dies_at=[4]).run(step, every=3).trained() == World().run(step).trained()


@pytest.mark.parametrize("where", ["the config", "the step"])
def test_a_loss_is_read_from_its_file_once(tmp_path, where):
    (file := tmp_path / "loss.py").write_text("def loss(logprobs, advantages):\n    return -advantages * logprobs\n")
    in_config, in_step = (f"{file}:loss", None) if where == "the config" else (None, f"{file}:loss")

    def step(session):
        session.train(session.sample(session.draw()), loss=in_step)
        file.unlink(missing_ok=True)

    assert len(World().run(step, steps=3, loss=in_config).batches) == 3
