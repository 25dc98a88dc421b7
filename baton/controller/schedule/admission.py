"""Keeps the rollout side supplied with draws, and gathers each step's batch from them."""

from __future__ import annotations

import asyncio
import math
from collections import deque

import numpy as np

from baton.algorithms.advantages import scored_groups, weighted_rewards
from baton.config.schema import Config
from baton.controller.data.draws import PromptSource
from baton.controller.schedule.dispatch import Dispatcher
from baton.rewards.calling import reward_weights
from baton.types import Batch


class Feed:
    """Blocks of draws are used in the order in which they were drawn, each in one step. None is left over."""

    def __init__(self, config: Config, prompts: PromptSource, dispatcher: Dispatcher, step: int) -> None:
        self._config, self._prompts, self._dispatcher = config, prompts, dispatcher
        self._blocks: deque[tuple[asyncio.Future[Batch], int]] = deque()  # each with the position after it
        self.positions = {step: prompts.position}  # the draws used up by each of the last two steps

    def admit(self, step: int, up_to: int) -> None:
        """Starts on the blocks for these steps that are not yet in flight."""
        for ahead in range(step + len(self._blocks), up_to + 1):
            self._submit(ahead)

    async def collect(self, step: int) -> Batch:
        """The next block. With dynamic sampling, further ones too, until enough groups have something to teach."""
        batch, wanted = Batch(step, [], []), self._config.train.prompts_per_step
        refills = self._config.algorithm.resolved().refills
        for left in reversed(range(refills + 1)):
            block, position = self._blocks.popleft()
            _extend(batch, await block)
            kept = _drop_groups(batch, self._config) if refills else wanted
            if kept == wanted:
                break
            if left and not self._blocks:  # as many as the share kept so far suggests
                drawn = batch.episodes[-1].group + 1
                self._submit(step, min(wanted, math.ceil((wanted - kept) * drawn / max(kept, 1))))
        self.positions = {step - 1: self.positions[step - 1], step: position}
        return batch

    def _submit(self, step: int, count: int | None = None) -> None:
        oldest = step - 1 - self._config.algorithm.max_staleness
        self._blocks.append((self._dispatcher.submit(self._prompts.block(step, count), oldest), self._prompts.position))


def _extend(batch: Batch, block: Batch) -> None:
    first = batch.episodes[-1].group + 1 if batch.episodes else 0
    for episode in block.episodes:
        episode.step, episode.group = batch.step, first + episode.group
    batch.episodes += block.episodes
    batch.transcripts += block.transcripts


def _drop_groups(batch: Batch, config: Config) -> int:
    """DAPO's dynamic sampling: only the first groups whose rewards differ are trained. Returns how many they are."""
    groups = [episode.group for episode in batch.episodes]
    rewards = weighted_rewards(batch.episodes, reward_weights(config.rewards))
    compared = {groups[members[0]]: rewards[members] for members in scored_groups(rewards, groups) if len(members) > 1}
    varied = [group for group, scores in compared.items() if np.ptp(scores)]
    kept = varied[: config.train.prompts_per_step]
    reasons = dict.fromkeys(compared, "flat") | dict.fromkeys(varied, "surplus") | dict.fromkeys(kept)
    for episode in batch.episodes:
        episode.dropped = reasons.get(episode.group, "unscored")
    return len(kept)
