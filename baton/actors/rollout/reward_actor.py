"""The actor that holds a reward model, and a rollout replica's way to reach it."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING, Any

from ray.exceptions import RayActorError

from baton.actors.worker import Setup, Worker
from baton.config.schema import RewardConfig
from baton.config.tasks import rewards_by_key
from baton.errors import BatonError, one_line
from baton.types import Message

if TYPE_CHECKING:
    from baton.rewards.classifier import Classifier


class RewardActor(Worker):
    """Serves one reward model to all replicas. Requests that arrive during a batch make up the next batch."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._waiting: list[tuple[list[Message], asyncio.Future[float | str]]] = []
        self._arrived = asyncio.Event()
        self._busy_since: float | None = None

    async def start(self, index: int) -> None:
        """Loads the model of the reward at `index` among those of all the tasks."""
        key, config = list(rewards_by_key(self.setup.config).items())[index]
        try:
            self._classifier = await asyncio.to_thread(self._load, config, key)
        except Exception as error:
            raise BatonError(f"{key}: the reward model could not be loaded. {one_line(error)}") from None
        self._serving = asyncio.create_task(self._serve())

    async def score(self, messages: list[Message]) -> float | str:
        """The score, or what went wrong."""
        answer: asyncio.Future[float | str] = asyncio.get_running_loop().create_future()
        self._waiting.append((messages, answer))
        self._arrived.set()
        return await answer

    def stalled_for(self) -> float:
        """For how many seconds the current batch has been on the device."""
        return 0.0 if self._busy_since is None else time.monotonic() - self._busy_since

    async def _serve(self) -> None:
        while await self._arrived.wait():
            self._arrived.clear()
            waiting = self._waiting
            self._waiting = []
            results = await asyncio.to_thread(self._score_all, [messages for messages, _ in waiting])
            for (_, answer), result in zip(waiting, results):
                if not answer.done():
                    answer.set_result(result)

    def _score_all(self, conversations: list[list[Message]]) -> list[float | str]:
        results: dict[int, float | str] = {}
        try:
            sequences = [self._classifier.encode(messages) for messages in conversations]
            for places in self._classifier.batches(sequences):
                self._busy_since = time.monotonic()
                results.update(zip(places, self._classifier.score([sequences[place] for place in places])))
        except Exception as error:
            if len(conversations) == 1:
                return [one_line(error)]
            return [self._score_all([messages])[0] for messages in conversations]  # so that only the bad one fails
        finally:
            self._busy_since = None
        return [results[place] for place in range(len(conversations))]

    def _load(self, config: RewardConfig, key: str) -> Classifier:
        from baton.models.loading import compute_dtype
        from baton.rewards.calling import Reward
        from baton.rewards.classifier import Classifier

        settings = Reward(config, key).function
        return Classifier(settings, self.device, compute_dtype(settings.dtype, self.device))


class RewardActors:
    """A replica's client for the RewardActors.

    If an actor dies, calls are retried until its replacement answers. The controller limits that wait.
    """

    def __init__(self) -> None:
        self._actors: dict[int, Any] = {}

    def update(self, actors: dict[int, Any]) -> None:
        self._actors |= actors

    async def score(self, index: int, messages: list[Message]) -> float:
        while True:
            try:
                result = await self._actors[index].score.remote(messages)
            except RayActorError:
                await asyncio.sleep(1)
                continue
            if isinstance(result, str):
                raise BatonError(result)
            return result
