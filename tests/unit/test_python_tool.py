"""The built-in tool `python`, in the real sandbox."""

import asyncio
import json

import psutil
import pytest
from scripted import assert_token_exact, parts, play

from baton.actors.rollout.episodes.tools import Toolbox
from baton.actors.rollout.tool_servers.interface import ToolServerError
from baton.config.python_tool import PythonToolConfig
from baton.config.schema import RolloutConfig
from baton.errors import ConfigError


def toolbox(**limits):
    return Toolbox.of(RolloutConfig(tools=["python"], python=PythonToolConfig(**limits)))


async def call(box, code):
    async with box.for_episode() as own:
        return await own.call("python", {"code": code})


@pytest.fixture(scope="module")
def box():
    return toolbox(max_output_chars=300, memory_gb=0.25)


@pytest.mark.parametrize(
    ("code", "shown", "failed"),
    [
        ("x = 6\nx * 7", "42", False),
        ("print('é')\n'a'", "é\n'a'", False),
        ("import sys\nprint(1, file=sys.stderr)\nprint(2)", "1\n2", False),
        ("x = 1", "(no output)", False),
        ("", "(no output)", False),
        ("import pickle\ndef f(): pass\npickle.loads(pickle.dumps(f)) is f", "True", False),
        ("print('a' * 500 + 'z' * 500)", "a" * 150 + "\n[700 characters left out]\n" + "z" * 150, False),
        ("print(1)\nexit(3)", "1\nError: exited with code 3.", True),
        (7, "Error: wrong arguments. It takes one, `code`, which is text.", True),
    ],
)
def test_what_the_model_is_shown(box, code, shown, failed):
    assert asyncio.run(call(box, code)) == (shown, failed)


@pytest.mark.parametrize(
    ("code", "last"),
    [("print(1)\n1 / 0", "ZeroDivisionError"), ("def f(:", "SyntaxError"), ("b'x' * 2**29", "MemoryError")],
)
def test_a_traceback_has_only_the_models_own_lines(box, code, last):
    text, failed = asyncio.run(call(box, code))
    assert failed and text.splitlines()[-1].startswith(last)
    assert text.count("File ") == 1 and code.splitlines()[-1] in text


def test_a_call_sees_neither_the_last_call_nor_the_runs_files_and_variables(box, tmp_path, monkeypatch):
    monkeypatch.setenv("ANSWER", "7")
    asyncio.run(call(box, "open('kept', 'w').close()"))
    code = f"import os\nos.path.exists('kept'), os.path.exists({str(tmp_path)!r}), os.environ.get('ANSWER')"
    assert asyncio.run(call(box, code)) == ("(False, False, None)", False)


def test_a_program_ends_at_its_time_limit_or_with_its_episode():
    before = set(psutil.Process().children(recursive=True))
    sleeps = "import time\nprint('began')\ntime.sleep(600)"
    assert asyncio.run(call(toolbox(timeout=1), sleeps)) == ("began\nError: timed out after 1 s.", True)
    patient = toolbox(timeout=600, workers=1)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(call(patient, sleeps), 0.3))
    assert asyncio.run(asyncio.wait_for(call(patient, "1"), 60)) == ("1", False)  # so its one thread is free again
    assert set(psutil.Process().children(recursive=True)) <= before


def test_without_a_sandbox_it_runs_only_if_the_user_says_so(box, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"bubblewrap.*rollout\.python\.isolate: false"):
        toolbox()
    with pytest.raises(ToolServerError, match="bubblewrap"):
        asyncio.run(call(box, "1"))
    bare = toolbox(isolate=False)
    assert bare.notes[0].startswith("Warning")
    assert asyncio.run(call(bare, "6 * 7")) == ("42", False)


def test_an_episode_calls_it(model_folder):
    reply = f"<tool_call>{json.dumps({'name': 'python', 'arguments': {'code': 'sum(range(10))'}})}</tool_call>"
    config, engine, prompter = parts(model_folder(stops=0), [reply, "45"], 4096, max_turns=2, tools=["python"])
    ((episode, transcript),) = play(config, engine, prompter)
    assert (episode.ending, episode.tool_errors, transcript.messages[-2]["content"]) == ("stop", 0, "45")
    assert_token_exact(transcript, engine)
