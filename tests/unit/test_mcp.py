"""MCP servers as tools: the `mcp` package's own server over each transport, and a plain one that misbehaves."""

import asyncio
import collections
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pytest
import uvicorn
from harness import ROOT
from mcp.server.mcpserver import Context, MCPServer
from scripted import assert_token_exact, parts, play
from starlette.responses import Response

from baton.actors.rollout.episodes.tools import Toolbox
from baton.actors.rollout.tool_servers.interface import ToolServerError
from baton.config.mcp import McpServerConfig
from baton.config.save import public_tree
from baton.config.schema import RolloutConfig
from baton.config.secrets import SecretFilter
from baton.config.tree import dump_yaml
from baton.controller.cluster.env_vars import user_files
from baton.errors import ConfigError

PLAIN = f"{ROOT}/tests/plain_mcp_server.py"
TOKEN = "Bearer made-up-0123"


def plain(*habits, **keys):
    return {"command": "python", "args": ["-S", PLAIN, *habits], **keys}


def toolbox(tools=(), timeout=20, **servers):
    entries = {name: McpServerConfig(**keys) for name, keys in servers.items()}
    return Toolbox.of(RolloutConfig(tools=list(tools), mcp_servers=entries, tool_timeout=timeout))


def run(box, main):
    async def closing():
        try:
            return await main()
        finally:
            await box.close()

    return asyncio.run(closing())


async def episode(box, *names, **arguments):
    async with box.for_episode() as own:
        return [(await own.call(name, arguments))[0] for name in names]


def written(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@contextmanager
def serving(transport="http", port=0, **options):
    """Yields the config of a server on loopback, and a list whose statuses it answers the next requests with."""
    server = MCPServer("counter", log_level="CRITICAL")
    counts = collections.Counter()
    statuses = []

    @server.tool()
    def count(ctx: Context, by: int = 1) -> int:
        """Counts."""
        request = ctx.request_context.request
        session = request.headers.get("mcp-session-id") or request.query_params.get("session_id")
        counts[session] += by
        return counts[session]

    app = server.sse_app() if transport == "sse" else server.streamable_http_app(**options)

    async def gated(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", TOKEN.encode()) not in scope["headers"]:
            return await Response(status_code=401)(scope, receive, send)
        if scope.get("method") == "POST" and statuses:
            return await Response(status_code=statuses.pop())(scope, receive, send)
        await app(scope, receive, send)

    with socket.create_server(("127.0.0.1", port)) as listener:
        web = uvicorn.Server(uvicorn.Config(gated, log_level="critical", timeout_graceful_shutdown=0.1))
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{'sse' if transport == 'sse' else 'mcp'}"
        try:
            wait_until(lambda: web.started)
            yield {"url": url, "headers": {"Authorization": TOKEN}}, statuses
        finally:
            web.should_exit = True
            thread.join()


@pytest.mark.slow
def test_the_examples_server_gives_each_episode_its_own_basket(model_folder):
    shop = McpServerConfig(command="python", args=[f"{ROOT}/examples/mcp/shop.py"])
    replies = [written("buy", item="tea") + written("buy", item="egg"), written("buy", item="hat"), "44"]
    config, engine, prompter = parts(model_folder(stops=0), replies, 4096, max_turns=3, mcp_servers={"shop": shop})
    played = play(config, engine, prompter, count=2)
    for result, transcript in played:
        first, second, third = [message["content"] for message in transcript.messages if message["role"] == "tool"]
        assert (first, second) == ("The total is 35.", "The total is 44.")
        assert third.startswith("Error") and "sells only" in third
        assert (result.ending, result.tool_calls, result.tool_errors) == ("stop", 3, 1)
    engine.turns = list({str(turn): turn for turn in engine.turns}.values())  # the two episodes are alike
    assert_token_exact(played[0][1], engine)
    assert "Put one item in the basket" in prompter.chat.decode(engine.turns[0][0])


@pytest.mark.parametrize("transport", ["stdio", "http", "sse"])
def test_episodes_have_their_own_state_unless_the_session_is_shared(transport):
    with serving(transport) as (remote, _):
        for session, expected in (("episode", [1, 1, 1, 2, 2, 2]), ("shared", [1, 2, 3, 4, 5, 6])):
            box = toolbox(server=(plain() if transport == "stdio" else remote) | {"session": session})
            counts = run(box, lambda: asyncio.gather(*(episode(box, "count", "count") for _ in range(3))))  # noqa: B023
            assert sorted(int(count) for pair in counts for count in pair) == expected
            assert f"({transport})" in box.notes[0] and "Warning" not in box.notes[0]


def test_an_http_server_is_described_and_refusals_are_told_from_wrong_calls():
    with serving(stateless_http=True) as (remote, statuses):
        with pytest.raises(ConfigError, match=r"mcp_servers\.far: the server cannot be reached\. HTTP 401"):
            toolbox(far=remote | {"headers": {}})
        box = toolbox(far=remote)
        assert "Warning: the server keeps no sessions" in box.notes[0]
        parameters = {"type": "object", "properties": {"by": {"default": 1, "type": "integer"}}}
        assert box.schemas[0]["function"] == {"name": "count", "description": "Counts.", "parameters": parameters}

        async def main():
            async with box.for_episode() as own:
                text, failed = await own.call("count", {"by": "many"})
                assert failed and "valid integer" in text
                statuses.append(503)
                with pytest.raises(ToolServerError, match="HTTP 503"):
                    await own.call("count", {})

        run(box, main)
    with pytest.raises(ConfigError, match=r"cannot be reached\. ConnectError"):
        toolbox(far=remote)


def test_after_an_http_server_restarts_only_a_shared_session_goes_on():
    async def main():
        with serving() as (remote, _):
            shared, own = toolbox(far=remote | {"session": "shared"}), toolbox(far=remote)
            entered = own.for_episode()
            session = await entered.__aenter__()
            assert await session.call("count", {}) == ("1", False)
            assert await episode(shared, "count", "count") == ["1", "2"]
        with serving(port=int(remote["url"].split(":")[2].removesuffix("/mcp"))):
            with pytest.raises(ToolServerError, match="was lost"):
                await session.call("count", {})
            await entered.__aexit__(None, None, None)
            assert await episode(shared, "count") == ["1"]
            await shared.close()

    asyncio.run(main())


def test_tools_are_paged_chosen_and_renamed():
    def count():
        pass

    assert len(toolbox(a=plain()).schemas) == 9
    with pytest.raises(ConfigError, match=r"mcp_servers\.a: there are two tools named 'count'.*prefix"):
        toolbox([count], a=plain())
    box = toolbox([count], a=plain(tools=["variable", "count"], prefix="a_"), b=plain("newest", tools=["pid"]))
    assert [schema["function"]["name"] for schema in box.schemas] == ["count", "a_variable", "a_count", "pid"]
    counted, pid, unchosen = run(box, lambda: episode(box, "a_count", "pid", "die"))
    assert counted == "1" and pid.isdecimal()
    assert unchosen == "Error: there is no tool 'die'. The tools are: count, a_variable, a_count, pid."
    with pytest.raises(ConfigError, match="two tools named 'pid'"):
        box.copy().add("pid", count, "rollout.environment.pid")


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (plain("crash", env={"API_KEY": "made-up-key"}), r"(?s)did not start.*cannot log in with \*\*\*.*code 1"),
        ({"command": "./not-there"}, "(?s)did not start.*not-there: No such file"),
        (plain(cwd="/not/there"), "did not start.*/not/there"),
        (plain("mute", start_timeout=0.3), r"did not answer within start_timeout \(0.3 s\)"),
        (plain("endless"), "more than 1,000"),
        (plain(tools=["cuont"]), "no tool 'cuont'. Did you mean 'count'"),
    ],
)
def test_a_server_that_cannot_serve_is_refused_with_the_cause(server, message):
    with pytest.raises(ConfigError, match=message):
        toolbox(a=server)


def test_a_missing_package_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[mcp\]"):
        toolbox(a=plain())


def test_every_kind_of_result_becomes_text(monkeypatch):
    monkeypatch.setenv("NOT_GIVEN", "x")
    box = toolbox(timeout=1, a=plain(env={"GIVEN": "yes"}))
    words = {"type": "text", "text": "é"}
    others = [
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///b", "blob": "AAAA"}},
        {"type": "resource_link", "uri": "file:///c", "name": "c"},
    ]
    shown = "[image/png content, not shown]\ninside\n[binary resource file:///b, not shown]\n[resource c: file:///c]"
    cases = [
        ("reply", {"content": [words, *others]}, f"é\n{shown}", False),
        ("reply", {"content": [], "structuredContent": {"a": "é"}}, '{"a": "é"}', False),
        ("reply", {"content": [words], "structuredContent": {"a": 1}}, "é", False),
        ("reply", {"content": [words], "isError": True}, "Error: é", True),
        ("refuse", {}, "Error: no such city", True),
        ("ignore", {}, "Error: timed out after 1 s.", True),
        ("variable", {"name": "GIVEN"}, "yes", False),
        ("variable", {"name": "NOT_GIVEN"}, "None", False),
    ]
    failures = {}

    async def main():
        async with box.for_episode() as own:
            for unsendable in ("\ud800", float("nan"), json.loads("[" * 300 + "]" * 300)):
                assert (await own.call("count", {"a": unsendable}))[0].startswith("Error: wrong arguments")
            for name, arguments, *expected in cases:
                assert list(await own.call(name, arguments, failures=failures)) == expected

    run(box, main)
    assert failures.keys() == {"reply", "refuse", "ignore"}


def test_a_server_that_dies_leaves_its_episode_unscored_and_its_words_in_the_log(model_folder, capfd):
    rollout = {"max_turns": 3, "error_reward": -1, "mcp_servers": {"a": McpServerConfig(**plain())}}
    ((result, _),) = play(*parts(model_folder(stops=0), [written("die") + written("count")], 4096, **rollout))
    assert (result.ending, result.error_reward) == ("exception", None)
    assert "rollout.mcp_servers.a: the server was lost during a call of die" in result.error
    assert "dying now" in capfd.readouterr().err


def test_a_shared_server_is_started_again_after_it_dies_or_hangs():
    box = toolbox(timeout=1, a=plain(session="shared"))

    async def main():
        pids = await episode(box, "pid")
        psutil.Process(int(pids[0])).kill()
        pids += await episode(box, "pid")
        for name, message in (("die", "was lost"), ("hang", "hangs")):
            with pytest.raises(ToolServerError, match=message):
                await episode(box, name)
            pids += await episode(box, "pid")
        return pids

    pids = run(box, main)
    assert len(set(pids)) == 4 and not any(map(is_running, pids))


def test_no_more_than_max_sessions_processes_live_and_none_outlives_its_episode():
    box = toolbox(a=plain(max_sessions=2))
    pids, alive = [], []
    both_started = asyncio.Barrier(2)

    async def one():
        async with box.for_episode() as own:
            pids.append((await own.call("pid", {}))[0])
            child, _ = await own.call("spawn", {})
            await asyncio.wait_for(both_started.wait(), 60)
            alive.append(sum(map(is_running, pids)))
            await asyncio.sleep(0.05)
        assert not is_running(child)

    async def main():
        await asyncio.gather(*(one() for _ in range(6)))
        for delay in (0, 0.01, 0.3):  # before, during and after the server's start
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(episode(box, "ignore"), delay)
            assert not [child for child in psutil.Process().children() if PLAIN in child.cmdline()]

    run(box, main)
    assert len(set(pids)) == 6 and max(alive) == 2


def test_a_hung_server_and_its_children_end_when_their_replica_is_killed():
    guard = [sys.executable, f"{ROOT}/baton/actors/rollout/tool_servers/guard.py"]
    program = "import os, subprocess, sys; subprocess.run([*sys.argv[1:3], str(os.getpid()), *sys.argv[3:]], start_new_session=True)"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", program, *guard, sys.executable, PLAIN], text=True, **pipes
    ) as replica:
        for name in ("spawn", "hang"):
            print(
                json.dumps({"id": 1, "method": "tools/call", "params": {"name": name}}), file=replica.stdin, flush=True
            )
        assert replica.stderr.readline() == "hanging\n"
        below = psutil.Process(replica.pid).children(recursive=True)
        replica.kill()
    assert len(below) == 3
    wait_until(lambda: not any(is_running(process.pid) for process in below))


def with_servers(load, servers, *overrides):
    return load(f"rollout: {{max_turns: 2, mcp_servers: {servers}}}", *overrides)


def test_a_usual_file_can_be_pasted_in(load):
    pasted = """{"mcpServers": {
      "a": {"command": "npx", "args": ["-y", 1.10, true], "env": {"N": 007, "ON": true}, "disabled": false, "autoApprove": []},
      "b": {"type": "streamable-http", "url": "http://127.0.0.1/sse"},
      "c": {"serverUrl": "http://127.0.0.1/sse/"},
      "d": {"command": "x", "disabled": true}}}"""
    servers = with_servers(load, pasted).rollout.mcp_servers
    assert servers["a"] == McpServerConfig(command="npx", args=["-y", "1.10", "true"], env={"N": "007", "ON": "true"})
    assert {name: server.transport for name, server in servers.items()} == {"a": "stdio", "b": "http", "c": "sse"}


@pytest.mark.parametrize(
    ("entry", "override", "message"),
    [
        ("{}", "seed=1", "a: give either `command`"),
        ("{command: x, url: 'http://127.0.0.1'}", "seed=1", "a: give either `command`"),
        ("{command: x, type: sse}", "seed=1", "a.type: sse needs `url`"),
        ("{command: x, arg: []}", "seed=1", "a.arg: .*Did you mean 'args'"),
        ("{command: x, env: [K=s3cret]}", "seed=1", "a.env: expected a mapping"),
        ("{command: x, headers: {a: b}}", "seed=1", "a.headers: this would be ignored"),
        ("{url: '127.0.0.1:80'}", "seed=1", "a.url: expected an address"),
        ("{url: 'http://127.0.0.1', headers: {A: \"s3cret\\n\"}}", "seed=1", "a.headers.A: a header is one line"),
        ("{command: x}", "rollout.max_turns=1", "max_turns: with 1 turn"),
        ("{command: x}", "rollout.agent=a.py:f", "cannot go with rollout.mcp_servers"),
    ],
)
def test_a_wrong_entry_is_refused(load, entry, override, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        with_servers(load, f"{{a: {entry}}}", override)
    assert "s3cret" not in str(refusal.value)


def test_secrets_stay_out_of_the_saved_config_and_of_errors(load, monkeypatch):
    monkeypatch.setenv("ANYTHING", "s3cret-from-env")
    servers = """{
      auth: {command: x, args: [--api-key, s3cret-01, --token=s3cret-02, --port, 80, 'Authorization: Bearer s3cret-03'],
             env: {BRAVE_API_KEY: s3cret-04, OTHER: '${env:ANYTHING}', DB: 'pg://me:s3cret-05@db', LEVEL: info}},
      far: {url: 'http://127.0.0.1/mcp?api_key=s3cret-06', headers: {X-Sign: s3cret-07}}}"""
    config = with_servers(load, servers)
    tree = public_tree(config)
    assert "s3cret" not in dump_yaml(tree)
    kept = load(base=dump_yaml(tree)).rollout.mcp_servers["auth"]
    assert (kept.command, kept.env["LEVEL"], kept.env["OTHER"]) == ("x", "info", "s3cret-from-env")
    assert {"--api-key", "--port", "80"} <= set(kept.args)
    assert SecretFilter(config)("s3cret-01 s3cret-04 s3cret-07 s3cret-from-env info") == "*** *** *** *** info"


def test_a_servers_files_go_to_other_nodes(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("tools")
    for name in ("tools/server.py", "tools/helper.py", "index.js", "data.db"):
        (tmp_path / name).write_text("")
    servers = "{a: {command: python, args: [server.py], cwd: tools}, b: {command: node, args: [index.js, data.db]}}"
    assert user_files(with_servers(load, servers)).keys() == {"tools/server.py", "tools/helper.py", "index.js"}


def test_the_checks_name_the_tools(check):
    rollout = {"max_turns": 2, "mcp_servers": {"a": plain(tools=["count"])}}
    _, checked, problems = check(rollout=rollout, model={"max_context": 4096})
    assert not problems
    assert "rollout.mcp_servers.a (stdio) has the tools count. Each episode has its own process" in str(checked.notes)
