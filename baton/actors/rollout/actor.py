"""The RolloutActor: one replica of the engine, with its episodes, rewards and endpoint. A thin shell round them."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from baton.actors.rollout.episodes import user_calls
from baton.actors.rollout.outbox import Outbox, Results
from baton.actors.rollout.reward_actor import RewardActors
from baton.actors.worker import Setup, Worker
from baton.types import GroupRequest, Metrics, Receipt, Transcript

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    from baton.actors.rollout.engines.interface import Engine
    from baton.actors.rollout.episodes.prompting import Prompter
    from baton.actors.weights.link import Address


class RolloutActor(Worker):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._progress = 0.0, time.monotonic()
        self._counters: Metrics = {}
        self._engine: Engine | None = None
        self._models = RewardActors()

    async def start(self) -> tuple[int, bool]:
        """Loads the model. Returns how many ranks will receive weights, and whether a reward needs whole groups."""
        await self.prepare()
        from baton.actors.rollout.episodes.runner import EpisodeRunner
        from baton.rewards.pool import RewardPool

        config = self.setup.config
        self._rewards = RewardPool(
            config.rewards,
            config.rollout.reward_workers,
            config.rollout.reward_memory_gb,
            config.train.steps,
            self._models.score,
        )
        (engine, self._prompter), _ = await asyncio.gather(asyncio.to_thread(self._load), self._rewards.start())
        self._runner = EpisodeRunner(config, engine, self._prompter, self._rewards)
        self._outbox = Outbox(self._runner.run_group, config.rollout.max_concurrent_episodes)
        self._engine = engine
        return engine.ranks, self._rewards.compares

    def use_reward_models(self, actors: dict[int, ActorHandle]) -> None:
        """Takes the RewardActor of each reward model, by the reward's index. A replacement comes the same way."""
        self._models.update(actors)

    async def open_endpoint(self) -> str:
        from baton.actors.rollout.server.endpoint import Endpoint

        self._runner.endpoint = Endpoint(self.setup.config, self.engine, self._prompter)
        return await self._runner.endpoint.start(self.setup.host)

    def submit(self, requests: dict[int, GroupRequest]) -> None:
        self._outbox.start(requests)

    async def collect(self) -> tuple[Results, list[Transcript]]:
        return await self._outbox.take()

    async def connect(self, address: Address) -> None:
        await self.engine.connect(address, self.setup.host, self.patience)

    async def load_weights(self) -> list[Receipt]:
        receipts = await self.engine.load_weights()
        self._progress = self._progress[0], time.monotonic()
        return receipts

    async def sleep(self) -> None:
        await self.engine.sleep()

    def usage(self) -> Metrics:
        """With what the engine has done since the last call."""
        before, self._counters = self._counters, self.engine.counters()
        work = {f"engine/{name}": self._counters[name] - before.get(name, 0) for name in ("busy", "prefilled_tokens")}
        return super().usage() | work

    def stalled_for(self) -> float:
        """How long the engine has had requests without advancing any. Waiting for tools or rewards is not a stall."""
        if self._engine is None:
            return 0.0
        counters = self._engine.counters()
        work = counters["sampled_tokens"] + counters["prefilled_tokens"]
        if work != self._progress[0] or not counters["requests"]:
            self._progress = work, time.monotonic()
        return time.monotonic() - self._progress[1]

    def blocked_by(self) -> str | None:
        return user_calls.blocked_by()

    async def close(self) -> None:
        if self._engine is not None:
            if self._runner.endpoint:
                await self._runner.endpoint.close()
            self._rewards.close()
            await self._engine.close()

    @property
    def engine(self) -> Engine:
        assert self._engine is not None, "start() comes first"
        return self._engine

    def _load(self) -> tuple[Engine, Prompter]:
        from baton.actors.rollout.episodes.prompting import Prompter
        from baton.models.chat import ChatFormat

        config = self.setup.config
        chat = ChatFormat(config.model, config.data.chat_template_kwargs)
        if self.setup.engine == "vllm":
            from baton.actors.rollout.engines.vllm_engine import VllmEngine

            return VllmEngine(config, self.device, chat.max_context, self.setup.colocated), Prompter(chat)
        from baton.actors.rollout.engines.torch_engine import TorchEngine

        return TorchEngine(config.model, self.device, **config.rollout.engine_args), Prompter(chat)
