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

    def test_256_clients_lose_no_request_while_weights_are_updated(self, rig):
        async def ask(client, number):
            messages = [{"role": "user", "content": f"Number {number}"}]
            reply = await client.chat.completions.create(
                model="m", messages=messages, max_tokens=24, stream=number % 2 == 1
            )
            return [chunk async for chunk in reply][-1].choices[0].delta if number % 2 else reply.choices[0].message

        async def scenario():
            async with served(rig, stops=False) as client:
                await rig.connect()
                asking, interrupted = asyncio.gather(*(ask(client, number) for number in range(256))), 0
                while not asking.done():
                    if interrupted < 3 and rig.engine.counters()["requests"]:
                        interrupted += 1
                        rig.change_weights()
                        await rig.send(rig.weights())
                    await asyncio.sleep(0.02)
                return await asking, interrupted

        replies, interrupted = rig.run(scenario())
        assert interrupted == 3
        for reply in replies:
            assert len(reply.generation_token_ids) == len(reply.generation_log_probs) == 24
        words = tiny.tokenizer()
        assert all(f"Number {number}<" in words.decode(reply.prompt_token_ids) for number, reply in enumerate(replies))
