"""Runs episodes to their end and scores them. An error in the user's code ends only the episode that it is in."""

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
from baton.actors.rollout.episodes.tools import LiveEnvironment, Toolbox
from baton.actors.rollout.episodes.user_calls import UserThread
from baton.config.schema import RolloutConfig
from baton.models.text.messages import Schemas, is_content_parts, text_of_parts
from baton.rewards.conventions import Played
from baton.rewards.pool import RewardPool
from baton.rewards.results import as_score
from baton.types import Episode, GroupRequest, Message, Prompt, TokenPrompt, Transcript
from baton.user_code import Parameters

if TYPE_CHECKING:
    from baton.actors.rollout.server.endpoint import Endpoint
    from baton.models.text.chat import ChatFormat

_CLOSE_SECONDS = 10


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


@dataclass
class _EpisodeStart:
    """What one episode starts from."""

    messages: list[Message]
    offered: dict[str, Any]  # what the user's code can ask for, by name
    schemas: Schemas
    reference: list[Message]


class EpisodeRunner:
    """Runs all of one replica's episodes, up to `max_concurrent_episodes` at a time."""

    def __init__(
        self,
        config: RolloutConfig,
        engine: Engine,
        prompter: Prompter,
        rewards: RewardPool,
        system_prompt: str | None,
        hide_secrets: Callable[[str], str],
    ) -> None:
        """`hide_secrets` is applied to tracebacks before they leave the replica."""
        self._config = config
        self._engine = engine
        self._prompter = prompter
        self._rewards = rewards
        self._system_prompt = system_prompt
        self._hide_secrets = hide_secrets
        self._task = Task(config)
        self._slots = asyncio.Semaphore(config.max_concurrent_episodes)
        self.endpoint: Endpoint | None = None  # an agent needs one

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
                    self._finalize_error(episode)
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
        episode = Episode(request.step, request.row, request.group, index, task=request.task)
        keep_cache = self._config.max_turns > 1
        conversation = Conversation(
            self._engine,
            self._prompter,
            (*request.seed, index),
            request.temperature,
            keep_cache,
            request.top_p,
            request.top_k,
            request.stop,
        )
        async with self._slots:
            await self._play(request, episode, conversation, kept)
        if conversation.engine_error:
            raise conversation.engine_error
        runs_tools = bool(self._task.agent or self._task.toolbox_for(request.data).schemas)
        transcript = _finish(episode, conversation, runs_tools)
        if episode.finish_reason != "error":
            await self._rewards.score(request, [(episode, transcript)])
        self._finalize_error(episode)
        return episode, transcript

    def _finalize_error(self, episode: Episode) -> None:
        """Hides secrets in errors, and sets `error_reward` unless the failure preceded sampling or was a server's."""
        episode.tool_failures = {name: self._hide_secrets(why) for name, why in episode.tool_failures.items()}
        if episode.error:
            episode.error = self._hide_secrets(episode.error)
            if episode.sampled_tokens and (episode.finish_reason == "error" or episode.reward_crashed):
                episode.error_reward = self._config.error_reward

    async def _play(
        self,
        request: GroupRequest,
        episode: Episode,
        conversation: Conversation,
        kept: dict[int, LiveEnvironment] | None,
    ) -> None:
        messages = as_messages(request.prompt, self._system_prompt)
        data, prompt = copy.deepcopy((request.data, request.prompt))  # episodes must not see each other's changes
        offered = data | {"row": data, "prompt": prompt}
        kind = self._task.environment_for(data)
        start = _EpisodeStart(messages, offered, self._task.schemas_for(data, request.tools), request.reference)
        with UserThread() as thread:
            try:
                async with asyncio.timeout(self._config.episode_timeout) as limit:
                    if isinstance(prompt, TokenPrompt):
                        context = Context(messages, [], {}, str(prompt), prompt.ids)
                        episode.ending = self._ending(await conversation.reply(context, self._config.max_new_tokens))
                    elif isinstance(kind, ToolEnvironment):
                        episode.ending = await self._play_with_tools(kind, start, episode, conversation, kept)
                    else:
                        play = self._play_agent if self._task.agent else self._play_turns
                        episode.ending = await play(start, episode, conversation, thread)
            except ContextFull:
                episode.ending = "context_full"
            except Exception as error:
                if limit.expired():
                    episode.ending = "timeout"
                    episode.error = f"It ran past rollout.episode_timeout ({self._config.episode_timeout:g} s)."
                elif conversation.ending:  # the agent was refused another turn, and gave up
                    episode.ending = conversation.ending
                else:
                    episode.ending = "exception"
                    episode.error = user_code.user_traceback(error)

    async def _play_agent(
        self, start: _EpisodeStart, episode: Episode, conversation: Conversation, thread: UserThread
    ) -> str:
        assert self.endpoint is not None
        with self.endpoint.recording(conversation) as connection:
            arguments = Parameters(self._task.agent).pick(start.offered | connection | {"messages": start.messages})
            try:
                result = await thread.call(self._task.agent, **arguments)
            finally:
                episode.tool_calls = sum(len(turn.message.get("tool_calls", [])) for turn in conversation.turns)
        if not conversation.turns and not conversation.ending:
            raise RuntimeError("The agent returned without asking the model at base_url for anything.")
        if not isinstance(result, str | None):  # an agent may well return its final answer instead
            episode.scores["agent"] = as_score(result)
        return conversation.ending or self._ending(conversation.turns[-1])

    async def _play_turns(
        self, start: _EpisodeStart, episode: Episode, conversation: Conversation, thread: UserThread
    ) -> str:
        offered = start.offered
        toolbox = self._task.toolbox_for(offered["row"])
        if not (kind := self._task.environment_for(offered["row"])):
            return await self._take_turns(start, toolbox, episode, conversation)
        environment = await thread.call(kind, **Parameters(kind).pick(offered))
        try:
            if hasattr(environment, "reset"):
                opening = await thread.call(environment.reset, **Parameters(environment.reset).pick(offered))
                if opening:  # it is the next turn, so the row's last reply was an example and not the answer
                    start.messages += start.reference
                _add_opening(start.messages, opening, gap="\n\n")
            return await self._take_turns(
                start, toolbox, episode, conversation, step=partial(thread.call, environment.step)
            )
        finally:
            if hasattr(environment, "close"):
                with suppress(TimeoutError):
                    await asyncio.wait_for(thread.call(environment.close), _CLOSE_SECONDS)

    async def _play_with_tools(
        self,
        kind: ToolEnvironment,
        start: _EpisodeStart,
        episode: Episode,
        conversation: Conversation,
        kept: dict[int, LiveEnvironment] | None,
    ) -> str:
        offered = start.offered
        row = {name: value for name, value in offered["row"].items() if name != CHOICE or not self._task.chooses}
        arguments = kind.reset.pick({name: offered[name] for name in kind.reset.names if name in offered} | row)
        live = await kind.lease()
        try:
            _add_opening(start.messages, await live.thread.call(live.instance.reset, **arguments), gap="")
            try:
                ending = await self._take_turns(start, kind.toolbox, episode, conversation, live)
            except ContextFull:
                ending = "context_full"
            if kind.scores:
                episode.scores["environment"] = as_score(await live.thread.call(live.instance.get_reward))
            return ending
        except BaseException:
            live.reusable = False
            kept = None
            raise
        finally:
            if kept is None:
                kind.release(live)
            else:
                kept[episode.index] = live

    async def _take_turns(
        self,
        start: _EpisodeStart,
        toolbox: Toolbox,
        episode: Episode,
        conversation: Conversation,
        live: LiveEnvironment | None = None,
        step: Callable[[str], Any] | None = None,
    ) -> str:
        rollout = self._config
        messages = start.messages
        for turns_left in reversed(range(rollout.max_turns)):
            context = self._prompter.context(messages, start.schemas, conversation.turns[-1:])
            turn = await conversation.reply(context, rollout.max_new_tokens)
            if toolbox.schemas and ("tool_calls" in turn.message or (turn.problem and not turn.cut_off)):
                answers = await _call_tools(turn, episode, toolbox, live) if turns_left else []
            elif step is None:
                episode.tool_calls += len(turn.message.get("tool_calls", []))  # of tools that only the row lists
                return self._ending(turn)
            else:
                observation, reward, done = _step_result(await step(turn.text))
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


async def _call_tools(turn: Turn, episode: Episode, toolbox: Toolbox, live: LiveEnvironment | None) -> list[Message]:
    """An environment's methods share its state, so there the calls run one after another."""
    calls = turn.message.get("tool_calls", [])
    if not calls:  # the call was malformed
        episode.tool_calls += 1
        episode.tool_errors += 1
        return [{"role": "tool", "content": f"Error: {turn.problem}"}]
    if live:
        results = [await toolbox.call(**call["function"], live=live, failures=episode.tool_failures) for call in calls]
    else:
        results = await asyncio.gather(
            *(toolbox.call(**call["function"], failures=episode.tool_failures) for call in calls)
        )
    episode.tool_calls += len(calls)
    episode.tool_errors += sum(failed for _, failed in results)
    return [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
        for call, (text, _) in zip(calls, results)
    ]


def _add_opening(messages: list[Message], opening: Any, gap: str) -> None:
    """Adds what an environment's `reset` returned to the prompt."""
    opening = text_of_parts(opening, gap="") if is_content_parts(opening) else opening
    if opening and messages[-1]["role"] == "user":
        messages[-1]["content"] = gap.join(filter(None, [messages[-1]["content"], str(opening)]))
    elif opening:
        messages.append({"role": "user", "content": str(opening)})


def _step_result(result: Any) -> tuple[str, float | None, bool]:
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise TypeError(f"An environment's step must return (next message, reward, done), not {result!r:.100}.")
    message, reward, done = result
    return "" if message is None else str(message), as_score(reward), bool(done)


def _finish(episode: Episode, conversation: Conversation, runs_tools: bool) -> Transcript:
    """Fills in the episode's counts, and returns its text and tokens."""
    if not conversation.turns:
        return Transcript("", [], [])
    sequences = conversation.sequences()
    last = conversation.turns[-1]
    episode.turns = len(conversation.turns)
    episode.prompt_tokens = len(conversation.turns[0].context.ids)
    episode.sampled_tokens = sum(len(turn.tokens) for turn in conversation.turns)
    episode.masked_tokens = conversation.masked_tokens
    episode.total_tokens = sum(len(sequence.token_ids) for sequence in sequences)
    episode.oldest_version = min(turn.tokens[0].version for turn in conversation.turns)
    reply = last.message if "tool_calls" in last.message else last.message | {"content": last.text}
    # A last call is kept in the text only where it is the answer itself, because there is no tool to run.
    text = reply["content"] if runs_tools else last.text
    return Transcript(text, [*last.context.messages, reply], sequences)
