"""A process that imports torch and transformers once, and forks a copy of itself for each actor.

It runs no tensor operation, starts no thread and does not import Ray, so a copy differs from a new process only in what
it has already imported. It ends when its standard input closes, which is when the controller ends.
"""

import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import sys
from importlib import import_module

from baton.support.imports import import_transformers

_PRELOADED = (
    "torch.distributed.fsdp",
    "transformers.modeling_layers",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def main(listener_fd: int) -> None:
    gc.disable()
    import_transformers()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()  # or each copy's collector would touch, and so duplicate, the pages that they share
    gc.enable()
    if len(os.listdir("/proc/self/task")) > 1:
        sys.exit("An import started a thread, so this process cannot be forked safely.")
    with _fork_for_each_client(socket.socket(fileno=listener_fd)) as client:
        _take_over_from(client)
    _reseed()
    runpy.run_path(sys.argv[0], run_name="__main__")


def _fork_for_each_client(listener: socket.socket) -> socket.socket:
    """Returns only in a copy, with the connection to the client that asked for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the copies
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()  # Ray ends a worker's whole process group with it
            return client
        client.close()
    shutil.rmtree(os.path.dirname(listener.getsockname()), ignore_errors=True)  # the controller was killed
    os._exit(0)


def _take_over_from(client: socket.socket) -> None:
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    with client.makefile("rb") as lines:
        request = json.loads(lines.readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(request["variables"])
    os.chdir(request["directory"])
    sys.argv = request["arguments"]
    client.sendall(b"\0")  # raises if Ray has given up on the client


def _reseed() -> None:
    """Or the user's code would draw the same numbers in every copy. Python's `random` reseeds itself."""
    import numpy
    import torch

    numpy.random.seed()
    torch.default_generator.seed()
