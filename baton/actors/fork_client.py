"""What Ray runs in place of Python to start an actor's process: python -I -S fork_client.py SOCKET SCRIPT ARGS...

It hands its arguments, variables, working directory and standard streams to the fork server, whose copy of itself then
runs the script. If the server is gone, this process runs the script. It imports only the standard library.
"""

import json
import os
import socket
import sys
from contextlib import suppress


def _hand_over(address: str, arguments: list[str]) -> bool:
    request = {"arguments": arguments, "variables": dict(os.environ), "directory": os.getcwd()}
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\0"], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        return bool(server.recv(1))
    return False


if __name__ == "__main__" and not _hand_over(sys.argv[1], sys.argv[2:]):
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
