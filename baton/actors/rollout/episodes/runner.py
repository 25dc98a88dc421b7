"""Runs a task's episodes, a limited number at a time, and scores them."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from baton.actors.rollout.engines.interface import Engine
from baton.actors.rollout.episodes.conversation import Conversation
from baton.actors.rollout.episodes.hosting.calls import DirectCalls
from baton.actors.rollout.episodes.hosting.pool import EpisodePool, History
from baton.actors.rollout.episodes.play import Play
from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.episodes.task import Task
from baton.actors.rollout.episodes.tool_environments import LiveEnvironment
from baton.actors.rollout.episodes.tools import Toolbox
from baton.actors.rollout.episodes.user_calls import UserThread
from baton.config.schema import RolloutConfig
from baton.rewards.conventions import Played
from baton.rewards.pool import RewardPool
from baton.types import Episode, GroupRequest, Message, Prompt, TokenPrompt, Transcript

if TYPE_CHECKING:
    from baton.actors.rollout.server.endpoint import Endpoint
    from baton.models.text.chat import ChatFormat


def as_messages(prompt: Prompt, system_prompt: str | None) -> list[Message]:
    messages = [{"role": "user", "content": str(prompt)}] if isinstance(prompt, str) else copy.deepcopy(prompt)
    if system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def with_prompt_text(request: GroupRequest, chat: ChatFormat) -> GroupRequest:
    """Decodes a prompt that was given as token ids, so that rewards can read it."""
    if not isinstance(prompt := request.prompt, TokenPrompt):
        return request
    return replace(request, prompt=TokenPrompt.of(prompt.ids, chat.decode(prompt.ids, special=False)))


class EpisodeRunner:
    """Runs one task's episodes on one replica, up to `max_concurrent_episodes` at a time."""

    def __init__(
        self,
        config: RolloutConfig,
        engine: Engine,
        prompter: Prompter,
        rewards: RewardPool,
        system_prompt: str | None,
        hide_secrets: Callable[[str], str],
        slots: asyncio.Semaphore | None = None,
    ) -> None:
        """`hide_secrets` is applied to tracebacks before they leave the replica. Its runners share their `slots`."""
        self._config = config
        self._engine = engine
        self._prompter = prompter
        self._rewards = rewards
        self._system_prompt = system_prompt
        self._hide_secrets = hide_secrets
        self._task = Task(config, rewards.takes_environments)
        self._workers = EpisodePool(config, hide_secrets) if self._task.in_processes else None
        self._slots = slots or asyncio.Semaphore(config.max_concurrent_episodes)
        self.endpoint: Endpoint | None = None  # an agent needs one

    def start(self) -> None:
        """Starts the worker processes in the background, so that the first episodes need not wait for them."""
        if self._workers:
            self._workers.start()

    async def close(self) -> None:
        if self._workers:
            await self._workers.close()
        await self._task.close()

    async def run_group(self, request: GroupRequest) -> AsyncGenerator[list[tuple[Episode, Transcript]], None]:
        """Yields scored episodes as they finish; or all at once, if a reward takes the whole group."""
        live_environments: dict[int, LiveEnvironment] = {}  # by index: the environments that a reward will look at
        kept = live_environments if self._rewards.takes_environments else None
        tasks = [asyncio.create_task(self.run(request, index, kept)) for index in request.indices]
        try:
            if self._rewards.takes_groups:
                played = await asyncio.gather(*tasks)
                await self._score_group(
                    request, [pair for pair in played if pair[0].finish_reason != "error"], live_environments
                )
                for episode, _ in played:
                    if episode.finish_reason != "error":
                        self._finalize_error(episode, at_fault=episode.reward_crashed)
                yield played
                return
            waiting = set(tasks)
            while waiting:
                done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                yield [task.result() for task in done]
        finally:
            for task in tasks:
                task.cancel()
            while live_environments:
                self._task.environment_for(request.data).release(live_environments.popitem()[1])

    async def _score_group(
        self, request: GroupRequest, played: Played, live_environments: dict[int, LiveEnvironment]
    ) -> None:
        """Calls the rewards that take a whole group."""

        async def call_with_environments(reward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
            if live_environments:
                arguments = arguments | {
                    "environments": [live_environments[episode.index].instance for episode, _ in played]
                }
            elif self._task.lends_environments:  # this row's environment is of the other kind
                return [None] * len(played)
            with UserThread() as thread:
                return await thread.call(reward, **arguments)

        request = with_prompt_text(request, self._prompter.chat)
        failures = await self._rewards.score(
            request, played, as_group=True, call_with_environments=call_with_environments
        )
        if failures:
            for live in live_environments.values():  # a call that timed out may still be using them
                live.reusable = False

    async def run(
        self, request: GroupRequest, index: int, kept: dict[int, LiveEnvironment] | None = None
    ) -> tuple[Episode, Transcript]:
        """If `kept` is given, the episode's environment is left there for the caller to release."""
        request = with_prompt_text(request, self._prompter.chat)
        play = await self._play(request, index, kept)
        if play.conversation.engine_error:
            raise play.conversation.engine_error
        episode, transcript = play.episode, play.finish()
        if episode.finish_reason == "error":
            self._finalize_error(episode, at_fault=not play.blameless)
        else:
            await self._rewards.score(request, [(episode, transcript)])
            self._finalize_error(episode, at_fault=episode.reward_crashed)
        return episode, transcript

    async def _play(self, request: GroupRequest, index: int, kept: dict[int, LiveEnvironment] | None) -> Play:
        """An episode that is lost with its worker process starts again, with the same seed."""
        history = History()
        while True:
            # The toolbox comes first, so that an episode which waits for a tool server holds no slot.
            async with self._task.toolbox_for(request.data).for_episode() as toolbox, self._slots:
                play = self._new_play(request, index, toolbox)
                if self._workers is None:
                    await self._play_on_threads(play, kept)
                    return play
                if await self._workers.run(play, history):
                    return play

    def _new_play(self, request: GroupRequest, index: int, toolbox: Toolbox) -> Play:
        has_next_turn = self._config.max_turns > 1
        conversation = Conversation(
            self._engine,
            self._prompter,
            (*request.seed, index),
            request.temperature,
            has_next_turn,
            request.top_p,
            request.top_k,
            request.stop,
            request.record_kept,
        )
        messages = as_messages(request.prompt, self._system_prompt)
        return Play(request, index, messages, conversation, self._task, toolbox, self._prompter, self.endpoint)

    async def _play_on_threads(self, play: Play, kept: dict[int, LiveEnvironment] | None) -> None:
        calls = DirectCalls(self._task)
        try:
            await play.run(calls)
        except BaseException:
            calls.release()
            raise
        if kept is not None and calls.live and play.episode.finish_reason != "error":
            kept[play.episode.index] = calls.live
        else:
            calls.release()

    def _finalize_error(self, episode: Episode, at_fault: bool) -> None:
        """Hides secrets in errors, and sets `error_reward` if the policy may be at fault and has sampled something."""
        episode.tool_failures = {name: self._hide_secrets(why) for name, why in episode.tool_failures.items()}
        if episode.error:
            episode.error = self._hide_secrets(episode.error)
            if episode.turns and at_fault:
                episode.error_reward = self._config.error_reward
