"""Plays one episode, from its prompt to its last turn. An error in the user's code ends only that episode."""

import asyncio
import copy
from typing import TYPE_CHECKING

from baton import user_code
from baton.actors.rollout.episodes.conversation import Conversation
from baton.actors.rollout.episodes.hosting.calls import Calls
from baton.actors.rollout.episodes.prompting import Context, ContextFull, Prompter, Turn
from baton.actors.rollout.episodes.task import Task
from baton.actors.rollout.episodes.tool_environments import ToolEnvironment
from baton.actors.rollout.episodes.tools import Toolbox
from baton.actors.rollout.tool_servers.interface import ToolServerError
from baton.types import Episode, GroupRequest, Message, TokenPrompt, Transcript

if TYPE_CHECKING:
    from baton.actors.rollout.server.endpoint import Endpoint


class Play:
    """One try at one episode. It fills in `episode`, and `conversation` keeps the tokens."""

    def __init__(
        self,
        request: GroupRequest,
        index: int,
        messages: list[Message],
        conversation: Conversation,
        task: Task,
        toolbox: Toolbox,
        prompter: Prompter,
        endpoint: "Endpoint | None",
    ) -> None:
        self.request = request
        self.episode = Episode(request.step, request.row, request.group, index, task=request.task)
        self.conversation = conversation
        self.blameless = False  # its error is not the policy's doing
        self._messages = messages
        self._task = task
        self._config = task.config
        self._toolbox = toolbox
        self._prompter = prompter
        self._endpoint = endpoint
        self._kind = task.environment_for(request.data)
        data, prompt = copy.deepcopy((request.data, request.prompt))  # episodes must not see each other's changes
        self._offered = data | {"row": data, "prompt": prompt}

    async def run(self, calls: Calls) -> None:
        episode = self.episode
        try:
            async with asyncio.timeout(self._config.episode_timeout) as limit:
                episode.ending = await self._play(calls)
        except ContextFull:
            episode.ending = "context_full"
        except ToolServerError as error:
            self.fail(str(error), blameless=True)
        except Exception as error:
            if limit.expired():
                episode.ending = "timeout"
                episode.error = f"It ran past rollout.episode_timeout ({self._config.episode_timeout:g} s)."
            elif self.conversation.ending:  # the agent was refused another turn, and gave up
                episode.ending = self.conversation.ending
            else:
                self.fail(user_code.user_traceback(error))

    def fail(self, error: str, blameless: bool = False) -> None:
        self.episode.ending = "exception"
        self.episode.error = error
        self.blameless = blameless

    def finish(self) -> Transcript:
        """Fills in the episode's counts, and returns its text and tokens."""
        episode, turns = self.episode, self.conversation.turns
        episode.notices = self.conversation.notices
        if not turns:
            return Transcript("", [], [])
        sequences = self.conversation.sequences()
        last = turns[-1]
        episode.turns = len(turns)
        episode.prompt_tokens = len(turns[0].context.ids)
        episode.sampled_tokens = self.conversation.trained_tokens
        episode.masked_tokens = self.conversation.masked_tokens
        episode.total_tokens = sum(len(sequence.token_ids) for sequence in sequences)
        episode.oldest_version = min(turn.tokens[0].version for turn in turns)
        reply = last.message if "tool_calls" in last.message else last.message | {"content": last.text}
        # A last call is kept in the text only where it is the answer itself, because there is no tool to run.
        text = reply["content"] if self._task.agent or self._toolbox.schemas else last.text
        return Transcript(text, [*last.context.messages, reply], sequences)

    async def _play(self, calls: Calls) -> str:
        """Returns the episode's ending."""
        if isinstance(prompt := self.request.prompt, TokenPrompt):
            context = Context(self._messages, [], {}, str(prompt), prompt.ids)
            return self._ending(await self.conversation.reply(context, self._config.max_new_tokens))
        if self._task.agent:
            return await self._play_agent(calls)
        if not self._kind:
            return await self._take_turns(calls)
        play = self._play_with_methods if isinstance(self._kind, ToolEnvironment) else self._play_with_steps
        failed = True
        try:
            ending = await play(calls, await calls.reset(self._offered))
            failed = False
            return ending
        finally:
            await calls.close(failed)

    async def _play_agent(self, calls: Calls) -> str:
        assert self._endpoint is not None
        conversation = self.conversation
        with self._endpoint.recording(conversation, self._config) as connection:
            try:
                scores = await calls.run_agent(self._offered | connection | {"messages": self._messages})
            finally:
                self.episode.tool_calls = sum(len(turn.message.get("tool_calls", [])) for turn in conversation.turns)
        if not conversation.turns and not conversation.ending:
            raise RuntimeError("The agent returned without asking the model at base_url for anything.")
        self.episode.scores |= scores
        return conversation.ending or self._ending(conversation.turns[-1])

    async def _play_with_steps(self, calls: Calls, opening: str | None) -> str:
        if opening is not None:  # it is the next turn, so the row's last reply was an example and not the answer
            self._messages += self.request.reference
        _add_opening(self._messages, opening, gap="\n\n")
        return await self._take_turns(calls, with_steps=True)

    async def _play_with_methods(self, calls: Calls, opening: str | None) -> str:
        _add_opening(self._messages, opening, gap="")
        try:
            ending = await self._take_turns(calls)
        except ContextFull:
            ending = "context_full"
        if self._kind.scores:
            self.episode.scores["environment"] = await calls.get_reward()
        return ending

    async def _take_turns(self, calls: Calls, with_steps: bool = False) -> str:
        rollout, episode, conversation = self._config, self.episode, self.conversation
        messages = self._messages
        schemas = self._task.schemas_for(self.request.data, self.request.tools)
        for turns_left in reversed(range(rollout.max_turns)):
            context = self._prompter.context(messages, schemas, conversation.turns[-1:])
            turn = await conversation.reply(context, rollout.max_new_tokens)
            if self._toolbox.schemas and ("tool_calls" in turn.message or (turn.problem and not turn.cut_off)):
                answers = await self._call_tools(turn, calls) if turns_left else []
            elif not with_steps:
                episode.tool_calls += len(turn.message.get("tool_calls", []))  # of tools that only the row lists
                return self._ending(turn)
            else:
                observation, reward, done = await calls.step(turn.text)
                if reward is not None:
                    episode.scores["environment"] = (episode.scores.get("environment") or 0.0) + reward
                if done:
                    return self._ending(turn)
                answers = [{"role": "user", "content": observation}]
            if turns_left and self._prompter.too_long(answers, rollout.max_observation_tokens):
                return "long_observation"
            messages = [*messages, turn.message, *answers]
        return "max_turns"

    async def _call_tools(self, turn: Turn, calls: Calls) -> list[Message]:
        episode = self.episode
        asked = turn.message.get("tool_calls", [])
        if not asked:  # the call was malformed
            episode.tool_calls += 1
            episode.tool_errors += 1
            return [{"role": "tool", "content": f"Error: {turn.problem}"}]
        running = (
            self._toolbox.call(**call["function"], call_method=calls.call_method, failures=episode.tool_failures)
            for call in asked
        )
        if isinstance(self._kind, ToolEnvironment):  # its methods share its state, so they run one after another
            results = [await result for result in running]
        else:
            results = await asyncio.gather(*running)
        episode.tool_calls += len(asked)
        episode.tool_errors += sum(failed for _, failed in results)
        return [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
            for call, (text, _) in zip(asked, results)
        ]

    def _ending(self, last: Turn) -> str:
        if not last.cut_off:
            return "stop"
        return "context_full" if len(last.ids) >= self._prompter.chat.max_context else "length"


def _add_opening(messages: list[Message], opening: str | None, gap: str) -> None:
    """Adds what an environment's `reset` returned to the prompt."""
    if opening and messages[-1]["role"] == "user":
        messages[-1]["content"] = gap.join(filter(None, [messages[-1]["content"], opening]))
    elif opening:
        messages.append({"role": "user", "content": opening})
