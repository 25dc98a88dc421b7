"""Agents and environments in worker processes: what a fault costs, and that nothing else differs from threads."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import episode_code as code
import psutil
import pytest
from harness import is_running, wait_for
from scripted import parts, runner_for

from baton.actors.rollout.episodes.hosting.pool import EpisodePool, History
from baton.actors.rollout.episodes.hosting.remote import EpisodeWorker
from baton.actors.rollout.episodes.task import Task
from baton.actors.rollout.server.endpoint import Endpoint
from baton.config.schema import RolloutConfig
from baton.errors import ConfigError
from baton.types import GroupRequest

MOVE = '<tool_call>{"name": "move", "arguments": {}}</tool_call>'


@pytest.fixture
def play(model_folder):
    """play(rows, rows, ..., **rollout) plays the rows of each list together, and one list after another."""

    def run(*rounds, replies=("Yes.",), **rollout):
        config, engine, prompter = parts(model_folder(stops=0), replies, **{"run_in": "auto"} | rollout)

        async def main():
            runner, played = runner_for(config, engine, prompter), []
            if config.rollout.agent:
                runner.endpoint = Endpoint(config.rollout, config.model.name, engine, prompter)
                await runner.endpoint.start("127.0.0.1")
            runner.start()
            for rows in rounds:
                requests = [GroupRequest(1, i, i, row, "Go.", range(1), (i,), 1.0) for i, row in enumerate(rows)]
                played += await asyncio.gather(*(runner.run(request, 0) for request in requests))
            await runner.close()
            if runner.endpoint:
                await runner.endpoint.close()
            return played

        before = set(psutil.Process().children())
        played = asyncio.run(main())
        assert set(psutil.Process().children()) <= before
        return played

    return run


def wait_until_ended(pids):
    for pid in map(int, pids.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            wait_for(lambda process=process: not is_running(process), 30)


AGENT, ENVIRONMENT = {"agent": code.faulty_agent}, {"environment": code.Faulty}
TIMEOUT = "It ran past rollout.episode_timeout"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("driver", "fault", "cause"),
    [
        (AGENT, "gil", TIMEOUT),
        (AGENT, "leak", "It used more than rollout.episode_memory_gb (0.2)"),
        (AGENT, "exit", "Its process died with status 3"),
        (ENVIRONMENT, "gil", TIMEOUT),
        (ENVIRONMENT, "loop", TIMEOUT),
        (ENVIRONMENT, "leak", "It used more than rollout.episode_memory_gb (0.2)"),
        (ENVIRONMENT, "segfault", "in misbehave"),
        ({"environment": code.FaultyAsync}, "hang", TIMEOUT),
    ],
    ids=lambda value: next(iter(value.values())).__name__ if isinstance(value, dict) else value.split()[-1],
)
def test_a_fault_costs_its_own_episode_and_leaves_no_process(play, tmp_path, driver, fault, cause):
    good, bad = ({"fault": each, "folder": str(tmp_path)} for each in (None, fault))
    limits = {"episode_timeout": 2.5} if cause == TIMEOUT else {"episode_memory_gb": 0.2}
    culprit, *others = (
        episode for episode, _ in play([bad, good, good, good], [good], error_reward=-1, **driver, **limits)
    )
    assert cause in culprit.error and culprit.error_reward == -1
    assert [(each.error, each.turns, *each.scores.values()) for each in others] == [(None, 1, 1.0)] * 4
    wait_until_ended(tmp_path / "pids")


@pytest.mark.slow
def test_a_method_that_another_episode_held_up_is_not_said_to_have_timed_out(play, tmp_path):
    """The worker thaws after the time limit of a call, and long before it would be killed."""
    rows = [{"fault": fault, "folder": str(tmp_path)} for fault in ("freeze", None)]
    (culprit, _), (bystander, transcript) = play(
        rows, replies=[MOVE, "Done."], environment=code.FaultyMethods, max_turns=2, tool_timeout=2
    )
    assert "ran past rollout.tool_timeout" in culprit.tool_failures["move"]
    assert (bystander.tool_errors, transcript.messages[-2]["content"]) == (0, "Moved.")


@pytest.mark.slow
def test_a_slow_leak_costs_no_episode(play):
    episodes = [episode for episode, _ in play(*[[{}]] * 8, environment=code.SlowLeak, episode_memory_gb=0.25)]
    assert [episode.error for episode in episodes] == [None] * 8
    assert 1 < len({episode.scores["environment"] for episode in episodes}) < 8


def test_while_all_workers_are_spent_the_oldest_gets_no_episode_so_that_it_can_be_replaced():
    pool = EpisodePool(RolloutConfig(), str)
    older, newer = pool._workers = [
        SimpleNamespace(is_shared=True, alive=True, is_spent=True, is_frozen=False, seats=[None] * count)
        for count in (1, 5)
    ]
    assert pool._worker_for(None, History()) is newer
    newer.is_frozen = True
    assert pool._worker_for(None, History()) is older


def test_a_worker_is_killed_even_if_the_episode_that_stops_it_is_cancelled():
    async def main():
        worker = EpisodeWorker(RolloutConfig(environment=code.Counting))
        await worker.ready
        stopping = asyncio.create_task(worker.process.stop("Frozen.", [worker.process._process.pid]))
        await asyncio.sleep(0)
        stopping.cancel()
        return await asyncio.wait_for(asyncio.shield(worker.ended), 20)

    assert asyncio.run(main()).startswith("Frozen.")


REPLICA = """
import asyncio, sys, episode_code
from baton.actors.rollout.episodes.hosting.remote import EpisodeWorker
from baton.config.schema import RolloutConfig

async def main():
    worker = EpisodeWorker(RolloutConfig(environment=episode_code.Faulty))
    seat = worker.take_seat()
    await worker.ready
    await seat.reset({"row": {}, "fault": "gil", "folder": sys.argv[1]})
    await seat.step("")

asyncio.run(main())
"""


def test_a_spinning_worker_and_its_child_end_when_the_replica_is_killed(tmp_path):
    (tmp_path / "bystander").touch()
    pids = tmp_path / "pids"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", REPLICA, tmp_path], env=variables) as replica:
        try:
            wait_for(lambda: pids.exists() and pids.read_text(), 60)
        finally:
            replica.kill()
    wait_until_ended(pids)


@pytest.mark.parametrize(
    ("driver", "replies", "endings"),
    [
        ({"agent": code.agent}, ["One.", "Three."], ["stop"] * 3),
        ({"agent": code.async_agent}, ["One.", "Three."], ["stop"] * 3),
        ({"environment": code.Ledger}, ["One.", "Three."], ["max_turns", "exception", "exception"]),
        ({"environment": f"{code.__file__}:Methods"}, [MOVE, "Done."], ["stop"] * 3),
    ],
    ids=["agent", "async agent", "turns", "methods"],
)
def test_episodes_in_processes_equal_those_on_threads(play, driver, replies, endings):
    def results(run_in):
        played = play([{"number": n} for n in (1, 2, 3)], replies=replies, max_turns=2, run_in=run_in, **driver)
        assert [episode.ending for episode, _ in played] == endings
        return [
            (
                episode,
                [(message["role"], message["content"]) for message in transcript.messages],
                [(each.token_ids.tolist(), each.loss_mask.tolist()) for each in transcript.sequences],
            )
            for episode, transcript in played
        ]

    assert results("processes") == results("threads")


def test_episodes_share_their_modules_state_in_another_process(play):
    played = play([{}] * 3, [{}] * 3, environment=code.Counting)
    assert sorted(episode.scores["environment"] for episode, _ in played) == [1, 2, 3, 4, 5, 6]
    assert code.PLAYED == []


def test_a_static_method_runs_beside_the_others_and_holds_none_up_after_its_time_limit(play):
    replies = [MOVE.replace("move", name) for name in ("peek", "wait")]
    ((episode, transcript),) = play(
        [{}], replies=["".join(replies), "Done."], environment=code.Static, max_turns=2, tool_timeout=1
    )
    assert [message["content"] for message in transcript.messages[2:4]] == ['["reset"]', "Error: timed out after 1 s."]
    assert episode.scores == {"environment": 1}


def test_code_in_a_worker_can_run_an_event_loop_as_it_is_imported_and_can_interrupt_its_children(play, tmp_path):
    (tmp_path / "shell.py").write_text(f"""
import asyncio, os, signal, subprocess
if os.getpid() != {os.getpid()}:
    asyncio.run(asyncio.sleep(0))
class Shell:
    def step(self, reply):
        with subprocess.Popen(["sleep", "5"]) as command:
            command.send_signal(signal.SIGINT)
        return "", command.returncode == -signal.SIGINT, True
""")
    ((episode, _),) = play([{}], environment=f"{tmp_path}/shell.py:Shell")
    assert (episode.error, episode.scores) == (None, {"environment": 1})


def test_a_class_that_no_module_holds_reaches_a_worker_with_its_closure(play):
    prize = [0.25]

    class Local:
        async def step(self, reply):
            return "", prize[0], True

    ((episode, _),) = play([{}], environment=Local, run_in="processes")
    assert episode.scores == {"environment": 0.25}


def test_code_that_a_worker_cannot_import_fails_its_episodes_with_advice_and_no_penalty(play, tmp_path):
    (tmp_path / "once.py").write_text(f"import os\nassert os.getpid() == {os.getpid()}, 'Taken.'\ndef play(): pass")
    ((episode, _),) = play([{}], agent=f"{tmp_path}/once.py:play", error_reward=-1)
    assert "Taken." in episode.error and "rollout.run_in: threads" in episode.error and episode.error_reward is None


def test_code_that_needs_threads_stays_on_them_and_the_note_says_why(tmp_path):
    def note(lent=False, **rollout):
        task = Task(RolloutConfig(max_turns=2, **rollout), lent)
        assert task.in_processes == ("on threads" not in task.notes[-1])
        return task.notes[-1]

    def late_import():
        import ray

        return ray.get_actor("scores")

    lock = threading.Lock()
    (tmp_path / "asks_ray.py").write_text("def score():\n    import ray\n")
    (tmp_path / "game.py").write_text("from asks_ray import score\ndef play(): score()")
    assert "in 1 worker process for each replica" in note(environment=code.Counting)
    assert "may share state with rollout.tools" in note(environment=code.Counting, tools=[code.count])
    assert "in 1 worker process" in note(environment=code.Counting, tools=[code.count], run_in="processes")
    assert "a reward takes `environments`" in note(lent=True, environment=code.Methods)
    assert "cannot be pickled" in note(agent=lambda: lock)
    assert "it uses Ray" in note(agent=late_import)
    assert "it uses Ray" in note(agent=f"{tmp_path}/game.py:play")
    with pytest.raises(ConfigError, match=r"rollout\.run_in: .* a reward takes `environments`"):
        note(lent=True, environment=code.Methods, run_in="processes")
