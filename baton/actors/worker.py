"""What every actor process does first: its variables, devices, threads, log file and the user's files.

A new process must import torch only after this, which is why the actors' modules import it late.
"""

from __future__ import annotations

import asyncio
import gc
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.config.code import map_code
from baton.config.schema import Config
from baton.support.imports import import_transformers, no_collections
from baton.support.processes import TENSOR_ALLOCATOR
from baton.types import Metrics

if TYPE_CHECKING:
    import torch

# An outer launcher's variables describe its processes, not ours, and would mislead torch and transformers.
_LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "MLFLOW_RUN_ID"),
)


@dataclass
class Setup:
    """All that the controller tells an actor as it creates it."""

    name: str  # such as rollout-0
    config: Config
    engine: str
    env: dict[str, str]  # passed here rather than in Ray's runtime_env, which Ray logs
    host: str  # this node's address
    gpus: list[str]
    threads: int
    trainers_own_gpus: bool  # no two train ranks share a GPU
    colocated: bool  # the two sides share GPUs
    directory: Path  # the controller's working directory
    files: dict[str, bytes] | None  # the user's files by path; None on the controller's node
    python_path: list[str]


class Worker:
    """The base class of every actor. Creating one sets up the process that it runs in."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        # The controller's own time limits come first. This one only ends a wait that the controller has given up on.
        self.link_timeout = 4 * max(setup.config.cluster.start_timeout, setup.config.cluster.stuck_timeout)
        for name in [name for name in os.environ if name in _LAUNCHER_VARIABLES or name.startswith("TORCHELASTIC_")]:
            del os.environ[name]
        os.environ |= {"OMP_NUM_THREADS": str(setup.threads), "CUDA_VISIBLE_DEVICES": ",".join(setup.gpus)}
        if interface := _interface_of(setup.host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        os.environ |= {"VLLM_HOST_IP": setup.host} | setup.env
        direct = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1", "localhost", setup.host]
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, direct))  # agents call this replica
        if "torch" in sys.modules:  # in a fork, torch read OMP_NUM_THREADS before it was set
            sys.modules["torch"].set_num_threads(_first_number(os.environ["OMP_NUM_THREADS"]) or setup.threads)
        if setup.files is None:
            self._log_to(setup.directory / setup.config.output_dir / "logs" / f"{setup.name}-{os.getpid()}.log")
            os.chdir(setup.directory)
        else:
            setup.config = _unpack(setup.files, setup.config)
        sys.path += [entry for entry in setup.python_path if entry not in sys.path]
        if os.environ.get("GLIBC_TUNABLES") == TENSOR_ALLOCATOR["GLIBC_TUNABLES"]:  # not for the user's subprocesses
            del os.environ["GLIBC_TUNABLES"]

    async def prepare(self) -> None:
        """Imports torch and transformers, which takes seconds, without blocking the event loop."""
        with no_collections():
            await asyncio.to_thread(import_transformers)
            gc.freeze()  # later collections then pass over what has been imported

    @property
    def device(self) -> torch.device:
        import torch

        return torch.device("cuda", 0) if self.setup.gpus else torch.device("cpu")

    def usage(self) -> Metrics:
        """Memory and utilisation of this actor's devices."""
        if not self.setup.gpus:
            self._process = getattr(self, "_process", None) or psutil.Process()
            busy = self._process.cpu_percent() / 100 / self.setup.threads
            return {"cpu/memory_gb": self._process.memory_info().rss / 2**30, "cpu/utilization": busy}
        import torch

        usage = {}
        for index, gpu in enumerate(self.setup.gpus):
            # These need nvidia-ml-py, which has errors of its own for what MIG or a container does not show.
            with suppress(Exception):
                usage[f"gpu{gpu}/memory_gb"] = torch.cuda.device_memory_used(index) / 2**30
            with suppress(Exception):
                usage[f"gpu{gpu}/utilization"] = torch.cuda.utilization(index) / 100
        return usage

    def peak_memory(self) -> int:
        """Bytes on the fullest of this actor's GPUs, or else in host memory.

        vLLM's processes do not tell their peak. They take their memory at the start, so what they hold now is counted.
        """
        if not self.setup.gpus:
            children = 0
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    children += child.memory_info().rss
            unit = 1 if sys.platform == "darwin" else 1024
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit + children
        import torch

        peaks = [torch.cuda.max_memory_reserved()]
        for index in range(len(self.setup.gpus)):
            with suppress(Exception):
                peaks.append(torch.cuda.device_memory_used(index))
        return max(peaks)

    @staticmethod
    def _log_to(path: Path) -> None:
        with suppress(OSError), path.open("wb") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())


def on_node(function: Callable[..., Any], node: str) -> Any:
    """`function` as a Ray task that runs on the node with this id."""
    return ray.remote(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))(function)


def _first_number(text: str) -> int:
    """OpenMP takes a list of thread counts, one for each level of nesting. 0 if there is none."""
    first = text.partition(",")[0].strip()
    return int(first) if first.isdecimal() else 0


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(entry.address == host for entry in addresses)), None)


def _unpack(files: dict[str, bytes], config: Config) -> Config:
    """Lays the files out under a new working directory, and points the config's absolute paths there too."""
    root = Path(tempfile.mkdtemp(prefix="files-", dir=ray._private.worker._global_node.get_session_dir_path()))
    directory = root.joinpath("work", *["up"] * max((Path(name).parts.count("..") for name in files), default=0))
    directory.mkdir(parents=True)

    def moved(entry: Any) -> Any:
        is_shipped = isinstance(entry, str) and os.path.normpath(entry.rpartition(":")[0] or entry) in files
        return f"{root}{entry}" if is_shipped and os.path.isabs(entry) else entry

    for name, data in files.items():
        path = (directory / moved(name)).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    os.chdir(directory)
    return map_code(config, moved)
