"""Actors that only sleep, and return or read payloads of a realistic size."""

import asyncio
import random
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np

from baton.actors.rollout.actor import RolloutActor
from baton.actors.rollout.outbox import Outbox
from baton.actors.worker import Worker
from baton.algorithms.advantages import group_normalized, weighted_rewards
from baton.types import Batch, Episode, GroupRequest, Receipt, StepResult, TokenSequence, Transcript, fetch

TOKENS, PROMPT = 4096, 512
EPISODE_SECONDS, TRAIN_SECONDS = 3.0, 1.0  # episodes take from a tenth of that to all of it


class SleepingRollout(RolloutActor):
    """The real actor's messages, about episodes that end one by one."""

    async def start(self) -> tuple[int, bool]:
        self._outbox, self._version = Outbox(self.run_group, self.setup.config.rollout.max_concurrent_episodes), -1
        return 1, False

    async def run_group(self, request: GroupRequest) -> AsyncGenerator[list[tuple[Episode, Transcript]], None]:
        now, version = 0.0, self._version
        for index, end in zip(request.indices, sorted(random.uniform(0.1, 1) for _ in request.indices)):
            await asyncio.sleep((end - now) * EPISODE_SECONDS)
            now = end
            episode = Episode(request.step, request.row, request.group, index, scores={"reward": random.random()})
            episode.prompt_tokens, episode.sampled_tokens, episode.total_tokens = PROMPT, TOKENS - PROMPT, TOKENS
            episode.turns, episode.oldest_version = 1, version
            ids, mask = (
                np.random.randint(150_000, size=TOKENS, dtype=np.int32),
                (np.arange(TOKENS) >= PROMPT).astype(np.int8),
            )
            sequence = TokenSequence(ids, mask, -np.random.rand(TOKENS).astype(np.float32) * mask, ids * 0 + version)
            text = f"{index}" + "word" * (TOKENS - PROMPT)
            yield [(episode, Transcript(text, [{"role": "assistant", "content": text}], [sequence]))]

    def describe(self) -> str:
        return "sleeps"

    async def connect(self, address: Any) -> None:
        pass

    async def load_weights(self) -> list[Receipt]:
        self._version += 1
        return [Receipt(self._version, "")]

    def usage(self) -> dict[str, float]:
        return Worker.usage(self)


class SleepingTrainer(Worker):
    async def prepare(self) -> None:
        pass

    async def listen(self, replica: int | None) -> None:
        pass

    async def start(self, rank: int, address: None) -> dict[str, str]:
        self._rank = rank
        return {}

    async def connect(self, replica: int, ranks: int) -> bool:
        return True

    def stalled_for(self) -> float:
        return 0.0

    async def train(self, batch: Batch, options: Any) -> StepResult | None:
        rewards = weighted_rewards(batch.episodes, {})
        advantages = group_normalized(rewards, np.array([episode.group for episode in batch.episodes]))
        size = len(batch.episodes) // self.setup.config.train.replicas
        share = await asyncio.to_thread(fetch, batch.transcripts[self._rank * size :][:size])
        assert all(len(transcript.sequences[0].token_ids) == TOKENS for transcript in share)
        await asyncio.sleep(TRAIN_SECONDS)
        metrics = dict.fromkeys(("logprob_error/mean", "update/skipped", "grad_norm"), 0.0)
        return None if self._rank else StepResult(metrics, rewards.tolist(), advantages.tolist())

    async def send_weights(self, version: int, replicas: list[int], adapter_only: bool) -> tuple[Receipt, list[int]]:
        return Receipt(version, ""), []

    async def export(self, *_: Any) -> None:
        pass
