"""Starts one program in a fresh sandbox, watches its limits, and returns once nothing of it is left."""

import json
import marshal
import math
import os
import platform
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

from baton.errors import BatonError, ConfigError
from baton.sandbox import bubblewrap, syscalls

Limit = Literal["time", "memory", "output", "disk"]

_BOOT = Path(__file__).with_name("boot.py").read_text()
_START_SECONDS = 30
_WATCH_SECONDS = 0.02
_ENV_VARS = {
    "PATH": f"{os.path.dirname(bubblewrap.PYTHON)}:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONINTMAXSTRDIGITS": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # or each thread takes 64 MB of the address space
}
_FORK_PROBE = "import os\ntry:\n    os.fork()\nexcept BlockingIOError:\n    print('limited')"


class SandboxError(BatonError):
    """The sandbox itself failed, which says nothing about the program."""


@dataclass(frozen=True)
class Outcome:
    """How a program ended, and what it printed up to the limit on output."""

    stdout: str
    stderr: str
    exit_code: int  # 128 + N after signal N
    limit: Limit | None  # the limit at which it was killed

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.limit is None


@dataclass(kw_only=True)
class Sandbox:
    """The limits for untrusted programs. It holds no state, so threads may share one."""

    timeout: float = 10.0  # seconds by the clock, from the program's first line
    memory_gb: float = 1.0
    output_mb: float = 16.0  # stdout and stderr together
    disk_mb: float = 64.0
    processes: int = 16  # threads count too
    isolate: bool = True  # false runs the program as a plain child process

    def __post_init__(self) -> None:
        for name in ("timeout", "memory_gb", "output_mb", "disk_mb", "processes"):
            if not 0 < getattr(self, name) <= 1e6:
                raise ValueError(f"{name}: expected a number above 0 and at most a million.")

    def check(self, key: str) -> None:
        """Raises ConfigError unless programs can run on this machine. `key` is the config section with `isolate`."""
        try:
            probe = replace(self, processes=1, timeout=_START_SECONDS).run(_FORK_PROBE)
            if not probe.ok:
                raise SandboxError(f"An empty program fails under these limits: {probe.limit or probe.stderr[-300:]}")
            if self.isolate and probe.stdout != "limited\n":
                raise SandboxError("This kernel does not limit the sandbox's processes.")
        except SandboxError as error:
            advice = f" To run the model's code with no isolation, as your own user, set {key}.isolate: false."
            raise ConfigError(f"{key}: {error}{advice if self.isolate else ''}") from None

    def run(
        self,
        source: str,
        stdin: str = "",
        *,
        files: Mapping[str, str] | None = None,
        channel: socket.socket | None = None,
        stop: threading.Event | None = None,
    ) -> Outcome:
        """Runs `source` as main.py, in a new folder that also holds `files`. It blocks until the program has ended.

        The program finds the descriptor of `channel` in its variable CHANNEL_FD, and this side's copy is closed.
        Setting `stop` from another thread ends the program as if its time were up.
        Raises SandboxError if the program could not be started.
        """
        with ExitStack() as cleanup:
            try:
                program = _Program(self, cleanup)
                program.start({**(files or {}), "main.py": source}, stdin, channel)
            except OSError as error:
                raise SandboxError(f"The sandbox could not start: {error}.") from None
            finally:
                if channel:
                    channel.close()
            return program.watch(stop or threading.Event())


class _Program:
    """One run. `cleanup` closes its files and ends its processes, however the run ends."""

    def __init__(self, limits: Sandbox, cleanup: ExitStack) -> None:
        self._limits = limits
        self._cleanup = cleanup
        self._passed: list[IO[bytes]] = []  # the child's descriptors, which are closed here once it has them
        self._first_process: int | None = None  # of the sandbox, by the host's numbering

    def start(self, files: dict[str, str], stdin: str, channel: socket.socket | None) -> None:
        isolate = self._limits.isolate
        command = [_find_bwrap()] if isolate else []
        leaves_root = isolate and bubblewrap.must_leave_root()
        folder = bubblewrap.FOLDER
        if isolate:
            info, their_info = self._pipe_from_child()
            command += bubblewrap.options(command[0], int(self._limits.disk_mb * 2**20))
            command += ["--info-fd", their_info, "--seccomp", self._file_for_child(syscalls.seccomp_filter())]
        else:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="baton-program-"))
        if leaves_root:
            waits, users_mapped = self._pipe()
            self._passed.append(waits)
            command += ["--userns-block-fd", str(waits.fileno()), "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]

        job = {
            "files": files,
            "packages": bubblewrap.package_folders(),
            "user": bubblewrap.NOBODY if leaves_root else None,
            "limits": self._resource_limits(leaves_root),
        }
        self._ready, their_ready = self._pipe_from_child()
        command += [bubblewrap.PYTHON, "-S", "-P", "-c", _BOOT, self._file_for_child(marshal.dumps(job)), their_ready]
        env_vars = _ENV_VARS | {"HOME": folder, "TMPDIR": folder}
        descriptors = [file.fileno() for file in self._passed]
        if channel:
            env_vars["CHANNEL_FD"] = str(channel.fileno())
            descriptors.append(channel.fileno())
        self._process = subprocess.Popen(
            command,
            stdin=self._read_only_file(stdin.encode(errors="replace")),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
            env=env_vars,
            cwd="/" if isolate else folder,
            start_new_session=True,
        )
        self._cleanup.enter_context(self._process)
        self._cleanup.callback(self._end)
        for file in self._passed:
            file.close()
        if isolate and (described := info.read()):  # empty if bubblewrap failed, which `watch` then reports
            self._first_process = json.loads(described)["child-pid"]
            if leaves_root:
                bubblewrap.map_users(self._first_process)
                users_mapped.close()

    def watch(self, stop: threading.Event) -> Outcome:
        """Collects the output until the program ends or passes a limit."""
        assert self._process.stdout and self._process.stderr
        stdout, stderr, ready = bytearray(), bytearray(), bytearray()
        room = int(self._limits.output_mb * 2**20)
        limit: Limit | None = None
        deadline = time.monotonic() + _START_SECONDS
        next_look = time.monotonic() + _WATCH_SECONDS
        with selectors.DefaultSelector() as streams:
            for stream, kept in ((self._process.stdout, stdout), (self._process.stderr, stderr), (self._ready, ready)):
                streams.register(stream, selectors.EVENT_READ, kept)
            # The first process holds stdout and stderr open, so they end only when the program has.
            while streams.get_map() and limit is None:
                has_exited = self._process.poll() is not None  # asked first, so that its last output is read
                events = streams.select(_WATCH_SECONDS)
                for key, _ in events:
                    data = os.read(key.fd, 1 << 16)
                    key.data.extend(data)
                    if not data:
                        streams.unregister(key.fileobj)
                    elif key.data is ready:
                        deadline = time.monotonic() + self._limits.timeout
                now = time.monotonic()
                if ready and len(stdout) + len(stderr) > room:
                    limit = "output"
                elif has_exited and not events:
                    break  # without isolation, a child that outlives the program still holds them
                elif now > deadline or (ready and stop.is_set()):
                    limit = "time"
                elif ready and now > next_look:
                    limit = self._overuse()
                    next_look = now + _WATCH_SECONDS
        if limit is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._limits.timeout)
        self._end()
        if not ready:
            cause = stderr.decode(errors="replace").strip()[-500:] or f"nothing ran within {_START_SECONDS} s"
            raise SandboxError(f"The sandbox could not start: {cause.rstrip('.')}. See docs/sandbox.md.")
        del stderr[max(room - len(stdout), room // 2) :]
        del stdout[room - len(stderr) :]
        code = self._process.returncode
        texts = stdout.decode(errors="replace"), stderr.decode(errors="replace")
        return Outcome(*texts, exit_code=code if code >= 0 else 128 - code, limit=limit)

    def _overuse(self) -> Limit | None:
        """The limits on all the program's processes and files together."""
        if self._first_process is None:
            return None
        if bubblewrap.memory_in_use(self._first_process) > self._limits.memory_gb * 2**30:
            return "memory"
        return "disk" if bubblewrap.disk_in_use(self._first_process) > self._limits.disk_mb * 2**20 else None

    def _end(self) -> None:
        """Bubblewrap exits after its first process, which the kernel reaps only after all the others."""
        with suppress(ProcessLookupError, PermissionError):
            if self._first_process is not None:
                if self._process.poll() is None:
                    os.kill(self._first_process, signal.SIGKILL)
            elif self._process.returncode is None or not self._limits.isolate:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _resource_limits(self, leaves_root: bool) -> dict[str, int]:
        limits = {
            "RLIMIT_CPU": math.ceil(self._limits.timeout * self._limits.processes) + 1,  # in case nobody watches
            "RLIMIT_FSIZE": int(self._limits.disk_mb * 2**20),
            "RLIMIT_NOFILE": 128,
            "RLIMIT_CORE": 0,
        }
        if sys.platform == "linux":
            limits["RLIMIT_AS"] = int(self._limits.memory_gb * 2**30)
            limits["RLIMIT_STACK"] = 64 << 20  # solutions to contest problems recurse deeply
        if self._limits.isolate:  # counted by user and namespace, so the first process counts unless it is root's
            limits["RLIMIT_NPROC"] = self._limits.processes + (0 if leaves_root else 1)
        return limits

    def _pipe(self) -> tuple[IO[bytes], IO[bytes]]:
        reading, writing = os.pipe()
        return self._cleanup.enter_context(open(reading, "rb")), self._cleanup.enter_context(open(writing, "wb"))

    def _pipe_from_child(self) -> tuple[IO[bytes], str]:
        ours, theirs = self._pipe()
        self._passed.append(theirs)
        return ours, str(theirs.fileno())

    def _file_for_child(self, data: bytes) -> str:
        self._passed.append(self._read_only_file(data))
        return str(self._passed[-1].fileno())

    def _read_only_file(self, data: bytes) -> IO[bytes]:
        """A file with no name. Programs ask for the size of their input, which a pipe would not have."""
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.seek(0)
            os.fchmod(file.fileno(), 0o444)
            return self._cleanup.enter_context(open(f"/dev/fd/{file.fileno()}", "rb"))


def _find_bwrap() -> str:
    if sys.platform != "linux" or platform.machine() not in syscalls.MACHINES:
        raise SandboxError(f"The sandbox needs Linux on {' or '.join(syscalls.MACHINES)}.")
    if bwrap := shutil.which("bwrap"):
        return bwrap
    raise SandboxError(
        "Code that a model wrote runs in a sandbox, which needs bubblewrap on every node. "
        "Install it with: `apt-get install -y bubblewrap` or `dnf install -y bubblewrap`."
    )
