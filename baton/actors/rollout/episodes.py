"""Plays one episode to its end and scores it. Whatever goes wrong in the user's code ends that episode alone."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from baton import user_code
from baton.actors.rollout.conversation import Conversation
from baton.actors.rollout.engine import Engine
from baton.actors.rollout.prompting import ContextFull, Prompter, Turn
from baton.actors.rollout.tools import Toolbox
from baton.actors.rollout.user_calls import UserThread
from baton.config.schema import Config, RolloutConfig
from baton.errors import ConfigError
from baton.rewards.calling import as_score
from baton.rewards.pool import RewardPool
from baton.types import Episode, GroupRequest, Message, Prompt, Transcript
from baton.user_code import Parameters

if TYPE_CHECKING:
    from baton.actors.rollout.endpoint import Endpoint

_CLOSE_SECONDS = 10


def as_messages(prompt: Prompt, system_prompt: str | None) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else copy.deepcopy(prompt)
    if system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


class Task:
    """The user's tools, environment and agent."""

    def __init__(self, config: RolloutConfig) -> None:
        self.toolbox = Toolbox(config.tools, config.tool_timeout)
        self.environment = config.environment and user_code.load(config.environment, "rollout.environment")
        self.agent: Any = config.agent and user_code.load(config.agent, "rollout.agent")
        self._askers: dict[str, Parameters] = {}  # by config key
        if self.agent:
            self._askers["rollout.agent"] = Parameters(self.agent)
        if self.environment:
            if not isinstance(self.environment, type) or not hasattr(self.environment, "step"):
                raise ConfigError("rollout.environment: expected a class with a method step(reply).")
            self._askers["rollout.environment"] = Parameters(self.environment)
            if hasattr(self.environment, "reset"):
                self._askers["rollout.environment.reset"] = Parameters(self.environment.reset, skip_self=True)
        self._offered = ["row", "prompt", *(["base_url", "model", "api_key", "messages"] if self.agent else [])]

    @property
    def required_columns(self) -> list[str]:
        return [name for asker in self._askers.values() for name in asker.required if name not in self._offered]

    def check(self, columns: Collection[str]) -> None:
        for key, asker in self._askers.items():
            asker.check([*self._offered, *columns], key)


class EpisodeRunner:
    def __init__(self, config: Config, engine: Engine, prompter: Prompter, rewards: RewardPool) -> None:
        self._config, self._engine, self._prompter, self._rewards = config, engine, prompter, rewards
        self._task = Task(config.rollout)
        self._slots = asyncio.Semaphore(config.rollout.max_concurrent_episodes)
        self.endpoint: Endpoint | None = None  # an agent needs one

    async def run_group(self, request: GroupRequest) -> AsyncGenerator[list[tuple[Episode, Transcript]], None]:
        """Yields scored episodes as they finish; or all at once, if a reward compares them."""
        tasks = [asyncio.create_task(self.run(request, index)) for index in request.indices]
        try:
            if self._rewards.compares:
                played = await asyncio.gather(*tasks)
                await self._rewards.score(request, [pair for pair in played if pair[0].finish_reason != "error"], True)
                yield played
                return
            waiting = set(tasks)
            while waiting:
                done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                yield [task.result() for task in done]
        finally:
            for task in tasks:
                task.cancel()

    async def run(self, request: GroupRequest, index: int) -> tuple[Episode, Transcript]:
        episode = Episode(request.step, request.row, request.group, index)
        keep_cache = self._config.rollout.max_turns > 1
        talk = Conversation(self._engine, self._prompter, (*request.seed, index), request.temperature, keep_cache)
        async with self._slots:
            await self._play(request, episode, talk)
        if talk.engine_error:
            raise talk.engine_error
        transcript = _wrap_up(episode, talk)
        if episode.finish_reason != "error":
            await self._rewards.score(request, [(episode, transcript)])
        return episode, transcript

    async def _play(self, request: GroupRequest, episode: Episode, talk: Conversation) -> None:
        messages = as_messages(request.prompt, self._config.data.system_prompt)
        data, prompt = copy.deepcopy((request.data, request.prompt))  # episodes must not see each other's changes
        offered = data | {"row": data, "prompt": prompt}
        play = self._play_agent if self._task.agent else self._play_turns
        with UserThread() as thread:
            try:
                async with asyncio.timeout(self._config.rollout.episode_timeout) as limit:
                    episode.ending = await play(messages, offered, episode, talk, thread)
            except ContextFull:
                episode.ending = "context_full"
            except Exception as error:
                if limit.expired():
                    episode.ending = "timeout"
                    episode.error = f"It ran past rollout.episode_timeout ({self._config.rollout.episode_timeout:g} s)."
                elif talk.ending:  # the agent was refused another turn, and gave up
                    episode.ending = talk.ending
                else:
                    episode.ending, episode.error = "exception", user_code.user_traceback(error)

    async def _play_agent(
        self, messages: list[Message], offered: dict[str, Any], episode: Episode, talk: Conversation, thread: UserThread
    ) -> str:
        assert self.endpoint is not None
        with self.endpoint.recording(talk) as connection:
            arguments = Parameters(self._task.agent).pick(offered | connection | {"messages": messages})
            result = await thread.call(self._task.agent, **arguments)
        if not talk.turns and not talk.ending:
            raise RuntimeError("The agent returned without asking the model at base_url for anything.")
        if not isinstance(result, str | None):  # an agent may well return its final answer instead
            episode.scores["agent"] = as_score(result)
        return talk.ending or self._ending(talk.turns[-1])

    async def _play_turns(
        self, messages: list[Message], offered: dict[str, Any], episode: Episode, talk: Conversation, thread: UserThread
    ) -> str:
        if not (kind := self._task.environment):
            return await self._take_turns(messages, None, episode, talk, thread)
        environment = await thread.call(kind, **Parameters(kind).pick(offered))
        try:
            if hasattr(environment, "reset"):
                opening = await thread.call(environment.reset, **Parameters(environment.reset).pick(offered))
                if opening and messages[-1]["role"] == "user":
                    messages[-1]["content"] = "\n\n".join(filter(None, [messages[-1]["content"], str(opening)]))
                elif opening:
                    messages.append({"role": "user", "content": str(opening)})
            return await self._take_turns(messages, environment, episode, talk, thread)
        finally:
            if hasattr(environment, "close"):
                with suppress(TimeoutError):
                    await asyncio.wait_for(thread.call(environment.close), _CLOSE_SECONDS)

    async def _take_turns(
        self, messages: list[Message], environment: Any, episode: Episode, talk: Conversation, thread: UserThread
    ) -> str:
        rollout = self._config.rollout
        for turns_left in reversed(range(rollout.max_turns)):
            context = self._prompter.context(messages, self._task.toolbox.schemas, talk.turns[-1:])
            turn = await talk.reply(context, rollout.max_new_tokens)
            if "tool_calls" in turn.message or (turn.problem and not turn.cut_off):
                answers = await self._call_tools(turn, episode) if turns_left else []
            elif environment is None:
                return self._ending(turn)
            else:
                observation, reward, done = _outcome(await thread.call(environment.step, turn.message["content"]))
                if reward is not None:
                    episode.scores["environment"] = (episode.scores.get("environment") or 0.0) + reward
                if done:
                    return self._ending(turn)
                answers = [{"role": "user", "content": observation}]
            if turns_left and self._prompter.too_long(answers, rollout.max_observation_tokens):
                return "long_observation"
            messages = [*messages, turn.message, *answers]
        return "max_turns"

    async def _call_tools(self, turn: Turn, episode: Episode) -> list[Message]:
        calls = turn.message.get("tool_calls", [])
        results = await asyncio.gather(*(self._task.toolbox.call(**call["function"]) for call in calls))
        episode.tool_calls += len(calls) or 1
        episode.tool_errors += sum(failed for _, failed in results) if calls else 1
        return [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
            for call, (text, _) in zip(calls, results)
        ] or [{"role": "tool", "content": f"Error: {turn.problem}"}]

    def _ending(self, last: Turn) -> str:
        if not last.cut_off:
            return "stop"
        return "context_full" if len(last.ids) >= self._prompter.chat.max_context else "length"


def _outcome(result: Any) -> tuple[str, float | None, bool]:
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise TypeError(f"An environment's step must return (next message, reward, done), not {result!r:.100}.")
    return "" if result[0] is None else str(result[0]), as_score(result[1]), bool(result[2])


def _wrap_up(episode: Episode, talk: Conversation) -> Transcript:
    if not talk.turns:
        return Transcript("", [], [])
    sequences, last = talk.sequences(), talk.turns[-1]
    episode.turns, episode.prompt_tokens = len(talk.turns), len(talk.turns[0].context.ids)
    episode.sampled_tokens = sum(len(turn.tokens) for turn in talk.turns)
    episode.total_tokens = sum(len(sequence.token_ids) for sequence in sequences)
    episode.oldest_version = min(turn.tokens[0].version for turn in talk.turns)
    return Transcript(last.message["content"], [*last.context.messages, last.message], sequences)
