"""A reward process: python -m baton.rewards.worker FD. It answers calls on that socket, and ends with its parent."""

import asyncio
import os
import pickle
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import Any

import cloudpickle

from baton.rewards.calling import Reward, load_rewards
from baton.support.processes import die_with_parent
from baton.user_code import user_traceback

_LENGTH = struct.Struct("!Q")


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    data = cloudpickle.dumps(message)
    writer.write(_LENGTH.pack(len(data)) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Only ever reads from a socket pair that a process shares with its own child."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


async def _serve(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    sys.path[:] = await receive(reader)
    rewards = load_rewards(await receive(reader))
    send(writer, "ready")

    async def answer(call: int, reward: Reward, arguments: dict[str, Any], count: int) -> None:
        try:
            collector, loggers = reward.collector(count)
            if reward.is_async:
                value = await reward.function(**arguments | loggers)
            else:
                value = _outside_the_loop(reward, arguments | loggers)
            send(writer, (call, collector.results(value), None))
        except (Exception, SystemExit) as error:
            send(writer, (call, None, user_traceback(error)))

    async with asyncio.TaskGroup() as calls:
        while True:
            try:
                call, index, arguments, count = await receive(reader)
            except (asyncio.IncompleteReadError, ConnectionError):
                os._exit(0)
            calls.create_task(answer(call, rewards[index], arguments, count))


def _outside_the_loop(reward: Reward, arguments: dict[str, Any]) -> Any:
    """Calls a blocking reward on the main thread, where signals work. Hiding the loop lets it call asyncio.run."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return reward.function(**arguments)
    finally:
        asyncio._set_running_loop(loop)


if __name__ == "__main__":
    die_with_parent()
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, the kernel takes this process and not the engine
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
