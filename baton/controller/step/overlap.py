"""Gives the trainers a step's finished groups while the rest are still being sampled.

Nothing here can change a result. The trainers check their early work against the batch that the step trains in the end.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from baton.config.schema import Config
from baton.controller.fleet.trainers import Trainers
from baton.controller.schedule.dispatch import WorkerLost
from baton.controller.schedule.sampling import Scheduler, Submission
from baton.errors import BatonError
from baton.rewards.weighting import RewardWeights
from baton.types import Batch, Episode, Stored, TrainOptions


class Offer(NamedTuple):
    """Whole groups, and what they are expected to be trained with."""

    episodes: list[Episode]
    transcripts: list[Stored]
    options: TrainOptions


class Overlap:
    """One step's offers. It runs on the controller's loop.

    Whenever the trainers are free they take all that are waiting. So busy trainers get large pieces, which pack well.
    """

    def __init__(self, config: Config, trainers: Trainers, step: int) -> None:
        self._algorithm = config.algorithm.resolved()
        self._reward_weights = RewardWeights(config)
        self._trainers = trainers
        self._step = step
        self._waiting: list[Offer] = []
        self._feeding: asyncio.Task[None] | None = None

    def offer(self, offer: Offer) -> None:
        self._waiting.append(offer)
        if self._feeding is None or self._feeding.done():
            self._feeding = asyncio.create_task(self._feed())

    async def offer_as_they_finish(self, scheduler: Scheduler, submission: Submission) -> None:
        """Guesses that these groups are the step's batch. The last ones to finish are left to `train`."""
        count = len(submission.requests)
        updates = self._algorithm.minibatches
        in_first_update = count if updates == 1 else 0.75 * (count // updates)  # masked episodes move its end
        known: set[int] = set()
        while True:
            finished = await scheduler.finished(submission, known)
            known |= finished.keys()
            if len(known) == count:
                return
            for number, (episodes, transcripts) in finished.items():
                if number + 1 <= in_first_update and not self._will_be_dropped(episodes):
                    self.offer(Offer(episodes, transcripts, TrainOptions()))

    def close(self) -> None:
        """From any thread. A piece that has begun goes on to its end, and the trainers' lock waits for that."""
        self._waiting = []

    def _will_be_dropped(self, group: list[Episode]) -> bool:
        """By dynamic sampling, because its rewards do not differ."""
        rewards = self._reward_weights.rewards(group)
        return bool(self._algorithm.refills) and len(set(rewards[~np.isnan(rewards)])) < 2

    async def _feed(self) -> None:
        with suppress(WorkerLost, BatonError):  # the step's own call to `train` meets the same failure, and reports it
            while waiting := self._waiting:
                _, alike = next(groupby(waiting, _kind))
                offers = list(alike)
                del waiting[: len(offers)]
                await self._trainers.train_ahead(*_joined(self._step, offers))


def _kind(offer: Offer) -> tuple[Any, ...]:
    return offer.options.loss, offer.options.advantages is None, set(offer.options.columns)


def _joined(step: int, offers: list[Offer]) -> tuple[Batch, TrainOptions]:
    batch = Batch(step, [], [stored for offer in offers for stored in offer.transcripts])
    groups = (group for offer in offers for _, group in groupby(offer.episodes, lambda episode: episode.group))
    for number, group in enumerate(groups):
        batch.episodes += [replace(episode, group=number) for episode in group]
    first = offers[0].options
    options = TrainOptions(first.loss)
    if first.advantages is not None:
        options.advantages = [entry for offer in offers for entry in offer.options.advantages or []]
    options.columns = {name: [e for offer in offers for e in offer.options.columns[name]] for name in first.columns}
    return batch, options
