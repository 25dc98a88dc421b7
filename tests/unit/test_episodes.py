import asyncio
import json
import random
import runpy
import sys
import threading

import openai
import psutil
import pytest
from harness import ROOT
from scripted import assert_token_exact, parts, play, runner_for

from baton.actors.rollout.episodes.tools import Toolbox
from baton.models.text.tool_calls import parse_calls
from baton.rewards.pool import RewardPool
from baton.types import GroupRequest

CALCULATOR = f"{ROOT}/examples/calculator/tools.py:calculate"
ARGUMENTS = '{"a":6,  "operation":"*","b":7}'  # spaced as no template would write it
HERMES = f'<tool_call>{{"name":"calculate","arguments":{ARGUMENTS}}}</tool_call>'
CALLS = {
    "qwen2_5": HERMES,
    "qwen3": HERMES,
    "qwen3_coder": "<tool_call><function=calculate><parameter=a>6</parameter><parameter=operation>\n*\n</parameter><parameter=b>7</parameter></function></tool_call>",
    "llama3_1": f'{{"name":"calculate","parameters":{ARGUMENTS}}}',
    "smollm2": HERMES,  # its template knows nothing of tools
}


@pytest.fixture
def with_template(model_folder, trl_template):
    return lambda name: model_folder(
        template=trl_template(name), eos="<|eot_id|>" if "llama" in name else "<|im_end|>", stops=0
    )


def tool_agent(base_url, model, messages):
    schemas, function = Toolbox([CALCULATOR], 1).schemas, runpy.run_path(CALCULATOR.split(":")[0])["calculate"]
    with openai.OpenAI(base_url=base_url, api_key="x") as client:
        while (
            reply := client.chat.completions.create(model=model, messages=messages, tools=schemas).choices[0].message
        ).tool_calls:
            (call,) = reply.tool_calls
            messages += [
                reply,
                {"role": "tool", "tool_call_id": call.id, "content": function(**json.loads(call.function.arguments))},
            ]


@pytest.mark.parametrize("driver", [{"tools": [CALCULATOR]}, {"agent": tool_agent}], ids=["tools", "agent"])
@pytest.mark.parametrize("template", CALLS)
def test_a_tool_call_in_the_models_own_form_keeps_its_sampled_tokens(with_template, template, driver):
    config, engine, prompter = parts(
        with_template(template), [CALLS[template], CALLS[template], "It is 42."], max_turns=4, **driver
    )
    ((episode, transcript),) = play(config, engine, prompter)
    assert (episode.ending, episode.turns, episode.error, transcript.text) == ("stop", 3, None, "It is 42.")
    assert [message["content"] for message in transcript.messages if message["role"] == "tool"] == ["42", "42"]
    assert_token_exact(transcript, engine)
    (sequence,) = transcript.sequences
    text, chat = prompter.chat.decode(sequence.token_ids), prompter.chat
    assert text.count(CALLS[template] + chat.tokenizer.eos_token) == 2
    assert text.count(chat.tokenizer.eos_token) == prompter.tools.render(
        transcript.messages, Toolbox([CALCULATOR], 1).schemas, reply=False
    ).count(chat.tokenizer.eos_token)
    assert "Work out one arithmetic operation" in text


class Chatty:
    def step(self, reply):
        return "Go on.", 0.5, False


@pytest.mark.parametrize(
    ("template", "reply", "sequences"),
    [
        ("qwen3", "<think>\nHmm.\n</think>\n\nYes.", 3),
        ("qwen3", "Yes.", 1),
        ("qwen2_5", "<think>Hmm.</think>Yes.", 1),
        ("llama3_1", "  Yes. \n", 1),
        ("olmo3_think", "Hmm.</think>Yes.", 1),
        ("qwen3_5_think", "<think>Hmm.", 1),
    ],
    ids=[
        "reasoning stripped",
        "no reasoning",
        "reasoning kept",
        "reply trimmed",
        "opened by the prompt",
        "opened twice",
    ],
)
def test_a_new_sequence_starts_only_where_the_template_drops_something(with_template, template, reply, sequences):
    config, engine, prompter = parts(with_template(template), [reply], environment=Chatty, max_turns=3)
    ((episode, transcript),) = play(config, engine, prompter)
    assert (episode.finish_reason, episode.scores, len(transcript.sequences)) == (
        "max_turns",
        {"environment": 1.5},
        sequences,
    )
    assert_token_exact(transcript, engine)


def test_a_tools_error_time_out_and_a_malformed_call_go_back_to_the_model(model_folder):
    release = threading.Event()

    def hang():
        release.wait(30)

    async def leave():
        sys.exit(3)

    calls = [
        HERMES.replace("*", "/").replace("7", "0"),
        HERMES.replace("6", '"six"'),
        HERMES.replace("calculate", "nope"),
        "<tool_call>{oops",
    ]
    calls += [f'<tool_call>{{"name": "{name}"}}</tool_call>' for name in ("hang", "leave")]
    config, engine, prompter = parts(
        model_folder(stops=0), [*calls, "Sorry."], tools=[CALCULATOR, hang, leave], max_turns=9, tool_timeout=0.3
    )
    ((episode, transcript),) = play(config, engine, prompter)
    release.set()
    answers = [message["content"] for message in transcript.messages if message["role"] == "tool"]
    for answer, cause in zip(
        answers,
        ["ZeroDivisionError", "a: Input should be", "no tool 'nope'", "malformed", "timed out", "SystemExit"],
        strict=True,
    ):
        assert cause in answer
    assert (episode.ending, episode.tool_errors) == ("stop", 6)
    assert_token_exact(transcript, engine)


def test_a_schema_comes_from_the_signature_and_docstring():
    def find(json: list[int], limit: int = 3):
        """Finds things.

        Args:
            json (list): What to find,
                at length.
            limit: How many.
        """

    assert Toolbox([find], 1).schemas[0]["function"] == {
        "name": "find",
        "description": "Finds things.",
        "parameters": {
            "type": "object",
            "required": ["json"],
            "properties": {
                "json": {"type": "array", "items": {"type": "integer"}, "description": "What to find, at length."},
                "limit": {"type": "integer", "default": 3, "description": "How many."},
            },
        },
    }


def talker(base_url, model, messages, text="Go on."):
    with openai.OpenAI(base_url=base_url, api_key="x") as client:
        for _ in range(50):
            messages += [
                client.chat.completions.create(model=model, messages=messages).choices[0].message,
                {"role": "user", "content": text},
            ]


@pytest.mark.parametrize("driver", [{"environment": Chatty}, {"agent": talker}], ids=["environment", "agent"])
@pytest.mark.parametrize(
    ("limits", "ending"),
    [
        ({"max_turns": 2}, "max_turns"),
        ({"max_turns": 40, "context": 64}, "context_full"),
        ({"max_turns": 9, "max_observation_tokens": 2}, "long_observation"),
    ],
)
def test_a_limit_ends_the_episode_with_its_reason_and_keeps_its_tokens(model_folder, driver, limits, ending):
    config, engine, prompter = parts(model_folder(stops=0), ["Yes."], **driver, **limits)
    ((episode, transcript),) = play(config, engine, prompter)
    assert (episode.ending, episode.error) == (ending, None)
    assert max(len(sequence.token_ids) for sequence in transcript.sequences) <= prompter.chat.max_context
    assert_token_exact(transcript, engine)


def test_a_blocked_episode_holds_up_nobody_and_ends_at_its_time_limit(model_folder):
    release, first, running, closed = threading.Event(), threading.Lock(), [], []

    class Blocking:
        def reset(self, secret):
            self.thread = threading.get_ident()
            running.append(secret)
            assert len(running) <= 3

        def step(self, reply):
            assert threading.get_ident() == self.thread
            if first.acquire(blocking=False):
                release.wait(30)
            running.pop()
            return "", 1.0, True

        async def close(self):
            closed.append(await asyncio.sleep(0))

    setup = parts(model_folder(stops=0), ["Yes."], environment=Blocking, episode_timeout=2, max_concurrent_episodes=3)
    endings = [episode.ending for episode, _ in play(*setup, count=8)]
    release.set()
    assert (endings, len(closed)) == (["stop"] * 7 + ["timeout"], 8)


@pytest.mark.parametrize(("form", "template"), [("hermes", "qwen3"), ("xml", "qwen3_coder"), ("llama3", "llama3_1")])
def test_the_parser_survives_fuzzing(form, template):
    rng, schemas = random.Random(0), Toolbox([CALCULATOR], 1).schemas
    pieces = [
        *'{}[]",:\\ \n',
        "<tool_call>",
        "</tool_call>",
        "</think>",
        "<|python_tag|>",
        "NaN",
        r"\ud800",
        "[" * 5000,
        "9" * 5000,
        '"name"',
        "</parameter>",
    ]
    outcomes = set()
    for _ in range(4000):
        text = CALLS[template]
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice([*pieces, "", CALLS[template]]) + text[at + rng.randrange(5) :]
        parsed = parse_calls(text, form, schemas)
        json.dumps(parsed.calls, allow_nan=False, ensure_ascii=False).encode()
        assert all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in parsed.calls)
        assert parsed.calls or parsed.content == text
        outcomes.add((bool(parsed.calls), bool(parsed.problem)))
    assert outcomes == {(True, False), (False, True), (False, False)}


def test_a_call_may_hold_its_own_closing_tag_and_one_inside_reasoning_is_not_made():
    arguments = {"text": "</tool_call> {"}
    call = f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call>"
    assert parse_calls(f"So: {call}\n{call}", "hermes", []).calls == [("f", arguments)] * 2
    assert parse_calls(f"<think>{call}</think>No.", "hermes", []).calls == []


@pytest.mark.parametrize(
    ("example", "replies", "scores"),
    [
        (
            {"environment": f"{ROOT}/examples/running_total/game.py:RunningTotal"},
            ["3", "It is 6.", "9"],
            {"environment": 2 / 3},
        ),
        ({"agent": f"{ROOT}/examples/agent/agent.py:solve"}, ["It is 3.", "3"], {"agent": 1}),
    ],
)
def test_the_examples_score_a_known_game(model_folder, example, replies, scores):
    ((episode, _),) = play(*parts(model_folder(stops=0), replies, max_turns=3, **example))
    assert episode.scores == scores


def test_a_model_with_no_template_continues_its_own_text(model_folder):
    config, engine, prompter = parts(model_folder(template=None, stops=0), [" Yes."], environment=Chatty, max_turns=3)
    ((_, transcript),) = play(config, engine, prompter)
    assert len(transcript.sequences) == 1
    assert_token_exact(transcript, engine)


def test_a_cancellation_inside_a_tool_is_that_tools_error():
    async def impatient():
        (task := asyncio.create_task(asyncio.sleep(9))).cancel()
        await task

    assert asyncio.run(Toolbox([impatient], 5).call("impatient", {})) == (
        "Error: RuntimeError: CancelledError() was raised",
        True,
    )


def test_with_no_rewards_episodes_are_unscored_and_no_process_starts(model_folder):
    config, engine, prompter = parts(model_folder(stops=0), ["Yes."])
    request = GroupRequest(step=1, group=0, row=None, data={}, prompt="Hi", indices=range(2), seed=(0,), temperature=1)

    async def main():
        children = psutil.Process().children()
        pool = RewardPool([], 1)
        await pool.start()
        runner = runner_for(config, engine, prompter, pool)
        played = [pair async for finished in runner.run_group(request) for pair in finished]
        assert psutil.Process().children() == children
        return played

    found = [(e.row, e.scores, e.error, e.error_reward, transcript.text) for e, transcript in asyncio.run(main())]
    assert found == [(None, {}, None, None, "Yes.")] * 2
