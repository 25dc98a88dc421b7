"""An engine that says what a test tells it to, since a random model never calls a tool or reasons."""

import asyncio
import re

import tiny

from baton.actors.rollout.engines.interface import Token
from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.episodes.runner import EpisodeRunner
from baton.config.secrets import SecretFilter
from baton.models.text.chat import ChatFormat
from baton.rewards.pool import RewardPool
from baton.types import GroupRequest


class ScriptedEngine:
    """Spells each reply one character at a time, which is never how the tokenizer would split it."""

    def __init__(self, chat, replies):
        self.chat, self.replies, self.turns = chat, replies, []

    async def generate(self, request):
        text = self.replies[(request.seed[-1] - 1) % len(self.replies)]
        ids = [token for character in text for token in self.chat.encode(character)] + [
            self.chat.tokenizer.eos_token_id
        ]
        self.turns.append((request.prompt, ids[: request.max_tokens]))
        for token in ids[: request.max_tokens]:
            await asyncio.sleep(0)
            yield Token(token, -1.0, 0)


class WholeReplies(ScriptedEngine):
    """Tokenizes each reply whole, so that it can hold special tokens, and adds no stop token."""

    async def generate(self, request):
        ids = self.chat.encode(self.replies[request.seed[-1] - 1])
        ids = ids[: request.max_tokens]
        self.turns.append((request.prompt, ids))
        for token in ids:
            yield Token(token, -1.0, 0)


class Continuing(ScriptedEngine):
    """Goes on from whatever part of its reply the prompt ends with, as after a forced opening. It keeps the requests."""

    def __init__(self, chat, replies):
        super().__init__(chat, replies)
        self.requests = []

    async def generate(self, request):
        self.requests.append(request)
        text, prompt = self.replies[request.seed[-1] - 1], self.chat.decode(request.prompt)
        written = max(length for length in range(len(text) + 1) if prompt.endswith(text[:length]))
        pieces = re.findall(r"<\|[\w/]+\|?>|<\w+\|>|.", text[written:], re.S)
        ids = [token for piece in pieces for token in self.chat.encode(piece)]
        ids += [] if ids and ids[-1] in self.chat.stop_ids else [self.chat.tokenizer.eos_token_id]
        self.turns.append((request.prompt, said := []))  # a stop string may end it early
        for token in ids[: request.max_tokens]:
            said.append(token)
            yield Token(token, -1.0, 0)


def parts(folder, replies, context=None, **rollout):
    """On threads unless a test says otherwise, since a worker would take seconds to import the test's module."""
    config = tiny.config(folder, rollout={"max_new_tokens": 400, "run_in": "threads"} | rollout)
    config.model.max_context = context
    prompter = Prompter(ChatFormat(config.model))
    return config, ScriptedEngine(prompter.chat, replies), prompter


def runner_for(config, engine, prompter, rewards=None):
    rewards = rewards or RewardPool([], 1)
    return EpisodeRunner(config.rollout, engine, prompter, rewards, config.data.system_prompt, SecretFilter(config))


def play(config, engine, prompter, count=1, **sampling):
    """The (episode, transcript) of each member of a group, in the order in which they finish."""

    async def main():
        runner = runner_for(config, engine, prompter)
        if config.rollout.agent:
            from baton.actors.rollout.server.endpoint import Endpoint

            runner.endpoint = Endpoint(config.rollout, config.model.name, engine, prompter)
            await runner.endpoint.start("127.0.0.1")
        request = GroupRequest(
            1,
            0,
            0,
            {"secret": 5, "numbers": [1, 2, 3, 4], "a": 1, "b": 2, "answer": 3},
            "What is the number?",
            range(count),
            (0,),
            1.0,
            stop=tuple(config.rollout.stop),
            **sampling,
        )
        results = [await task for task in asyncio.as_completed([runner.run(request, i) for i in range(count)])]
        if runner.endpoint:
            await runner.endpoint.close()
        return results

    return asyncio.run(main())


def play_agent(chat, agent, replies, sampling=None, **rollout):
    """One episode of an agent that must not fail, on a `Continuing` engine: (episode, transcript, engine)."""
    defaults = {"agent": agent, "max_new_tokens": 600, "max_turns": len(replies), "run_in": "threads"}
    engine = Continuing(chat, replies)
    config = tiny.config("unused", rollout=defaults | rollout)
    ((episode, transcript),) = play(config, engine, Prompter(chat), **sampling or {})
    assert episode.error is None, episode.error
    assert episode.sampled_tokens == sum(sequence.loss_mask.sum() for sequence in transcript.sequences)
    return episode, transcript, engine


def assert_token_exact(transcript, engine):
    """Each run of trained tokens is one reply, and what comes before it is the very prompt that the engine got."""
    found = []
    for sequence in transcript.sequences:
        ids, mask = sequence.token_ids.tolist(), [*sequence.loss_mask.tolist(), 0]
        starts = [i for i in range(len(ids)) if mask[i] and not mask[i - 1]]
        found += [(ids[:start], ids[start : mask.index(0, start)]) for start in starts]
    assert sorted(found) == sorted(engine.turns)
