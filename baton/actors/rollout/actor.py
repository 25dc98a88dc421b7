"""The RolloutActor: one replica of the engine, with its episodes, rewards and HTTP endpoint."""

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
    from baton.actors.rollout.server.endpoint import Endpoint
    from baton.actors.weights.link import Address


class RolloutActor(Worker):
    """Samples and scores the groups that the controller submits. It lives until it fails or the run ends."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._tokens_seen = 0.0
        self._last_progress = time.monotonic()
        self._counters: Metrics = {}
        self._engine: Engine | None = None
        self._endpoint: Endpoint | None = None
        self._reward_models = RewardActors()

    async def start(self) -> tuple[int, bool]:
        """Loads the model. Returns how many ranks will receive weights, and whether a reward needs whole groups."""
        await self.prepare()
        from baton.actors.rollout.task_runners import TaskRunners

        config = self.setup.config
        self._tasks = TaskRunners(config, self._reward_models.score)
        (engine, self._prompter), _ = await asyncio.gather(asyncio.to_thread(self._load), self._tasks.start_rewards())
        await self._tasks.start_runners(engine, self._prompter)
        self._outbox = Outbox(self._tasks.run_group, config.rollout.max_concurrent_episodes)
        self._engine = engine
        return engine.ranks, self._tasks.takes_groups

    def describe(self) -> str:
        """How the engine computes the model."""
        return self.engine.describe()

    def use_reward_models(self, actors: dict[int, ActorHandle]) -> None:
        """Takes the RewardActor of each reward model, by the reward's index. A replacement comes the same way."""
        self._reward_models.update(actors)

    async def open_endpoint(self) -> str:
        """Starts the OpenAI-compatible server, and returns its base URL."""
        from baton.actors.rollout.server.endpoint import Endpoint

        config = self.setup.config
        self._endpoint = Endpoint(config.rollout, config.model.name, self.engine, self._prompter)
        self._tasks.use_endpoint(self._endpoint)
        return await self._endpoint.start(self.setup.host)

    def submit(self, requests: dict[int, GroupRequest]) -> None:
        """Starts the requests, and returns at once. `collect` reports each under its key here, its ticket."""
        self._outbox.start(requests)

    async def collect(self) -> tuple[Results, list[Transcript]]:
        """Waits for finished episodes. Call it with `num_returns=2`, so that transcripts travel by reference."""
        return await self._outbox.take()

    async def connect(self, address: Address) -> bool:
        """Joins the weight link that a train rank hosts at `address`. Returns whether to send a LoRA adapter alone."""
        await self.engine.connect(address, self.setup.host, self.link_timeout)
        return self.engine.takes_adapter

    async def load_weights(self) -> list[Receipt]:
        """Receives one weight update over the link, and returns a receipt for each engine rank."""
        receipts = await self.engine.load_weights()
        self._last_progress = time.monotonic()
        return receipts

    async def sleep(self) -> None:
        """Frees device memory for a trainer on the same GPU, until the next weight update."""
        await self.engine.sleep()

    def usage(self) -> Metrics:
        """Device usage, and the work that the engine has done since the last call."""
        before = self._counters
        self._counters = self.engine.counters()
        work = {f"engine/{name}": self._counters[name] - before.get(name, 0) for name in ("busy", "prefilled_tokens")}
        return super().usage() | work

    def stalled_for(self) -> float:
        """How long the engine has had requests without advancing any. Waiting for tools or rewards is not a stall."""
        if self._engine is None:
            return 0.0
        counters = self._engine.counters()
        tokens = counters["sampled_tokens"] + counters["prefilled_tokens"]
        if tokens != self._tokens_seen or not counters["requests"]:
            self._tokens_seen = tokens
            self._last_progress = time.monotonic()
        return time.monotonic() - self._last_progress

    def blocked_by(self) -> str | None:
        """The name of a user's async function that is blocking its event loop past its time limit, if any."""
        return user_calls.blocked_by()

    async def close(self) -> None:
        if self._engine is not None:
            await self._tasks.close()
            if self._endpoint:
                await self._endpoint.close()
            await self._engine.close()

    @property
    def engine(self) -> Engine:
        assert self._engine is not None, "start() comes first"
        return self._engine

    def _load(self) -> tuple[Engine, Prompter]:
        from baton.actors.rollout.episodes.prompting import Prompter
        from baton.models.text.chat import ChatFormat

        config = self.setup.config
        chat = ChatFormat(config.model, config.data.chat_template_kwargs)
        record = config.algorithm.replay_routing
        lora = config.lora if config.lora.rank else None
        if self.setup.engine == "vllm":
            from baton.actors.rollout.engines.vllm.engine import VllmEngine

            engine = VllmEngine(
                config.model, config.rollout, self.device, chat.max_context, self.setup.colocated, record, lora
            )
            return engine, Prompter(chat)
        from baton.actors.rollout.engines.torch_engine import TorchEngine

        built_in = TorchEngine(
            config.model,
            self.device,
            record_experts=record,
            lora=lora,
            keep_cache=config.rollout.keep_cache,
            **config.rollout.engine_args,
        )
        return built_in, Prompter(chat)
