"""What the HTTP endpoint must do on every engine. A test module subclasses EndpointSuite and supplies `rig`."""

import asyncio
from contextlib import asynccontextmanager

import openai
import pytest
import reference
import tiny
import torch

from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.server.endpoint import Endpoint
from baton.models.text.chat import ChatFormat

HELLO = [{"role": "user", "content": "Hello there"}]


@asynccontextmanager
async def serving(config, engine, prompter, key="unused"):
    endpoint = Endpoint(config.rollout, config.model.name, engine, prompter)
    async with openai.AsyncOpenAI(base_url=await endpoint.start("127.0.0.1"), api_key=key, max_retries=0) as client:
        try:
            yield client
        finally:
            await endpoint.close()


def served(rig, stops=True, **rollout):
    config = tiny.config(rig.folder, rollout={"temperature": 0.7, "max_new_tokens": 8} | rollout)
    config.model.max_context = 512
    chat = ChatFormat(config.model)
    chat.stop_ids = chat.stop_ids if stops else frozenset()
    return serving(config, rig.engine, Prompter(chat))


@pytest.mark.filterwarnings("ignore:deprecated")  # what the openai client says of /v1/completions
class EndpointSuite:
    def test_replies_carry_the_exact_tokens_and_logprobs_and_streaming_gives_the_same(self, rig):
        request = {"model": "m", "n": 3, "seed": 1, "logprobs": True, "top_logprobs": 2, "max_tokens": 30}
        request |= {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]}

        async def scenario():
            async with served(rig) as client:
                whole = await client.chat.completions.create(**request, extra_body={"return_tokens_as_token_ids": True})
                stream = await client.chat.completions.create(
                    **request, stream=True, stream_options={"include_usage": True}
                )
                return whole, [chunk async for chunk in stream]

        whole, chunks = rig.run(scenario())
        assert chunks[-1].usage == whole.usage
        assert whole.usage.completion_tokens == sum(
            len(choice.message.generation_token_ids) for choice in whole.choices
        )
        for choice in whole.choices:
            message, parts = choice.message, [part for c in chunks for part in c.choices if part.index == choice.index]
            ids = message.generation_token_ids
            expected = reference.logprobs(rig.model, message.prompt_token_ids + ids, 0.7)[-len(ids) :]
            assert (expected - torch.tensor(message.generation_log_probs)).abs().max() < rig.tolerance
            assert [entry.token for entry in choice.logprobs.content] == [f"token_id:{token}" for token in ids]
            assert "".join(part.delta.content for part in parts) == message.content
            assert (parts[-1].finish_reason, parts[-1].delta.generation_token_ids) == (choice.finish_reason, ids)
            assert sum(len(part.logprobs.content) for part in parts if part.logprobs) == len(ids)

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_client_that_disconnects_frees_its_slot(self, rig, stream):
        async def ask(client):
            reply = await client.chat.completions.create(model="m", messages=HELLO, max_tokens=450, n=4, stream=stream)
            async with reply:
                return [chunk async for chunk in reply]

        async def scenario():
            async with served(rig, stops=False) as client, asyncio.timeout(60):
                before, asking = rig.engine.counters()["sampled_tokens"], asyncio.create_task(ask(client))
                while rig.engine.counters()["sampled_tokens"] < before + 8:
                    await asyncio.sleep(0.005)
                asking.cancel()
                while rig.engine.counters()["requests"]:
                    await asyncio.sleep(0.005)
                assert rig.engine.counters()["sampled_tokens"] - before < 4 * 300

        rig.run(scenario())

    def test_a_requests_own_settings_are_followed_outside_an_episode(self, rig):
        prompt = [7, 8, 9, 10]

        async def scenario():
            async with served(rig, stops=False) as client:
                settings = [{"temperature": 1e-40}, {"top_p": 0}, {"extra_body": {"top_k": 1}}, {"temperature": 1.5}]
                return [await client.completions.create(model="m", prompt=prompt, **each) for each in settings]

        *greedy, warm = [reply.choices[0] for reply in rig.run(scenario())]
        assert greedy[0].generation_token_ids == greedy[1].generation_token_ids == greedy[2].generation_token_ids
        expected = reference.logprobs(rig.model, prompt + warm.generation_token_ids, 1.5)[-8:]
        assert (expected - torch.tensor(warm.generation_log_probs)).abs().max() < rig.tolerance

    def test_hundreds_of_clients_lose_no_request_while_weights_are_updated(self, rig):
        """86 on each route. Prompts differ in length, so that a reply that went to another client would show."""
        routes = [ask_chat, ask_completions, ask_responses, ask_messages]

        def text_of(number):
            return f"Number {number}" + "!" * (number // 8)

        async def scenario():
            async with served(rig, stops=False) as client:
                await rig.connect()
                asks = [routes[number % 4](client, text_of(number), number % 8 >= 4) for number in range(344)]
                asking, interrupted = asyncio.gather(*asks), 0
                while not asking.done():
                    if interrupted < 3 and rig.engine.counters()["requests"]:
                        interrupted += 1
                        rig.change_weights()
                        await rig.send(rig.weights())
                    await asyncio.sleep(0.02)
                return await asking, interrupted

        replies, interrupted = rig.run(scenario())
        assert interrupted == 3
        words = tiny.tokenizer()
        for number, (prompt, sampled) in enumerate(replies):
            text = text_of(number)
            if number % 4 != 1:
                text = words.apply_chat_template(as_user(text), add_generation_prompt=True, tokenize=False)
            ids = words.encode(text)
            assert (prompt, sampled) == (ids if number % 4 < 2 else len(ids), 24)


def as_user(text):
    return [{"role": "user", "content": text}]


# Each of these gives the prompt's ids, or else their number, and the number of tokens that were sampled.


async def ask_chat(client, text, stream):
    reply = await client.chat.completions.create(model="m", messages=as_user(text), max_tokens=24, stream=stream)
    last = [chunk async for chunk in reply][-1].choices[0].delta if stream else reply.choices[0].message
    assert len(last.generation_token_ids) == len(last.generation_log_probs)
    return last.prompt_token_ids, len(last.generation_token_ids)


async def ask_completions(client, text, stream):
    reply = await client.completions.create(model="m", prompt=text, max_tokens=24, stream=stream)
    last = ([chunk async for chunk in reply][-1] if stream else reply).choices[0]
    return last.prompt_token_ids, len(last.generation_token_ids)


async def ask_responses(client, text, stream):
    reply = await client.responses.create(model="m", input=text, max_output_tokens=24, stream=stream)
    usage = ([event async for event in reply][-1].response if stream else reply).usage
    return usage.input_tokens, usage.output_tokens


async def ask_messages(client, text, stream):
    """Through the openai client, since the environment of vLLM has no other."""
    body = {"messages": as_user(text), "max_tokens": 24, "stream": stream}
    reply = await client.post(
        "/v1/messages", body=body, cast_to=object, stream=stream, stream_cls=openai.AsyncStream[object]
    )
    if not stream:
        return reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]
    first, *_, ending, _ = [event async for event in reply]
    return first["message"]["usage"]["input_tokens"], ending["usage"]["output_tokens"]
