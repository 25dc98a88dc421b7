"""Starting or joining Ray, and asking it about its nodes."""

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
from pathlib import Path
from typing import Any

import ray

from baton.actors.worker import on_node
from baton.controller.cluster.placement import Node
from baton.errors import BatonError, one_line
from baton.support.imports import replaced
from baton.support.processes import kill_and_wait, process_trees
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
        with _detached_services() as started, _without_monitors():
            try:
                ray.init("local", include_dashboard=False, **{"num_cpus": cpus, **_QUIET, **options})
                return started
            except BaseException as error:  # Ray raises plain Exceptions
                ray.shutdown()
                for process in started:
                    process.kill()
                    process.wait()
                if not isinstance(error, Exception):
                    raise
                if attempt == _START_ATTEMPTS or not _TOO_SLOW.search(str(error)):
                    logs = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray/session_latest/logs")
                    raise BatonError(f"Could not start Ray. {one_line(error)}\nIts logs are in {logs}.") from None
        print("Ray was too slow to start. Trying again.", flush=True)
    raise AssertionError("the last attempt raises")


@contextmanager
def _detached_services() -> Iterator[list[Any]]:
    """Keeps Ray's services out of this process's group, so that SIGTERM to the group leaves them up for the last
    checkpoint. They still end when this process does. Yields the processes that Ray starts."""
    started = []
    original = ray._private.services.ConsolePopen

    def detached(*arguments: Any, **options: Any) -> Any:
        started.append(original(*arguments, **options, start_new_session=sys.platform == "linux"))
        return started[-1]

    with replaced(ray._private.services, "ConsolePopen", detached):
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


async def wait_for_node_states() -> None:
    """Waits until each node has either answered or been marked dead, which takes Ray some seconds."""
    probes = [on_node(lambda: None, node.id).options(max_retries=0).remote() for node in nodes()[1:]]
    await asyncio.gather(*probes, return_exceptions=True)
