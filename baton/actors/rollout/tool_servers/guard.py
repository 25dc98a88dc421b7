"""`python guard.py PARENT COMMAND...` runs a server, and kills all that it started once it or the process PARENT ends.

The `mcp` package leaves a server's children if the server exits by itself, and can do nothing if its own process is
killed. This file runs with no packages, so that it starts in a few milliseconds.
"""

import ctypes
import glob
import os
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 1.0  # the `mcp` package kills this process two seconds after its SIGTERM


def main(parent: int, command: list[str]) -> None:
    if sys.platform == "linux":  # a descendant whose parent exits becomes our child, even from another session
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        server = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    os.close(0)
    os.close(1)  # the client sees the server's end as the end of this pipe

    def end_if_orphaned(*_: object) -> None:
        if os.getppid() != parent:
            _end()

    def end_soon(*_: object) -> None:
        signal.signal(signal.SIGALRM, _end)
        signal.setitimer(signal.ITIMER_REAL, _GRACE_SECONDS)

    signal.signal(signal.SIGALRM, end_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)
    signal.signal(signal.SIGTERM, end_soon)
    try:
        while (ended := os.wait())[0] != server:
            pass
        if code := os.waitstatus_to_exitcode(ended[1]):
            print(f"The MCP server's process {server} exited with code {code}.", file=sys.stderr, flush=True)
    finally:
        _end()


def _end(*_: object) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGTERM])
    try:
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises if there is no child, which saves reading /proc
            if not (children := _children()):
                break
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # this process and, where there is no /proc, the server's


def _children() -> list[int]:
    found = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        try:
            with open(path, "rb") as file:
                after_name = file.read().rpartition(b")")[2].split()
        except OSError:
            continue
        if after_name and int(after_name[1]) == os.getpid():
            found.append(int(path.split("/")[2]))
    return found


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
