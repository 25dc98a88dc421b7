import asyncio
import json
import subprocess
import sys
import tracemalloc
import urllib.error
import urllib.request

import openai
import pytest
import torch
from endpoint_suite import HELLO, EndpointSuite, serving
from engine_suite import Rig
from scripted import parts

from baton.actors.rollout.engines.torch_engine import TorchEngine
from baton.config.schema import ModelConfig
from baton.controller.fleet.http_access import with_api_key
from baton.controller.outputs.console import Console

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


@pytest.fixture(scope="module")
def rig(model_folder):
    return Rig(
        lambda: TorchEngine(ModelConfig(name=model_folder(), dtype="float32"), torch.device("cpu")),
        model_folder(),
        1e-4,
    )


class TestOnTheBuiltInEngine(EndpointSuite):
    pass


@pytest.fixture
def with_client(model_folder):
    def run(scenario, replies=("Hello there",), **rollout):
        async def main():
            async with serving(*parts(model_folder(stops=0), replies, context=300, **rollout)) as client:
                return await scenario(client)

        return asyncio.run(main())

    return run


async def send(client, path, body=None):
    def blocking():
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            with urllib.request.urlopen(str(client.base_url).removesuffix("/v1/") + path, data) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.status, json.load(error)

    return await asyncio.to_thread(blocking)


@pytest.mark.parametrize(
    ("field", "value", "right"), [("presence_penalty", 1, "0"), ("min_p", 0.1, "0"), ("logit_bias", {"5": 9}, "{}")]
)
def test_a_setting_that_no_engine_has_is_refused_with_the_field_and_the_right_value(with_client, field, value, right):
    async def scenario(client):
        await client.chat.completions.create(model="m", messages=HELLO, extra_body={field: json.loads(right)})
        await client.chat.completions.create(model="m", messages=HELLO, extra_body={field: value})

    with pytest.raises(openai.BadRequestError) as refusal:
        with_client(scenario)
    assert refusal.value.param == field
    assert f"Send {field}={right}" in refusal.value.body["message"]


def test_malformed_oversized_and_over_long_requests_get_a_4xx_in_openais_form(with_client):
    def user(content):
        return {"messages": [{"role": "user", "content": content}]}

    bodies = [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        b'{"messages": NaN}',
        {},
        {"messages": []},
        {"messages": [{"role": "king"}]},
    ]
    bodies += [
        user("z" * 400),
        user("z" * 1_000_000),
        user("z" * (8 << 20)),
        user("\ud800"),
        user([{"type": "image_url"}]),
        user(7),
    ]
    changes = [
        {"n": 0},
        {"n": 10**6},
        {"max_tokens": -1},
        {"stop": [""]},
        {"tools": [{}]},
        {"top_logprobs": 99},
        {"seed": "x"},
    ]
    changes += [{"required_prefix_token_ids": ids} for ids in ([-1], [10**9], [0] * 9)]
    changes += [
        {"chat_template_kwargs": {name: "{{ 1 }}"}} for name in ("chat_template", "tokenize", "messages", "self")
    ]
    bodies += [{"messages": HELLO} | change for change in changes]
    bodies += [{"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]}]

    async def scenario(client):
        replies = [await send(client, "/v1/chat/completions", body) for body in bodies]
        replies += [await send(client, "/tokenize", body) for body in bodies[:9] + bodies[10:13]]
        replies += [await send(client, path) for path in ("/nowhere", "/tokenize", "/episodes/x/v1/models")]
        assert await send(client, "/healthz") == (200, {"status": "ok"})
        return replies

    replies = with_client(scenario)
    assert [
        i for i, (status, body) in enumerate(replies) if not (400 <= status < 500 and body["error"]["message"])
    ] == []
    assert (replies[9][1]["error"]["code"], replies[11][0]) == ("context_length_exceeded", 413)


def with_call(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]}


@pytest.mark.parametrize(
    "body",
    {
        "objects": lambda: {"messages": [{"role": "user", "content": [{}] * 2_000_000}]},
        "fewer objects": lambda: {"messages": [{"role": "user", "content": [{}] * 90_000}]},
        "negative ids": lambda: {"messages": HELLO, "required_prefix_token_ids": [-1] * 500_000},
        "numbers as messages": lambda: {"messages": [0] * 200_000},
        "strings as stops": lambda: {"messages": HELLO, "stop": [""] * 2_000_000},
        "objects in arguments": lambda: with_call(json.dumps({"a": [{}] * 1_500_000})),
    }.items(),
    ids=lambda item: item[0],
)
def test_a_large_bad_body_is_refused_in_little_memory(with_client, body):
    data = json.dumps(body[1](), separators=(",", ":")).encode()

    async def scenario(client):
        tracemalloc.start()
        try:
            return await send(client, "/v1/chat/completions", data), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (status, reply), peak = with_client(scenario)
    assert (status, len(reply["error"]["message"]) < 400) == (400, True)
    assert peak < 64 << 20


@pytest.mark.parametrize("reply", ["Hello there", "something that the client has since edited"])
def test_a_required_prefix_is_kept_where_tokenising_again_would_merge_it(with_client, reply):
    async def scenario(client):
        first = (await client.chat.completions.create(model="m", messages=HELLO)).choices[0].message
        prefix = first.prompt_token_ids + first.generation_token_ids
        messages = [*HELLO, {"role": "assistant", "content": reply}, *HELLO]
        required = {"required_prefix_token_ids": prefix}
        second = (
            (await client.chat.completions.create(model="m", messages=messages, extra_body=required)).choices[0].message
        )
        kept, plain = [
            (await send(client, "/tokenize", {"messages": messages} | extra))[1]["tokens"] for extra in (required, {})
        ]
        assert second.prompt_token_ids == kept == prefix + plain[plain.index(0, len(first.prompt_token_ids)) + 1 :]
        assert plain[: len(prefix)] != prefix

    with_client(scenario)


@pytest.mark.parametrize(
    ("reply", "options", "content", "finish_reason"),
    [
        ("Größe 😀 STOP more", {"stop": ["STOP", "ST!"]}, "Größe 😀 ", "stop"),
        ("a < b", {"max_completion_tokens": 3, "tools": TOOLS}, "a <", "length"),
        (
            'Let me. <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>',
            {"tools": TOOLS},
            "Let me.",
            "tool_calls",
        ),
    ],
)
def test_stop_strings_and_tool_calls_never_leak_into_streamed_content(
    with_client, reply, options, content, finish_reason
):
    async def scenario(client):
        whole = await client.chat.completions.create(model="m", messages=HELLO, **options)
        chunks = [
            chunk.choices[0]
            async for chunk in await client.chat.completions.create(model="m", messages=HELLO, stream=True, **options)
        ]
        return whole.choices[0], chunks

    whole, chunks = with_client(scenario, [reply])
    assert whole.message.content == "".join(chunk.delta.content for chunk in chunks) == content
    assert whole.finish_reason == chunks[-1].finish_reason == finish_reason
    for calls in (whole.message.tool_calls, chunks[-1].delta.tool_calls):
        assert [call.function.arguments for call in calls or []] == ['{"x": 1}'] * (finish_reason == "tool_calls")


def test_a_host_other_than_loopback_gets_a_key_and_the_key_is_enforced(with_client, model_folder, tmp_path, capsys):
    config = parts(model_folder(), [], http_host="0.0.0.0")[0]
    config.output_dir = str(tmp_path)
    key = with_api_key(config, Console()).rollout.api_key
    assert key == (tmp_path / "api_key").read_text() not in capsys.readouterr().out
    assert (tmp_path / "api_key").stat().st_mode & 0o077 == 0

    async def scenario(client):
        assert (await client.with_options(api_key=key).models.list()).data[0].max_model_len == 300
        await client.models.list()

    with pytest.raises(openai.AuthenticationError):
        with_client(scenario, api_key=key)


def test_the_web_stack_is_imported_only_when_it_is_used():
    code = "import sys, baton.actors.rollout.actor, baton.actors.rollout.episodes.runner; print({'uvicorn', 'starlette'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
