"""What plays and scores each task's episodes on one replica."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from functools import partial
from typing import TYPE_CHECKING

from baton.actors.rollout.engines.interface import Engine
from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.episodes.runner import EpisodeRunner
from baton.config.schema import Config, RewardConfig
from baton.config.secrets import SecretFilter
from baton.config.tasks import reward_models
from baton.rewards.pool import AskModel, RewardPool
from baton.types import Episode, GroupRequest, Message, Transcript

if TYPE_CHECKING:
    from baton.actors.rollout.server.endpoint import Endpoint


class TaskRunners:
    """An EpisodeRunner and a RewardPool for each task. They share the engine and `max_concurrent_episodes`."""

    def __init__(self, config: Config, ask_model: AskModel) -> None:
        """`ask_model` takes a reward model's index in the whole run."""
        self._config = config
        self._ask_model = ask_model
        self._models = reward_models(config)
        self._views = config.by_task()
        self._pools = {task: self._pool(view) for task, view in self._views.items()}
        self._runners: dict[str | None, EpisodeRunner] = {}
        self.takes_groups = any(pool.takes_groups for pool in self._pools.values())

    async def start_rewards(self) -> None:
        await asyncio.gather(*(pool.start() for pool in self._pools.values()))

    async def start_runners(self, engine: Engine, prompter: Prompter) -> None:
        """Making one blocks while it loads the user's code and lists the tools of MCP servers."""
        slots = asyncio.Semaphore(self._config.rollout.max_concurrent_episodes)
        hide_secrets = SecretFilter(self._config)
        for task, view in self._views.items():
            parts = view.rollout, engine, prompter, self._pools[task], view.data.system_prompt, hide_secrets, slots
            self._runners[task] = await asyncio.to_thread(EpisodeRunner, *parts)
            self._runners[task].start()

    def use_endpoint(self, endpoint: Endpoint) -> None:
        for runner in self._runners.values():
            runner.endpoint = endpoint

    def run_group(self, request: GroupRequest) -> AsyncGenerator[list[tuple[Episode, Transcript]], None]:
        return self._runners[request.task].run_group(request)

    async def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        await asyncio.gather(*(runner.close() for runner in self._runners.values()))

    def _pool(self, view: Config) -> RewardPool:
        rollout = view.rollout
        ask_model = partial(self._score_with_model, view.rewards)
        return RewardPool(view.rewards, rollout.reward_workers, rollout.reward_memory_gb, view.train.steps, ask_model)

    async def _score_with_model(self, rewards: list[RewardConfig], place: int, messages: list[Message]) -> float:
        index = next(index for index, args in self._models.items() if args == rewards[place].args)
        return await self._ask_model(index, messages)
