"""A reward process. It answers the calls of a RewardPool."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from baton.config.schema import RewardConfig
from baton.rewards.calling import load_rewards
from baton.support.workers.child import Send, outside_the_loop, serve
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
                with outside_the_loop():  # on the main thread, where signals work
                    value = reward.function(**arguments | loggers)
            send((call, collector.results(value), None))
        except (Exception, SystemExit) as error:
            send((call, None, user_traceback(error)))

    def start(message: Any) -> None:
        task = asyncio.create_task(answer(*message))
        running.add(task)
        task.add_done_callback(running.discard)

    return start


if __name__ == "__main__":
    serve(_load)
