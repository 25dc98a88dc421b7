"""Users' tools, environments, agents and rewards: the ways in which they are written, and in which they fail."""

import asyncio
import math
import signal
import threading

import openai
import pytest
from scripted import parts, play

from baton.actors.rollout.episodes import user_calls
from baton.actors.rollout.episodes.task import Task
from baton.actors.rollout.episodes.tools import Toolbox
from baton.algorithms.advantages import weighted_rewards
from baton.config.schema import RolloutConfig
from baton.controller.health import Health
from baton.types import Batch, Episode

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {}}}]


def call(name):
    return f'<tool_call>{{"name": "{name}"}}</tool_call>'


def warnings_about(config, *steps):
    said = []
    health = Health(config, lambda _, message: said.append(message))
    for step, episodes in enumerate(steps, 1):
        health.check_episodes(Batch(step, episodes, []))
    return said


def strict_agent(base_url, model, messages):
    with openai.OpenAI(base_url=base_url, api_key="x") as client:
        (asked,) = (
            client.chat.completions.create(model=model, messages=messages, tools=TOOLS).choices[0].message.tool_calls
        )
    return {"search": 1.0}[asked.function.name]


def test_a_crash_that_the_policy_caused_is_unscored_with_a_warning_that_says_so(model_folder):
    config, *rest = parts(model_folder(stops=0), [call("serch")], agent=strict_agent)
    ((episode, _),) = play(config, *rest)
    assert (episode.ending, episode.tool_calls) == ("exception", 1)
    assert math.isnan(weighted_rewards([episode], {})[0])
    (warning,) = warnings_about(config, [episode])
    assert "set rollout.error_reward" in warning
    assert "KeyError: 'serch'" in warning


def test_error_reward_scores_a_crash_after_a_reply_but_not_one_before(model_folder):
    def never_asks():
        raise OSError("no sandbox")

    setups = [
        parts(model_folder(stops=0), [call("serch")], agent=agent, error_reward=-1.0)
        for agent in (strict_agent, never_asks)
    ]
    after, before = weighted_rewards([play(*setup)[0][0] for setup in setups], {})
    assert after == -1
    assert math.isnan(before)


def test_a_reward_that_is_always_zero_is_named_once(load):
    config = load("", "rewards=[gsm8k, format, unfinished]")
    step = [Episode(1, 0, 0, i, scores={"gsm8k": float(i), "format": 0.0, "unfinished": 0.0}) for i in range(2)]
    (warning,) = warnings_about(config, *[step] * 6)
    assert "'format' has given every episode so far 0" in warning


def test_a_tools_first_failure_is_shown_with_its_traceback(model_folder):
    def query():
        signal.signal(signal.SIGALRM, signal.SIG_IGN)

    config, *rest = parts(model_folder(stops=0), [call("query"), "Sorry."], tools=[query], max_turns=2)
    (warning,) = warnings_about(config, [episode for episode, _ in play(config, *rest, count=3)])
    for text in (
        "The tool 'query' failed",
        "test_user_failures.py",
        "signal only works in main thread",
        "rollout.tool_timeout",
    ):
        assert text in warning


def test_a_traceback_does_not_show_a_secret(model_folder):
    class Leaky:
        def step(self, reply):
            raise OSError("401 for hunter2-hunter2 at db://me:pa55@host")

    config, *rest = parts(model_folder(stops=0), ["Yes."], environment=Leaky)
    config.env = {"API_KEY": "hunter2-hunter2"}
    assert play(config, *rest)[0][0].error.endswith("OSError: 401 for *** at db://me:***@host")


def test_a_tool_may_return_content_parts():
    def look():
        return [{"type": "text", "text": "Two "}, {"type": "text", "text": "hits."}]

    def rows():
        return [{"type": "text", "size": 3}]

    box = Toolbox([look, rows], 5)
    assert asyncio.run(box.call("look", {})) == ("Two hits.", False)
    assert asyncio.run(box.call("rows", {})) == ('[{"type": "text", "size": 3}]', False)


def test_an_async_tool_that_never_awaits_holds_up_no_later_call():
    release = threading.Event()

    async def spin():
        release.wait(20)

    async def quick():
        return "done"

    box = Toolbox([spin, quick], 0.5)
    try:
        assert "timed out" in asyncio.run(box.call("spin", {}))[0]
        assert asyncio.run(box.call("quick", {})) == ("done", False)
        assert user_calls.blocked_by() == "spin"
    finally:
        release.set()


class Documented:
    def reset(self):
        pass

    def step(self, action: str):
        """Plays a move.

        Args:
            action: The move.
        """
        return "", 1.0, True


def test_the_kind_of_an_environment_is_said_where_it_is_a_guess_and_can_be_set(model_folder):
    assert "set rollout.environment_kind" in Task(RolloutConfig(environment=Documented, max_turns=2)).notes[0]
    setup = parts(model_folder(stops=0), ["e4"], environment=Documented, environment_kind="turns")
    assert play(*setup)[0][0].scores == {"environment": 1.0}


@pytest.mark.parametrize(("n", "turns", "ending"), [(2, 2, "max_turns"), (4, 0, "exception")])
def test_each_of_an_agents_n_replies_is_a_turn(model_folder, n, turns, ending):
    def greedy(base_url, model, messages):
        with openai.OpenAI(base_url=base_url, api_key="x") as client:
            while True:
                client.chat.completions.create(model=model, messages=messages, n=n)

    ((episode, _),) = play(*parts(model_folder(stops=0), ["Yes."], agent=greedy, max_turns=3))
    assert (episode.turns, episode.ending) == (turns, ending)
