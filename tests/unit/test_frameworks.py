"""Agents of the real frameworks, on a model that says what the test tells it to."""

import json
import os
import runpy

import pydantic
import pytest
from family_templates import chat_format
from harness import ROOT
from scripted import assert_token_exact, play_agent

pytestmark = pytest.mark.slow  # the imports take seconds

THOUGHT = "<think>\nHm, so.\n</think>\n\n"
HELLO = [{"role": "user", "content": "Hello"}]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


MULTIPLY = call("multiply", a=111, b=7)


class Product(pydantic.BaseModel):
    value: int


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One factor.
        b: The other.
    """
    return a * b


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("LANGCHAIN_", "LANGSMITH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY", "false")


def played(agent, replies, template="qwen3", **rollout):
    """The episode, and the text of each of its sequences."""
    chat = chat_format(template)
    episode, transcript, engine = play_agent(chat, agent, replies, **rollout)
    assert episode.turns == len(replies)
    assert_token_exact(transcript, engine)
    return episode, [chat.decode(sequence.token_ids) for sequence in transcript.sequences]


def example(name):
    return f"{ROOT}/examples/frameworks/with_{name}.py:solve"


def test_the_examples_switch_tracing_off_whatever_the_environment_says(monkeypatch, request):
    import agents
    import langsmith

    request.addfinalizer(lambda: (agents.set_tracing_disabled(True), langsmith.configure(enabled=False)))
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY", "true")
    agents.set_tracing_disabled(False)
    runpy.run_path(example("agents_sdk").removesuffix(":solve"))
    runpy.run_path(example("anthropic").removesuffix(":solve"))
    assert agents.trace("never started").export() is None
    assert os.environ["ANTHROPIC_OPEN_TELEMETRY"] == "false"
    for name in ("langchain", "langgraph"):
        langsmith.configure(enabled=True)
        runpy.run_path(example(name).removesuffix(":solve"))
        assert not langsmith.utils.tracing_is_enabled()


@pytest.mark.parametrize(("template", "thought"), [("qwen3", THOUGHT), ("qwen2_5", THOUGHT), ("qwen3", "")])
@pytest.mark.parametrize("name", ["agents_sdk", "langchain", "langgraph", "anthropic"])
def test_a_quick_start_agent_uses_its_tool_and_stays_one_sequence(name, template, thought):
    episode, (text,) = played(example(name), [thought + MULTIPLY, thought + "It is 3."], template)
    assert (episode.ending, episode.scores, episode.tool_calls, episode.masked_tokens) == ("stop", {"agent": 1}, 1, 0)
    assert "<tool_response>\n777\n" in text
    assert ["set temperature" in notice for notice in episode.notices] == [True] * (name == "langgraph")


def test_smolagents_forced_calls_are_trained_after_their_openings():
    """It replaces each call in the history with a text of its own, so each turn is a sequence."""
    episode, (first, second) = played(example("smolagents"), [MULTIPLY, call("final_answer", answer="3")])
    assert (episode.ending, episode.scores, episode.tool_calls) == ("stop", {"agent": 1}, 2)
    assert episode.masked_tokens == 2 * len(
        chat_format("qwen3").encode('<think>\n\n</think>\n\n<tool_call>\n{"name": "')
    )
    assert first.endswith(f"{MULTIPLY}<|im_end|>") and MULTIPLY not in second
    assert "Observation:\n777" in second


@pytest.mark.parametrize("stream", [False, True])
def test_smolagents_code_agent_only_adds_to_its_replies_and_stays_one_sequence(stream):
    from smolagents import CodeAgent, LogLevel, OpenAIModel, tool

    def agent(base_url, api_key, model, prompt):
        chat = OpenAIModel(model_id=model, api_base=base_url, api_key=api_key)
        return CodeAgent([tool(multiply)], chat, verbosity_level=LogLevel.OFF, stream_outputs=stream).run(prompt)

    replies = [
        "Thought: So.\n<code>\nx = multiply(111, 7)\nprint(x)\n</code>UNSAID",
        "<code>\nfinal_answer(x)\n</code>",
    ]
    episode, (text,) = played(agent, replies)
    assert (episode.scores, episode.masked_tokens, "UNSAID" in text) == ({"agent": 777}, 0, False)


def sdk_agent(run, **options):
    import agents
    import openai

    async def agent(base_url, api_key, model):
        assistant = agents.Agent(name="A", model=model, tools=[agents.function_tool(multiply)], **options)
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
            return await run(agents.Runner, assistant, config)

    return agent


@pytest.mark.parametrize("by_id", [False, True], ids=["whole input", "previous_response_id"])
def test_the_agents_sdk_streams_reasoning_a_forced_call_and_an_output_type(by_id):
    import agents

    async def run(runner, assistant, config):
        result = runner.run_streamed(assistant, "Hello", run_config=config, auto_previous_response_id=by_id)
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        thinking = [event.delta for event in events if event.type == "response.reasoning_text.delta"]
        assert "".join(thinking) == "Hm, so." and len(thinking) > 1
        return result.final_output.value

    settings = agents.ModelSettings(tool_choice="multiply", temperature=0, top_p=0.5)
    agent = sdk_agent(run, output_type=Product, model_settings=settings)
    episode, (text,) = played(agent, [MULTIPLY, THOUGHT + '{"value": 777}'])
    assert (episode.scores, len(episode.notices), text.count('"required": ["value"]')) == ({"agent": 777}, 3, 1)
    assert episode.masked_tokens > 0


def test_a_reply_that_is_cut_off_is_no_error_although_the_agents_sdk_raises():
    episode, _ = played(example("agents_sdk"), ["A long reply."], max_new_tokens=3)
    assert (episode.ending, episode.sampled_tokens) == ("length", 3)


@pytest.mark.parametrize(
    ("options", "method", "reply"),
    [
        ({}, "json_schema", '{"value": 777}'),
        ({"streaming": True}, "json_mode", '{"value": 777}'),
        ({}, "function_calling", call("Product", value=777)),
        ({"use_responses_api": True}, "json_schema", '{"value": 777}'),
    ],
)
def test_langchains_structured_output(options, method, reply):
    from langchain_openai import ChatOpenAI

    def agent(base_url, api_key, model):
        chat = ChatOpenAI(base_url=base_url, api_key=api_key, model=model, **options)
        return chat.with_structured_output(Product, method=method).invoke("Hello").value

    episode, (text,) = played(agent, [reply])
    assert episode.scores == {"agent": 777} and episode.masked_tokens > 0
    assert text.endswith(f"</think>\n\n{reply}<|im_end|>")


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_a_streaming_langchain_agent_that_sends_no_thinking_text_back_stays_one_sequence(use_responses_api):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ProviderStrategy
    from langchain_openai import ChatOpenAI

    def agent(base_url, api_key, model):
        options = {"streaming": True, "use_responses_api": use_responses_api}
        chat = ChatOpenAI(base_url=base_url, api_key=api_key, model=model, **options)
        graph = create_agent(chat, tools=[multiply], response_format=ProviderStrategy(Product))
        return graph.invoke({"messages": HELLO})["structured_response"].value

    episode, (text,) = played(agent, [THOUGHT + MULTIPLY, THOUGHT + '{"value": 777}'])
    assert (episode.scores, text.count("Hm, so.")) == ({"agent": 777}, 2)


def test_anthropics_client_streams_thinking_and_calls_and_counts_tokens():
    import anthropic

    def agent(base_url, api_key, model):
        tools = [{"name": "multiply", "input_schema": {"type": "object"}}]
        request = {"model": model, "tools": tools, "system": "Be brief.", "thinking": {"type": "adaptive"}}
        with anthropic.Anthropic(base_url=base_url, api_key=api_key) as client:
            with client.messages.stream(messages=HELLO, max_tokens=500, **request) as stream:
                first = stream.get_final_message()
            thinking, text, use = first.content
            assert (thinking.thinking, text.text, use.input) == ("Hm, so.", "Let me.", {"a": 111, "b": 7})
            result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "777"}]}
            messages = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
            count = client.messages.count_tokens(messages=messages, **request).input_tokens
            last = client.messages.create(messages=messages, max_tokens=500, stop_sequences=["END"], **request)
            assert (first.stop_reason, last.stop_reason, last.stop_sequence) == ("tool_use", "stop_sequence", "END")
            assert (last.content[0].text, last.usage.input_tokens) == ("Done.", count)
            with pytest.raises(anthropic.BadRequestError) as refusal:
                client.messages.create(messages=messages, max_tokens=500, **request)
            assert (refusal.value.body["type"], refusal.value.type) == ("error", "invalid_request_error")

    episode, (_,) = played(agent, [f"{THOUGHT}Let me.\n{MULTIPLY}", "Done. END more"])
    assert episode.ending == "max_turns"


def test_anthropics_client_forces_a_call_prefills_and_parses():
    import anthropic

    def agent(base_url, api_key, model):
        request = {"model": model, "max_tokens": 500}
        with anthropic.Anthropic(base_url=base_url, api_key=api_key) as client:
            tools = [{"name": "multiply", "input_schema": {"type": "object"}}]
            (use,) = client.messages.create(messages=HELLO, tools=tools, tool_choice={"type": "any"}, **request).content
            begun = [*HELLO, {"role": "assistant", "content": "It is"}]
            (rest,) = client.messages.create(messages=begun, **request).content
            assert (use.input, rest.text) == ({"a": 111, "b": 7}, " 777.")
            return client.messages.parse(messages=HELLO, output_format=Product, **request).parsed_output.value

    episode, _ = played(agent, [MULTIPLY, "It is 777.", '{"value": 777}'])
    assert episode.scores == {"agent": 777}
