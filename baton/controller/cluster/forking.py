"""Starting CPU actors as forks of one process, which imports torch and transformers while the controller does.

Actors with a GPU, actors on other nodes and actors of a cluster that was started elsewhere get a new Python process.
"""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.actors import fork_client, fork_server
from baton.config.schema import Config
from baton.controller.cluster import env_vars
from baton.support.processes import TENSOR_ALLOCATOR, kill_and_wait, process_trees
from baton.support.sharing import reference_counted

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {fork_server.__name__} import main; main(int(sys.argv[2]))"
)


class _Server:
    """Clients can connect at once, and wait in the socket's queue until the imports are done."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._folder = tempfile.mkdtemp(prefix="baton-")  # only this user can enter it
        self.address = os.path.join(self._folder, "fork")
        try:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(self.address)
                listener.listen(socket.SOMAXCONN)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(sys.path, default=str), str(listener.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # an import that fails here fails again in the actor, which reports it
                    pass_fds=[listener.fileno()],
                    start_new_session=True,  # a signal to the controller's group must leave the actors up to save
                    env=os.environ
                    | TENSOR_ALLOCATOR
                    | variables
                    | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
                )
        except OSError:
            shutil.rmtree(self._folder)
            raise

    def close(self) -> None:
        if self._process.poll() is None:
            kill_and_wait(process_trees([self._process.pid]))
        self._process.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


_servers: dict[frozenset[tuple[str, str]], _Server] = {}  # by the variables that their imports saw


@reference_counted
@contextmanager
def servers_kept() -> Iterator[None]:
    """Servers, and the actors forked from them, last until the last use of this ends."""
    try:
        yield
    finally:
        while _servers:
            _servers.popitem()[1].close()


@contextmanager
def warming_up(config: Config) -> Iterator[None]:
    """Starts a server in the background, unless there is one for this config or its actors are unlikely to use one."""
    with servers_kept():
        if _may_fork(config) and _key(config) not in _servers:
            with suppress(OSError):  # such as a temporary folder whose path is too long for a socket
                _servers[_key(config)] = _Server(env_vars.worker_variables(config))
        yield


def python_command(config: Config) -> str | None:
    """The `py_executable` that makes Ray start a worker as a fork, if a server has this config's variables."""
    if server := _servers.get(_key(config)):
        return shlex.join([sys.executable, "-I", "-S", fork_client.__file__, server.address])
    return None


def _key(config: Config) -> frozenset[tuple[str, str]]:
    """Libraries read their variables as they are imported, so a server suits only actors with the same ones."""
    variables = env_vars.worker_variables(config)
    variables.pop("TORCHINDUCTOR_CACHE_DIR", None)  # importing torch sets this, and reads it only on use
    return frozenset(variables.items())


def _may_fork(config: Config) -> bool:
    has_gpus = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    on_cpus = config.cluster.device == "cpu" or not has_gpus
    changes_imports = any(name.startswith("PYTHON") for name in config.env)  # the server has this process's sys.path
    return sys.platform == "linux" and on_cpus and not changes_imports and not os.environ.get("RAY_ADDRESS")
