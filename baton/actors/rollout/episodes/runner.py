"""Plays one episode to its end and scores it. Whatever goes wrong in the user's code ends that episode alone."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from baton import user_code
from baton.actors.rollout.engines.interface import Engine
from baton.actors.rollout.episodes.conversation import Conversation
from baton.actors.rollout.episodes.prompting import Context, ContextFull, Prompter, Turn
from baton.actors.rollout.episodes.task import CHOICE, Task
from baton.actors.rollout.episodes.tool_environments import ToolEnvironment
from baton.actors.rollout.episodes.tools import Owner, Toolbox
from baton.actors.rollout.episodes.user_calls import UserThread
from baton.config.schema import Config
from baton.config.secrets import SecretFilter
from baton.models.messages import is_content_parts, text_of_parts
from baton.models.tool_calls import Schemas
from baton.rewards.conventions import Played
from baton.rewards.pool import RewardPool
from baton.rewards.results import as_score
from baton.types import Episode, GroupRequest, Message, Prompt, TokenPrompt, Transcript
from baton.user_code import Parameters

if TYPE_CHECKING:
    from baton.actors.rollout.server.endpoint import Endpoint
    from baton.models.chat import ChatFormat

_CLOSE_SECONDS = 10


def as_messages(prompt: Prompt, system_prompt: str | None) -> list[Message]:
    messages = [{"role": "user", "content": str(prompt)}] if isinstance(prompt, str) else copy.deepcopy(prompt)
    if system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def with_prompt_text(request: GroupRequest, chat: ChatFormat) -> GroupRequest:
    if not isinstance(prompt := request.prompt, TokenPrompt):
        return request
    return replace(request, prompt=TokenPrompt.of(prompt.ids, chat.decode(prompt.ids, special=False)))


@dataclass
class _Setting:
    """What one episode starts from."""

    messages: list[Message]
    offered: dict[str, Any]  # what the user's code can ask for, by name
    schemas: Schemas
    reference: list[Message]


class EpisodeRunner:
    def __init__(self, config: Config, engine: Engine, prompter: Prompter, rewards: RewardPool) -> None:
        self._config, self._engine, self._prompter, self._rewards = config, engine, prompter, rewards
        self._task, self._hide_secrets = Task(config.rollout), SecretFilter(config)
        self._slots = asyncio.Semaphore(config.rollout.max_concurrent_episodes)
        self.endpoint: Endpoint | None = None  # an agent needs one

    async def run_group(self, request: GroupRequest) -> AsyncGenerator[list[tuple[Episode, Transcript]], None]:
        """Yields scored episodes as they finish; or all at once, if a reward compares them."""
        owners: dict[int, Owner] = {}  # by index: the environments that a reward will look at
        kept = owners if self._rewards.takes_environments else None
        tasks = [asyncio.create_task(self.run(request, index, kept)) for index in request.indices]
        try:
            if self._rewards.compares:
                played = await asyncio.gather(*tasks)
                await self._compare(request, [pair for pair in played if pair[0].finish_reason != "error"], owners)
                for episode, _ in played:
                    self._settle_error(episode)
                yield played
                return
            waiting = set(tasks)
            while waiting:
                done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                yield [task.result() for task in done]
        finally:
            for task in tasks:
                task.cancel()
            while owners:
                self._task.environment_for(request.data).release(owners.popitem()[1])

    async def _compare(self, request: GroupRequest, played: Played, owners: dict[int, Owner]) -> None:
        async def beside(reward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
            if owners:
                arguments = arguments | {"environments": [owners[episode.index].instance for episode, _ in played]}
            elif self._task.lends_environments:  # this row's environment is of the other kind
                return [None] * len(played)
            with UserThread() as thread:
                return await thread.call(reward, **arguments)

        if await self._rewards.score(with_prompt_text(request, self._prompter.chat), played, True, beside):
            for owner in owners.values():  # a call that timed out may still be using them
                owner.reusable = False

    async def run(
        self, request: GroupRequest, index: int, kept: dict[int, Owner] | None = None
    ) -> tuple[Episode, Transcript]:
        """If `kept` is given, the episode's environment is left there for the caller to release."""
        request = with_prompt_text(request, self._prompter.chat)
        episode = Episode(request.step, request.row, request.group, index)
        keep_cache = self._config.rollout.max_turns > 1
        talk = Conversation(self._engine, self._prompter, (*request.seed, index), request.temperature, keep_cache)
        async with self._slots:
            await self._play(request, episode, talk, kept)
        if talk.engine_error:
            raise talk.engine_error
        runs_tools = bool(self._task.agent or self._task.toolbox_for(request.data).schemas)
        transcript = _wrap_up(episode, talk, runs_tools)
        if episode.finish_reason != "error":
            await self._rewards.score(request, [(episode, transcript)])
        self._settle_error(episode)
        return episode, transcript

    def _settle_error(self, episode: Episode) -> None:
        """An episode is not penalised for a failure that came before it said anything, or for a server's."""
        episode.tool_failures = {name: self._hide_secrets(why) for name, why in episode.tool_failures.items()}
        if episode.error:
            episode.error = self._hide_secrets(episode.error)
            if episode.sampled_tokens and (episode.finish_reason == "error" or episode.reward_crashed):
                episode.error_reward = self._config.rollout.error_reward

    async def _play(
        self, request: GroupRequest, episode: Episode, talk: Conversation, kept: dict[int, Owner] | None
    ) -> None:
        messages = as_messages(request.prompt, self._config.data.system_prompt)
        data, prompt = copy.deepcopy((request.data, request.prompt))  # episodes must not see each other's changes
        offered = data | {"row": data, "prompt": prompt}
        kind = self._task.environment_for(data)
        setting = _Setting(messages, offered, self._task.schemas_for(data, request.tools), request.reference)
        with UserThread() as thread:
            try:
                async with asyncio.timeout(self._config.rollout.episode_timeout) as limit:
                    if isinstance(prompt, TokenPrompt):
                        context = Context(messages, [], {}, str(prompt), prompt.ids)
                        episode.ending = self._ending(await talk.reply(context, self._config.rollout.max_new_tokens))
                    elif isinstance(kind, ToolEnvironment):
                        episode.ending = await self._play_with_tools(kind, setting, episode, talk, kept)
                    else:
                        play = self._play_agent if self._task.agent else self._play_turns
                        episode.ending = await play(setting, episode, talk, thread)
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

    async def _play_agent(self, setting: _Setting, episode: Episode, talk: Conversation, thread: UserThread) -> str:
        assert self.endpoint is not None
        with self.endpoint.recording(talk) as connection:
            arguments = Parameters(self._task.agent).pick(setting.offered | connection | {"messages": setting.messages})
            try:
                result = await thread.call(self._task.agent, **arguments)
            finally:
                episode.tool_calls = sum(len(turn.message.get("tool_calls", [])) for turn in talk.turns)
        if not talk.turns and not talk.ending:
            raise RuntimeError("The agent returned without asking the model at base_url for anything.")
        if not isinstance(result, str | None):  # an agent may well return its final answer instead
            episode.scores["agent"] = as_score(result)
        return talk.ending or self._ending(talk.turns[-1])

    async def _play_turns(self, setting: _Setting, episode: Episode, talk: Conversation, thread: UserThread) -> str:
        offered = setting.offered
        toolbox = self._task.toolbox_for(offered["row"])
        if not (kind := self._task.environment_for(offered["row"])):
            return await self._take_turns(setting, toolbox, episode, talk)
        environment = await thread.call(kind, **Parameters(kind).pick(offered))
        try:
            if hasattr(environment, "reset"):
                opening = await thread.call(environment.reset, **Parameters(environment.reset).pick(offered))
                if opening:  # it is the next turn, so the row's last reply was an example and not the answer
                    setting.messages += setting.reference
                _add_opening(setting.messages, opening, gap="\n\n")
            return await self._take_turns(setting, toolbox, episode, talk, step=partial(thread.call, environment.step))
        finally:
            if hasattr(environment, "close"):
                with suppress(TimeoutError):
                    await asyncio.wait_for(thread.call(environment.close), _CLOSE_SECONDS)

    async def _play_with_tools(
        self,
        kind: ToolEnvironment,
        setting: _Setting,
        episode: Episode,
        talk: Conversation,
        kept: dict[int, Owner] | None,
    ) -> str:
        offered = setting.offered
        row = {name: value for name, value in offered["row"].items() if name != CHOICE or not self._task.chooses}
        arguments = kind.reset.pick({name: offered[name] for name in kind.reset.names if name in offered} | row)
        owner = await kind.lease()
        try:
            _add_opening(setting.messages, await owner.thread.call(owner.instance.reset, **arguments), gap="")
            try:
                ending = await self._take_turns(setting, kind.toolbox, episode, talk, owner)
            except ContextFull:
                ending = "context_full"
            if kind.scores:
                episode.scores["environment"] = as_score(await owner.thread.call(owner.instance.get_reward))
            return ending
        except BaseException:
            owner.reusable, kept = False, None
            raise
        finally:
            if kept is None:
                kind.release(owner)
            else:
                kept[episode.index] = owner

    async def _take_turns(
        self,
        setting: _Setting,
        toolbox: Toolbox,
        episode: Episode,
        talk: Conversation,
        owner: Owner | None = None,
        step: Callable[[str], Any] | None = None,
    ) -> str:
        rollout, messages = self._config.rollout, setting.messages
        for turns_left in reversed(range(rollout.max_turns)):
            context = self._prompter.context(messages, setting.schemas, talk.turns[-1:])
            turn = await talk.reply(context, rollout.max_new_tokens)
            if toolbox.schemas and ("tool_calls" in turn.message or (turn.problem and not turn.cut_off)):
                answers = await _call_tools(turn, episode, toolbox, owner) if turns_left else []
            elif step is None:
                episode.tool_calls += len(turn.message.get("tool_calls", []))  # of tools that only the row lists
                return self._ending(turn)
            else:
                observation, reward, done = _outcome(await step(turn.text))
                if reward is not None:
                    episode.scores["environment"] = (episode.scores.get("environment") or 0.0) + reward
                if done:
                    return self._ending(turn)
                answers = [{"role": "user", "content": observation}]
            if turns_left and self._prompter.too_long(answers, rollout.max_observation_tokens):
                return "long_observation"
            messages = [*messages, turn.message, *answers]
        return "max_turns"

    def _ending(self, last: Turn) -> str:
        if not last.cut_off:
            return "stop"
        return "context_full" if len(last.ids) >= self._prompter.chat.max_context else "length"


async def _call_tools(turn: Turn, episode: Episode, toolbox: Toolbox, owner: Owner | None) -> list[Message]:
    """An environment's methods share its state, so there the calls run one after another."""
    calls = turn.message.get("tool_calls", [])
    if owner:
        results = [
            await toolbox.call(**call["function"], owner=owner, failures=episode.tool_failures) for call in calls
        ]
    else:
        results = await asyncio.gather(
            *(toolbox.call(**call["function"], failures=episode.tool_failures) for call in calls)
        )
    episode.tool_calls += len(calls) or 1
    episode.tool_errors += sum(failed for _, failed in results) if calls else 1
    return [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
        for call, (text, _) in zip(calls, results)
    ] or [{"role": "tool", "content": f"Error: {turn.problem}"}]


def _add_opening(messages: list[Message], opening: Any, gap: str) -> None:
    opening = text_of_parts(opening, gap="") if is_content_parts(opening) else opening
    if opening and messages[-1]["role"] == "user":
        messages[-1]["content"] = gap.join(filter(None, [messages[-1]["content"], str(opening)]))
    elif opening:
        messages.append({"role": "user", "content": str(opening)})


def _outcome(result: Any) -> tuple[str, float | None, bool]:
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise TypeError(f"An environment's step must return (next message, reward, done), not {result!r:.100}.")
    return "" if result[0] is None else str(result[0]), as_score(result[1]), bool(result[2])


def _wrap_up(episode: Episode, talk: Conversation, runs_tools: bool) -> Transcript:
    if not talk.turns:
        return Transcript("", [], [])
    sequences, last = talk.sequences(), talk.turns[-1]
    episode.turns, episode.prompt_tokens = len(talk.turns), len(talk.turns[0].context.ids)
    episode.sampled_tokens = sum(len(turn.tokens) for turn in talk.turns)
    episode.total_tokens = sum(len(sequence.token_ids) for sequence in sequences)
    episode.oldest_version = min(turn.tokens[0].version for turn in talk.turns)
    reply = last.message if "tool_calls" in last.message else last.message | {"content": last.text}
    # A last call is kept in the text only where it is the answer itself, because there is no tool to run.
    text = reply["content"] if runs_tools else last.text
    return Transcript(text, [*last.context.messages, reply], sequences)
