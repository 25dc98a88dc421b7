"""Starting or joining Ray, reserving what a placement needs, and starting actors in it."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.actors.worker import Setup, on_node
from baton.config.schema import Config
from baton.controller.cluster import env_vars, forking
from baton.controller.cluster.placement import ActorSlot, Bundle, Node, Placement
from baton.errors import BatonError, one_line
from baton.rewards.model import declared_models
from baton.support.imports import replaced
from baton.support.processes import TENSOR_ALLOCATOR, kill_and_wait, process_trees
from baton.support.sharing import reference_counted

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
_START_ATTEMPTS = 3
_TOO_SLOW = re.compile(r"timed out|timeout|deadline|Failed to (start|connect to) GCS", re.I)


@reference_counted
@contextmanager
def connected(host: str | None = None) -> Iterator[None]:
    """Uses the caller's connection if there is one, else joins RAY_ADDRESS, else starts Ray on `host` or loopback.

    Overlapping uses share the connection. When the last ends, a Ray that was started here ends with all its processes.
    """
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address.startswith("ray://"):
        raise BatonError("RAY_ADDRESS: the controller must run on a node of the cluster. Submit it with `ray job`.")
    listens_widely = ray._private.ray_constants.ENABLE_RAY_CLUSTER
    handler = signal.getsignal(signal.SIGTERM)
    excepthook = sys.excepthook
    services = []
    try:
        if address == "local":
            services = start(host)
        else:
            _join(address)
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has put in its own, which exits without saving
        yield
    finally:
        processes = process_trees(service.pid for service in services if service.poll() is None)
        ray.shutdown()
        kill_and_wait(processes)  # workers and agents take seconds to notice that their node is gone
        for service in services:
            service.wait()
        sys.excepthook = excepthook
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = listens_widely
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # a later cluster has another token


def _join(address: str) -> None:
    try:
        ray.init(address, **_QUIET)
    except Exception as error:
        raise BatonError(f"Could not join Ray at '{address}'. {one_line(error)}") from None


def start(host: str | None = None, **options: Any) -> list[subprocess.Popen[bytes]]:
    """Starts Ray on this node, and returns the processes of its services.

    Tries again if Ray gives up, since some of its time limits are too short for a busy machine and are fixed.
    """
    if host:
        options["_node_ip_address"] = host
    else:  # this switch, whatever its name, is the only way to make Ray listen on loopback alone
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    if (
        not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}
        and not Path.home().joinpath(".ray/auth_token").exists()
    ):
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # or Ray would write one to the home folder, and say so
    cpus = ray._private.utils.get_num_cpus()
    if sys.platform == "linux":
        cpus = min(cpus, len(os.sched_getaffinity(0)))  # Ray's own count ignores this process's affinity
    for attempt in itertools.count(1):
        with _in_sessions_of_their_own() as started, _without_monitors():
            try:
                ray.init("local", include_dashboard=False, **{"num_cpus": cpus, **_QUIET, **options})
                return started
            except Exception as error:  # Ray raises plain Exceptions
                ray.shutdown()
                for process in started:
                    process.kill()
                    process.wait()
                if attempt == _START_ATTEMPTS or not _TOO_SLOW.search(str(error)):
                    logs = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray/session_latest/logs")
                    raise BatonError(f"Could not start Ray. {one_line(error)}\nIts logs are in {logs}.") from None
        print("Ray was too slow to start. Trying again.", flush=True)
    raise AssertionError("the last attempt raises")


@contextmanager
def _in_sessions_of_their_own() -> Iterator[list[Any]]:
    """Keeps Ray's services out of this process's group, so that SIGTERM to the group leaves them up for the last
    checkpoint. They still end when this process does. Yields the processes that Ray starts."""
    started = []
    original = ray._private.services.ConsolePopen

    def apart(*arguments: Any, **options: Any) -> Any:
        started.append(original(*arguments, **options, start_new_session=sys.platform == "linux"))
        return started[-1]

    with replaced(ray._private.services, "ConsolePopen", apart):
        yield started


@contextmanager
def _without_monitors() -> Iterator[None]:
    """Leaves out the autoscaler, the dashboard's server and the log forwarder. This cluster never grows, shows no
    dashboard and forwards no logs, yet each would be a Python process that the start waits for."""
    with ExitStack() as stack:
        for method in ("start_monitor", "start_api_server", "start_log_monitor"):
            if hasattr(ray._private.node.Node, method):
                stack.enter_context(replaced(ray._private.node.Node, method, lambda *_, **__: None))
        yield


def is_our_own() -> bool:
    """Whether this process started the cluster, which then has all the nodes that it will ever have."""
    return ray._private.worker._global_node.is_head()


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def nodes() -> list[Node]:
    """The living nodes, with this one first."""
    found = [
        Node(entry["NodeID"], entry["NodeManagerAddress"], has.get("CPU", 0), int(has.get("GPU", 0)))
        for entry in ray.nodes()
        if entry["Alive"] and (has := entry["Resources"])
    ]
    return sorted(found, key=lambda node: (node.id != this_node(), node.host, node.id))


async def settle() -> None:
    """Waits until Ray has made up its mind about every node, which for a dead one takes it some seconds."""
    probes = [on_node(_own_gpus, node.id).options(max_retries=0).remote() for node in nodes()[1:]]
    await asyncio.gather(*probes, return_exceptions=True)


class Reservation:
    """A placement group with one bundle per device set. Actors take no GPUs from Ray themselves, and are told which
    of their bundle's to use, because Ray cannot share several GPUs between one actor and others."""

    def __init__(self, config: Config, placement: Placement) -> None:
        if Path(config.model.name).is_dir():  # other nodes have other working directories
            config = replace(config, model=replace(config.model, name=str(Path(config.model.name).absolute())))
        rewards = list(config.rewards)
        for index, args in declared_models(rewards).items():
            if (folder := Path(str(args["model"]))).is_dir():
                rewards[index] = replace(rewards[index], args=args | {"model": str(folder.absolute())})
        config = replace(config, rewards=rewards)
        self._config, self._placement, self._bundles = config, placement, placement.bundles
        self._group = placement_group(
            [{"CPU": b.cpus, "GPU": b.gpus, f"node:{b.node.host}": 0.0001} for b in self._bundles],
            bundle_label_selector=[{"ray.io/node-id": bundle.node.id} for bundle in self._bundles],
        )
        remote = any(bundle.node.id != this_node() for bundle in self._bundles)
        self._files = env_vars.user_files(config) if remote else None

    async def wait(self) -> None:
        limit = self._config.cluster.join_timeout
        for _ in range(int(limit) + 1):  # in short waits, so that Ctrl-C is heard
            if await asyncio.to_thread(self._group.wait, 1):
                self._gpus = dict(zip(self._bundles, await asyncio.gather(*map(self._gpus_of, self._bundles))))
                return
        free = ray.available_resources()
        gpus, cpus = sum(b.gpus for b in self._bundles), sum(b.cpus for b in self._bundles)
        raise BatonError(
            f"After cluster.join_timeout ({limit:g} s), Ray still could not reserve {gpus} GPUs and {cpus:g} CPUs. "
            f"{free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free; another job may hold the rest."
        )

    def spawn(self, kind: type, slot: ActorSlot) -> Any:
        config, placement, node = self._config, self._placement, slot.bundle.node
        setup = Setup(
            name=slot.name,
            config=config,
            engine=placement.engine,
            env=env_vars.worker_variables(config),
            host=node.host,
            gpus=[self._gpus[slot.bundle][place] for place in slot.gpus],
            threads=slot.threads,
            own_gpus=placement.trainers_own_gpus,
            colocated=placement.colocated,
            directory=Path.cwd(),
            files=None if node.id == this_node() else self._files,
            python_path=sys.path if node.id == this_node() else [],
        )
        options = self._inside(slot.bundle) | {"max_concurrency": 100_000, "runtime_env": self._runtime_env(slot)}
        return ray.remote(kind).options(**options).remote(setup)

    def release(self) -> None:
        remove_placement_group(self._group)

    def _runtime_env(self, slot: ActorSlot) -> dict[str, Any]:
        variables = env_vars.start_variables(self._config)
        if slot.gpus:
            return {"env_vars": variables}
        runtime_env: dict[str, Any] = {"env_vars": TENSOR_ALLOCATOR | variables}
        # A job's own runtime_env may give its workers other packages than this process has.
        may_fork = slot.bundle.node.id == this_node() and is_our_own() and not ray.get_runtime_context().runtime_env
        if may_fork and (command := forking.python_command(self._config)):
            runtime_env["py_executable"] = command
        return runtime_env

    def _inside(self, bundle: Bundle) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._group, self._bundles.index(bundle))
        return {"num_cpus": 0, "scheduling_strategy": strategy}

    async def _gpus_of(self, bundle: Bundle) -> list[str]:
        if not bundle.gpus:
            return []
        return await ray.remote(num_gpus=bundle.gpus, max_calls=0, **self._inside(bundle))(_own_gpus).remote()


def _own_gpus() -> list[str]:
    return [str(gpu) for gpu in ray.get_gpu_ids()]
