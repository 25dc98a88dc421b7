"""The calls that an episode makes to its agent or environment."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from baton.actors.rollout.episodes.task import CHOICE, Task
from baton.actors.rollout.episodes.tool_environments import LiveEnvironment, ToolEnvironment
from baton.actors.rollout.episodes.tools import as_text
from baton.actors.rollout.episodes.user_calls import UserThread
from baton.models.text.messages import is_content_parts, text_of_parts
from baton.rewards.results import as_score
from baton.user_code import Parameters

CLOSE_SECONDS = 10

Scores = dict[str, float | None]
Step = tuple[str, float | None, bool]  # the next message, the reward, and whether the episode is done


class Calls(Protocol):
    """Serves one episode. Every result is a plain value, so it is the same from a thread and from a process.

    `offered` is what the user's code can ask for, by name.
    """

    async def run_agent(self, offered: dict[str, Any]) -> Scores: ...

    async def reset(self, offered: dict[str, Any]) -> str | None:
        """Makes or reuses the row's environment. Returns its text for the prompt, if it has any."""

    async def step(self, reply: str) -> Step: ...

    async def call_method(self, name: str, arguments: dict[str, Any]) -> str: ...

    async def get_reward(self) -> float | None: ...

    async def close(self, failed: bool) -> None:
        """Ends the environment's episode. One that `failed` is not used again."""


class DirectCalls:
    """Makes the calls in this process, on threads. `release` it when nothing looks at its environment any more."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._kind: Any = None
        self._thread = UserThread()
        self._environment: Any = None
        self.live: LiveEnvironment | None = None  # an environment of TRL's kind, which outlives the episode

    async def run_agent(self, offered: dict[str, Any]) -> Scores:
        agent = self._task.agent
        result = await self._call(agent, **Parameters(agent).pick(offered))
        if isinstance(result, str | None):  # an agent may well return its final answer
            return {}
        return {"agent": as_score(result)}

    async def reset(self, offered: dict[str, Any]) -> str | None:
        kind = self._kind = self._task.environment_for(offered["row"])
        if isinstance(kind, ToolEnvironment):
            row = {name: value for name, value in offered["row"].items() if name != CHOICE or not self._task.chooses}
            arguments = kind.reset.pick({name: offered[name] for name in kind.reset.names if name in offered} | row)
            self.live = kind.reuse()
            if self.live:
                self._thread = self.live.thread
            else:
                self.live = LiveEnvironment(await self._call(kind.factory), self._thread)
            self._environment = self.live.instance
        else:
            self._environment = await self._call(kind, **Parameters(kind).pick(offered))
            if not hasattr(self._environment, "reset"):
                return None
            arguments = Parameters(self._environment.reset).pick(offered)
        if not (opening := await self._call(self._environment.reset, **arguments)):
            return None
        return text_of_parts(opening, gap="") if is_content_parts(opening) else str(opening)

    async def step(self, reply: str) -> Step:
        result = await self._call(self._environment.step, reply)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(f"An environment's step must return (next message, reward, done), not {result!r:.100}.")
        message, reward, done = result
        return "" if message is None else str(message), as_score(reward), bool(done)

    async def call_method(self, name: str, arguments: dict[str, Any]) -> str:
        assert self.live is not None
        method = getattr(self._environment, name)
        if isinstance(inspect.getattr_static(self._environment, name), staticmethod):
            with UserThread() as thread:  # it cannot touch the instance, so it need not hold up the instance's thread
                return as_text(await self._call_on(thread, method, **arguments))
        try:
            return as_text(await self._call(method, **arguments))
        except asyncio.CancelledError:  # it timed out, and may still be running
            self.live.reusable = False
            raise

    async def get_reward(self) -> float | None:
        return as_score(await self._call(self._environment.get_reward))

    async def close(self, failed: bool) -> None:
        if self.live:
            self.live.reusable = self.live.reusable and not failed
        elif hasattr(self._environment, "close"):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._call(self._environment.close), CLOSE_SECONDS)

    def release(self) -> None:
        if self.live:
            self._kind.release(self.live)
        else:
            self._thread.close()

    async def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await self._call_on(self._thread, function, *args, **kwargs)

    async def _call_on(self, thread: UserThread, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await thread.call(function, *args, **kwargs)
