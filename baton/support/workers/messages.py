"""Pickled messages on a socket pair, which a process shares only with its own child."""

import asyncio
import pickle
import signal
import struct
from typing import Any

import cloudpickle

STACK_SIGNAL = signal.SIGUSR2  # the thread that gets it writes down where it is
_LENGTH = struct.Struct("!Q")


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    data = cloudpickle.dumps(message)
    if not writer.is_closing():
        writer.write(_LENGTH.pack(len(data)) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError or ConnectionError once the other side is gone."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))
