"""A worker's side: python -m MODULE SOCKET STACKS. It ends with its parent, and its own children end with it."""

import asyncio
import faulthandler
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from baton.errors import ConfigError
from baton.support.processes import die_with_parent
from baton.support.workers.messages import STACK_SIGNAL, receive, send
from baton.user_code import user_traceback

Send = Callable[[Any], None]
Load = Callable[[Any, Send], Callable[[Any], None]]  # takes the parent's setup, and returns what handles a message


def serve(load: Load) -> None:
    """`load` and the handler that it returns are called on the main thread, inside an event loop."""
    die_with_parent()
    _end_process_group_with_parent()
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, the kernel takes this process and not the engine
    connection, stacks = map(int, sys.argv[1:])
    for descriptor in (connection, stacks):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stacks, all_threads=False)
    signal.signal(signal.SIGINT, lambda *_: None)  # with SIG_IGN, the programs that it starts would ignore it too
    asyncio.run(_answer(socket.socket(fileno=connection), load))


@contextmanager
def outside_the_loop() -> Iterator[None]:
    """Hides the running event loop, so that the user's blocking code can call `asyncio.run`."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


def _end_process_group_with_parent() -> None:
    """Standard input is a pipe that closes when the parent ends. A shell waits for that, whatever this process does."""
    subprocess.run(["/bin/sh", "-c", "exec 3<&0; (read line <&3; kill -KILL 0) &"], check=True)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


async def _answer(connection: socket.socket, load: Load) -> NoReturn:
    reader, writer = await asyncio.open_connection(sock=connection)
    sys.path[:] = await receive(reader)
    try:
        handle = load(await receive(reader), partial(send, writer))
    except Exception as error:
        send(writer, str(error) if isinstance(error, ConfigError) else user_traceback(error))
        await reader.read()  # the parent kills this process
        os._exit(1)
    send(writer, None)
    while True:
        try:
            message = await receive(reader)
        except (EOFError, ConnectionError):
            os._exit(0)
        handle(message)
