"""A reward process. It answers the calls of a RewardPool."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from baton.config.schema import RewardConfig
from baton.rewards.calling import Reward, load_rewards
from baton.support.workers.child import Send, serve
from baton.user_code import user_traceback


def _load(configs: Sequence[RewardConfig], send: Send) -> Callable[[Any], None]:
    rewards = load_rewards(configs)
    running: set[asyncio.Task[None]] = set()

    async def answer(call: int, index: int, arguments: dict[str, Any], count: int) -> None:
        reward = rewards[index]
        try:
            collector, loggers = reward.collector(count)
            if reward.is_async:
                value = await reward.function(**arguments | loggers)
            else:
                value = _outside_the_loop(reward, arguments | loggers)
            send((call, collector.results(value), None))
        except (Exception, SystemExit) as error:
            send((call, None, user_traceback(error)))

    def start(message: Any) -> None:
        task = asyncio.create_task(answer(*message))
        running.add(task)
        task.add_done_callback(running.discard)

    return start


def _outside_the_loop(reward: Reward, arguments: dict[str, Any]) -> Any:
    """Calls a blocking reward on the main thread, where signals work. Hiding the loop lets it call asyncio.run."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return reward.function(**arguments)
    finally:
        asyncio._set_running_loop(loop)


if __name__ == "__main__":
    serve(_load)
