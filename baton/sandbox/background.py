"""Programs that answer over a socket while the caller goes on, and sending Baton's own modules into a sandbox."""

import functools
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from baton.sandbox.running import Outcome, Sandbox

_ROOT = Path(__file__).parents[2]


class Background:
    """A sandboxed program that a thread watches. `channel` is this side of the socket to it."""

    def __init__(self, sandbox: Sandbox, source: str, stdin: str = "", files: Mapping[str, str] | None = None) -> None:
        self.channel, theirs = socket.socketpair()
        self._stop = threading.Event()
        self._outcome: Future[Outcome] = Future()

        def watch() -> None:
            try:
                self._outcome.set_result(sandbox.run(source, stdin, files=files, channel=theirs, stop=self._stop))
            except Exception as error:
                self._outcome.set_exception(error)

        threading.Thread(target=watch, name="sandbox", daemon=True).start()

    def end(self) -> Outcome:
        """Returns once the program is gone. Raises SandboxError if it never started."""
        self.channel.close()
        self._stop.set()
        return self._outcome.result()


@functools.cache
def module_files(*modules: str) -> Mapping[str, str]:
    """`files` with which a program can import these modules of Baton's, and no others."""
    paths = [Path(*module.split(".")).with_suffix(".py") for module in modules]
    packages = {str(folder / "__init__.py"): "" for path in paths for folder in path.parents[:-1]}
    return packages | {str(path): (_ROOT / path).read_text() for path in paths}
