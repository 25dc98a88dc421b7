"""What is trained of the requests that agents send, on each route. The real frameworks are in test_frameworks.py."""

import asyncio
import copy
import json
import random

import httpx
import openai
import pytest
import tiny
from endpoint_suite import HELLO, serving
from family_templates import chat_format
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from scripted import Continuing, ScriptedEngine, assert_token_exact, play_agent
from test_tool_forms import ADD, FAMILIES, SCHEMAS, add, answer_of, chat_of, shout

from baton.actors.rollout.engines.interface import EngineError
from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.server.apis import completions, responses
from baton.actors.rollout.server.apis.chat import _ChatBody
from baton.actors.rollout.server.apis.messages import _Body as AnthropicBody
from baton.models.text.openings import call_opening, text_opening
from baton.models.text.replies import ReplyReader

CALL = f'<tool_call>\n{{"name": "add", "arguments": {ADD}}}\n</tool_call>'
THOUGHT = "<think>\nHm, so.\n</think>\n\n"
FLAT_TOOLS = [{"type": "function", **schema["function"]} for schema in SCHEMAS]
HTTP = {"verify": False, "trust_env": False}  # loading certificates takes longer than a test


def using(act):
    """An agent that hands a client to `act`."""

    def agent(base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key, http_client=openai.DefaultHttpxClient(**HTTP)) as client:
            act(client)

    return agent


def say(client, messages=HELLO, **options):
    return client.chat.completions.create(model="m", messages=messages, **options).choices[0].message


def over_http(scenario, engine, **rollout):
    async def main():
        config = tiny.config("m", rollout=rollout)
        async with serving(config, engine, Prompter(engine.chat)) as client:
            root = str(client.base_url).removesuffix("/v1/")
            async with httpx.AsyncClient(base_url=root, timeout=60, **HTTP) as http:
                return await scenario(http)

    return asyncio.run(main())


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_own_call_and_answer_can_follow_their_openings(name):
    chat = chat_of(name)
    prompt = chat.tools.render(HELLO, SCHEMAS)
    calls = FAMILIES[name].calls
    if name == "gptoss":  # the template's order of the header's parts
        calls = f" to=functions.add<|channel|>commentary json<|message|>{ADD}<|call|>"

    def read(opening, rest):
        before = chat.encode(prompt) + list(opening.preamble)
        reader = ReplyReader(chat, chat.decode(before), before, SCHEMAS, [], given=opening.start)
        return reader.finish(chat.encode(rest), str)

    for names in (["add"], ["shout", "add"]):
        opening = call_opening(chat, names, {})
        start = "".join(chat.decode(opening.start).split())
        assert start and ("add" in start) == (names == ["add"])
        end = next(i for i in range(len(calls)) if "".join(calls[:i].split()) == start)
        message = read(opening, chat.decode(chat.encode(calls[end:])[:-1])).message
        assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == ("", {"a": 1, "b": 2})
    reply = read(text_opening(chat, chat.encode('{"'), {}), 'a": 1}')
    assert (reply.answer, reply.message.get("reasoning_content")) == ('{"a": 1}', None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_calls_opening_is_context_and_the_rest_is_trained(stream):
    def act(client):
        choice = {"type": "function", "function": {"name": "add"}}
        request = {"model": "m", "messages": HELLO, "tools": SCHEMAS, "tool_choice": choice, "stop": ['"name"']}
        answer = client.chat.completions.create(**request, stream=stream)
        (call,) = (list(answer)[-1].choices[0].delta if stream else answer.choices[0].message).tool_calls
        reply = {"role": "assistant", "tool_calls": [call.model_dump()]}
        say(client, [*HELLO, reply, {"role": "tool", "tool_call_id": call.id, "content": "3"}], tools=SCHEMAS)

    chat = chat_format("qwen3")
    episode, transcript, engine = play_agent(chat, using(act), [CALL, "Done."])
    assert_token_exact(transcript, engine)
    (sequence,) = transcript.sequences
    assert (
        chat.decode(sequence.token_ids[sequence.loss_mask > 0])
        == '"a": 1, "b": 2}}\n</tool_call><|im_end|>Done.<|im_end|>'
    )
    assert episode.masked_tokens == len(
        chat.encode('<think>\n\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {')
    )


@pytest.mark.parametrize("is_recorded", [True, False])
def test_an_evaluation_asks_the_engine_for_no_kept_sets_which_would_limit_its_nucleus(is_recorded):
    sampling = {"top_p": 0.9, "record_kept": is_recorded}
    _, _, engine = play_agent(chat_format("qwen2_5"), using(say), ["A."], sampling)
    assert [request.record_kept for request in engine.requests] == [is_recorded]


def three_turns(client):
    messages = list(HELLO)
    for settings in ({"top_p": 0.9, "extra_body": {"top_k": 5}}, {"temperature": 0, "top_p": 0.5}, {"temperature": 1}):
        messages += [say(client, messages, **settings), *HELLO]


@pytest.mark.parametrize(
    ("choice", "second", "trained", "notices"),
    [("run", (1, 0.9, 5), "A.B.C.", ["temperature", "top_p"]), ("request", (0, 0.5, 5), "A.C.", ["tokens/masked"])],
)
def test_an_agents_own_settings_are_ignored_or_else_its_reply_is_masked(choice, second, trained, notices):
    chat = chat_format("qwen2_5")
    runs = {"top_p": 0.9, "top_k": 5}
    episode, transcript, engine = play_agent(chat, using(three_turns), ["A.", "B.", "C."], runs, agent_sampling=choice)
    assert [(each.temperature, each.top_p, each.top_k) for each in engine.requests] == [
        (1, 0.9, 5),
        second,
        (1, 0.9, 5),
    ]
    (sequence,) = transcript.sequences
    assert chat.decode(sequence.token_ids[sequence.loss_mask > 0], special=False) == trained
    assert episode.masked_tokens == 9 - episode.sampled_tokens
    assert all(word in notice for word, notice in zip(notices, episode.notices, strict=True))


def test_an_episode_may_have_no_trained_token():
    agent = using(lambda client: say(client, temperature=0))
    episode, transcript, _ = play_agent(chat_format("qwen2_5"), agent, ["A."], agent_sampling="request")
    assert (episode.sampled_tokens, episode.masked_tokens, transcript.text, transcript.sequences) == (0, 3, "A.", [])


@pytest.mark.parametrize(
    ("name", "stop", "said"),
    [
        ("qwen3", "</answer>", "<answer>3</answer>"),
        ("qwen3", "</answer>", "<think>I end with </answer>.</think><answer>3</answer>"),
        ("qwen3_5_think", "</answer>", "I end with </answer>.</think><answer>3</answer>"),
        ("gptoss", "END", "<|channel|>analysis<|message|>END<|end|><|start|>assistant<|channel|>final<|message|>3 END"),
        ("qwen3", "</think>", "<think>Hm.</think>"),
        ("lfm2", "<|tool_call_end|>", "So.<|tool_call_end|>"),
    ],
)
def test_the_runs_stop_string_ends_a_reply_outside_its_thinking_and_is_kept_and_trained(name, stop, said):
    streamed = []

    def act(client):
        streamed.extend(
            chunk.choices[0] for chunk in client.chat.completions.create(model="m", messages=HELLO, stream=True)
        )

    chat = chat_of(name)
    for agent in (None, using(act)):
        episode, transcript, _ = play_agent(chat, agent, [said + " UNSAID"], stop=[stop, "never"])
        (sequence,) = transcript.sequences
        assert (episode.ending, chat.decode(sequence.token_ids[sequence.loss_mask > 0])) == ("stop", said)
        assert transcript.text.endswith(chat.decode(chat.encode(said[-len(stop) - 2 :]), special=False))
    assert transcript.text.endswith("".join(choice.delta.content for choice in streamed))
    assert streamed[-1].finish_reason == "stop"


def test_a_call_that_a_stop_string_closes_is_run_and_its_turn_is_ended_for_it():
    chat = chat_format("qwen3")
    rollout = {"tools": [add, shout], "stop": ["</tool_call>"]}
    episode, transcript, engine = play_agent(chat, None, [CALL + CALL, "Done."], **rollout)
    assert_token_exact(transcript, engine)
    (sequence,) = transcript.sequences
    assert (episode.tool_calls, episode.tool_errors) == (1, 0)
    assert f"{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nsum=3" in chat.decode(sequence.token_ids)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "olmo3_think", "gemma4", "gptoss"])
def test_responses_give_thinking_and_calls_as_valid_items_and_take_them_back(name):
    events = TypeAdapter(ResponseStreamEvent)

    def act(client):
        request = {"model": "m", "tools": FLAT_TOOLS, "instructions": "Be brief."}
        with client.responses.stream(input="Hello", **request) as stream:
            first = stream.get_final_response()
        assert [item.type for item in first.output][:2] == ["reasoning", "function_call"]
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "3"} for call in first.output[1:]
        ]
        raw = client.responses.with_raw_response.create(input=results, previous_response_id=first.id, **request)
        second = Response.model_validate(json.loads(raw.text))
        assert (second.output[0].content[0].text, second.output_text) == ("Hm.", "Done.")
        echoed = [{"role": "user", "content": "Hello"}, *(item.to_dict() for item in first.output), *results]
        again = [
            events.validate_python(event.to_dict())
            for event in client.responses.create(input=echoed, stream=True, **request)
        ]
        assert "".join(event.delta for event in again if event.type == "response.output_text.delta") == "Done."
        assert [event.sequence_number for event in again] == list(range(len(again)))

    family = FAMILIES[name]
    calls = family.calls if name != "gptoss" else family.calls.partition("<|end|>")[0] + "<|call|>"
    _, transcript, engine = play_agent(chat_of(name), using(act), [family.thinking + calls, *[answer_of(name)] * 2])
    first, by_id, echoed = engine.turns
    assert by_id[0] == echoed[0] and by_id[0][: len(first[0] + first[1])] == first[0] + first[1]
    assert len(transcript.sequences) == 2


def test_thinking_that_the_client_drops_is_not_shown_to_the_model_again():
    def act(client):
        _, answer = client.responses.create(model="m", input=HELLO).output
        client.responses.create(model="m", input=[*HELLO, answer.to_dict(), *HELLO])

    chat = chat_format("qwen2_5")
    _, transcript, engine = play_agent(chat, using(act), [THOUGHT + "Yes.", "No."])
    assert_token_exact(transcript, engine)
    assert ["Hm, so." in chat.decode(sequence.token_ids) for sequence in transcript.sequences] == [True, False]


@pytest.mark.filterwarnings("ignore:deprecated")  # what the openai client says of this route
def test_completions_take_text_and_ids_and_a_continued_text_stays_one_sequence():
    def act(client):
        first = client.completions.create(model="m", prompt="Q: 1 + 2\nA:", stop="\nResult:", echo=True).choices[0]
        assert first.text == "Q: 1 + 2\nA: the answer"
        prompt = first.text + "\nResult: 3\nA:"
        chunks = [
            chunk.choices[0]
            for chunk in client.completions.create(model="m", prompt=prompt, stream=True, logprobs=0, stop="!")
        ]
        assert "".join(chunk.text for chunk in chunks) == " Größe 😀"
        last = chunks[-1]
        assert sum(len(chunk.logprobs.tokens) for chunk in chunks) == len(last.generation_token_ids)
        ids = last.prompt_token_ids + last.generation_token_ids + [9]
        both = client.completions.create(model="m", prompt=[ids, [7, 8]], max_tokens=1)
        assert [(choice.prompt_token_ids, choice.finish_reason) for choice in both.choices] == [
            (ids, "length"),
            ([7, 8], "length"),
        ]

    replies = [" the answer\nResult: made up", " Größe 😀! More", "Yes", "No"]
    _, transcript, engine = play_agent(chat_format("qwen2_5"), using(act), replies)
    assert_token_exact(transcript, engine)
    assert len(transcript.sequences) == 2


def test_echoed_token_ids_do_not_count_towards_the_size_of_a_body():
    echo = {
        "role": "assistant",
        "content": "Yes.",
        "refusal": None,
        "annotations": [],
        "generation_log_probs": [-1e-05],
    }
    body = {"messages": [*HELLO, echo | {"prompt_token_ids": [123_456] * 1_300_000}, *HELLO]}

    async def scenario(http):
        return await http.post("/v1/chat/completions", json=body)

    reply = over_http(scenario, Continuing(chat_format("qwen2_5"), ["No."]))
    assert len(reply.request.content) > 8 << 20
    assert reply.json()["choices"][0]["message"]["content"] == "No."


SCHEMA = {
    "type": "object",
    "properties": {"a": {"anyOf": [{"type": "integer"}, {"$ref": "#/$defs/A"}]}},
    "$defs": {"A": {}},
}
SHARED = {"model": "m", "stream": False, "temperature": 0.5, "top_p": 0.5, "top_k": 3, "seed": 1}
ANTHROPIC = SHARED | {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        *HELLO,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "3"}]}]},
        {"role": "assistant", "content": "It is"},
    ],
    "tools": [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto", "name": "add"},
    "thinking": {"type": "enabled"},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["END"],
    "max_tokens": 99,
}  # fmt: skip
GOOD = {
    "/v1/chat/completions": SHARED | {
        "messages": [
            *HELLO,
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": ADD}}]},
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "3"}]},
        ],
        "tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": False},
        "logit_bias": {},
        "stream_options": {"include_usage": True},
    },
    "/v1/completions": SHARED | {"prompt": ["Hello", [1, 2]], "n": 2, "stop": ["END"], "logprobs": 1, "add_special_tokens": True, "max_tokens": 9},
    "/v1/responses": SHARED | {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "1", "name": "add", "arguments": ADD},
            {"type": "function_call_output", "call_id": "1", "output": "3"},
        ],
        "tools": [{"type": "function", "name": "add", "parameters": SCHEMA}],
        "tool_choice": "auto",
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "previous_response_id": None,
        "max_output_tokens": 99,
    },
    "/v1/messages": ANTHROPIC,
    "/v1/v1/messages/count_tokens": ANTHROPIC,
}  # fmt: skip
ODD = [None, True, -1, 0, 1, 10**30, 10**400, 1e-300, "", " ", "x" * 2000, "\x00", "<|im_end|>", "{"]
ODD += [
    [],
    [[]],
    [None],
    {},
    {"type": "image"},
    {"type": []},
    "required",
    "tool",
    "any",
    "assistant",
    "system",
    "array",
]
BODIES = dict(zip(GOOD, [_ChatBody, completions._Body, responses._Body, AnthropicBody, AnthropicBody], strict=True))


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []:
        yield node, key
        yield from places(node[key])


def mutations(good, rng, rounds):
    """Each value in turn, `rounds` times, is dropped, or replaced with an odd one or with another of the body's own."""
    for place in list(range(len(list(places(good))))) * rounds:
        body = json.loads(json.dumps(good)) | {"stream": rng.random() < 0.3}
        everywhere = list(places(body))
        node, key = everywhere[place]
        other, other_key = rng.choice(everywhere)
        if (roll := rng.random()) < 0.15:
            del node[key]
        else:
            node[key] = copy.deepcopy(other[other_key] if roll < 0.3 else rng.choice(ODD))
        yield body


@pytest.mark.parametrize("path", GOOD)
def test_a_bad_body_gets_a_400_in_its_apis_form_and_never_a_500(path, rounds=1, seed=0, name="qwen3_coder"):
    good = dict.fromkeys(BODIES[path].model_fields) | GOOD[path]
    bodies = [json.dumps(body).encode() for body in [good, *mutations(good, random.Random(seed), rounds)]]
    deep = json.dumps(good | {"extra": json.loads("[" * 65 + "]" * 65)}).encode()
    wide = json.dumps(good | {"extra": [{}] * 100_001}).encode()
    never = [b"", b"[]", b"{}", b"\xff", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', deep, wide, b" " * (9 << 20)]
    replies = []

    def agent(base_url):
        """Each body goes to the replica's own URL, and then to the episode's."""
        roots = [base_url.partition("/episodes")[0], base_url.removesuffix("/v1")]
        with httpx.Client(timeout=60, **HTTP) as http:
            replies.extend(http.post(roots[0] + path, content=body) for body in never)
            replies.extend(http.post(root + path, content=body) for body in bodies for root in roots)
            http.post(f"{base_url}/chat/completions", json={"messages": HELLO})  # counting tokens is no turn

    call = "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>"
    play_agent(chat_of(name), agent, [call] * 8 * len(bodies))
    statuses = [reply.status_code for reply in replies]
    assert statuses[: len(never) + 2] == [400] * (len(never) - 1) + [413, 200, 200]
    assert [reply.request.content for reply in replies if reply.status_code not in (200, 400, 413)] == []
    assert min(statuses.count(200), statuses.count(400)) > len(bodies) // 4
    for error in (reply.json() for reply in replies if reply.is_error):
        assert error["error"]["message"] and error.get("type") == ("error" if "messages" in path else None)


def test_the_key_is_taken_from_either_header_and_no_response_is_kept_outside_an_episode():
    async def scenario(http):
        tries = [{}, {"x-api-key": "wrong"}, {"x-api-key": "right"}, {"authorization": "Bearer right"}]
        replies = [await http.post("/v1/messages", json={"messages": HELLO}, headers=headers) for headers in tries]
        assert [reply.status_code for reply in replies] == [401, 401, 200, 200]
        assert replies[0].json()["error"]["type"] == "authentication_error"
        first = await http.post("/v1/responses", json={"input": "Hello"}, headers=tries[-1])
        body = {"input": "More", "previous_response_id": first.json()["id"]}
        return (await http.post("/v1/responses", json=body, headers=tries[-1])).json()

    refusal = over_http(scenario, Continuing(chat_format("qwen2_5"), ["Yes."]), api_key="right")
    assert refusal["error"]["code"] == "previous_response_not_found"


@pytest.mark.parametrize("path", list(GOOD)[:4])
def test_an_engine_that_fails_gives_a_503_or_ends_the_stream_with_an_error(path):
    class Failing(ScriptedEngine):
        async def generate(self, request):
            yield await anext(super().generate(request))
            raise EngineError("the engine died")

    async def scenario(http):
        return [await http.post(path, json=GOOD[path] | {"stream": stream}) for stream in (False, True)]

    whole, streamed = over_http(scenario, Failing(chat_format("qwen2_5"), ["Yes."]))
    assert (whole.status_code, whole.json()["error"]["message"]) == (503, "the engine died")
    assert "the engine died" in streamed.text.removesuffix("data: [DONE]\n\n").split("data: ")[-1]
