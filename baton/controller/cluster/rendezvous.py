"""How the nodes of a launch find each other, and learn how the run ended.

They meet on one port of the first node, and prove to each other that they hold Ray's token. Twice a second the first
tells the others where Ray is, and in the end the run's exit status. Silence means that it is gone.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

import psutil

from baton.config.schema import ClusterConfig
from baton.controller.cluster.launchers import Launch
from baton.errors import BatonError, ConfigError
from baton.support.processes import die_with_parent, kill_and_wait, process_trees
from baton.support.sharing import reference_counted

_SILENCE_SECONDS = 60
_GRACE_SECONDS = 120  # for the first node to save, once this one has been told to stop
_LINGER_SECONDS = 10  # for late nodes to learn of a run that has already failed
_NODE_LABEL = "baton-node"


@reference_counted
@contextmanager
def as_head(cluster: ClusterConfig, launch: Launch) -> Iterator[Head]:
    """Lets the other nodes join, and in the end tells them the exit status."""
    head = Head(cluster, launch)
    status = 1
    try:
        yield head
        status = 0
    except ConfigError:
        status = 2
        raise
    finally:
        head.finish(status)


def _token() -> bytes:
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    token = os.environ.get("RAY_AUTH_TOKEN") or (Path(path).read_text() if path and os.path.isfile(path) else "")
    if not token.strip():
        raise ConfigError(
            "RAY_AUTH_TOKEN is not set, and a run on several nodes needs it. Make one with `openssl rand -hex 32`, "
            "store it in your platform's secrets, and pass it to every node as RAY_AUTH_TOKEN."
        )
    os.environ["RAY_AUTH_MODE"] = "token"
    return token.strip().encode()


def _own_address(cluster: ClusterConfig, launch: Launch) -> str:
    if (name := cluster.interface) is not None:
        found = {n: a.address for n, all_ in psutil.net_if_addrs().items() for a in all_ if a.family == socket.AF_INET}
        if name not in found:
            raise ConfigError(f"cluster.interface: node {launch.node} has no '{name}'. It has: {', '.join(found)}.")
        return found[name]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        try:
            route.connect((launch.first_host, launch.port))  # this only looks up the route; nothing is sent
        except OSError as error:
            raise BatonError(f"MASTER_ADDR: cannot reach '{launch.first_host}'. {error}") from None
        return route.getsockname()[0]


def _meeting_port(cluster: ClusterConfig, launch: Launch) -> int:
    return cluster.port or launch.port + 1  # torchrun keeps MASTER_PORT for itself


class Head:
    """The first node's end of the rendezvous. It listens from its creation until `finish`."""

    def __init__(self, cluster: ClusterConfig, launch: Launch) -> None:
        self._cluster = cluster
        self._launch = launch
        self._token = _token()
        self._host = _own_address(cluster, launch)
        self._notice: dict[str, Any] = {"ray": None, "status": None}
        self._told: set[int] = set()  # nodes that have heard the status
        self._seen: set[int] = set()  # nodes that have proved their token
        try:
            self._listener = socket.create_server(("", _meeting_port(cluster, launch)))
        except OSError as error:
            raise BatonError(
                f"Cannot listen on port {_meeting_port(cluster, launch)}: {error}. Set cluster.port."
            ) from None
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def connected(self) -> Iterator[None]:
        import ray

        from baton.controller.cluster import ray_runtime

        with ray_runtime.connected(self._host):
            self._notice["ray"] = ray.get_runtime_context().gcs_address
            limit = self._cluster.join_timeout
            deadline = time.monotonic() + limit
            while missing := set(range(1, self._launch.nodes)).difference(
                int(node["Labels"].get(_NODE_LABEL, 0)) for node in ray.nodes() if node["Alive"]
            ):
                if time.monotonic() > deadline:
                    named = [
                        f"node {n} {'could not join Ray' if n in self._seen else 'never came'}" for n in sorted(missing)
                    ]
                    raise BatonError(
                        f"After cluster.join_timeout ({limit:g} s), {', '.join(named)}. Check that each runs this "
                        f"command with the same RAY_AUTH_TOKEN, and can reach {self._host}."
                    )
                time.sleep(0.2)
            yield

    def finish(self, status: int) -> None:
        self._notice["status"] = status
        deadline = time.monotonic() + (3 if self._notice["ray"] else _LINGER_SECONDS)
        while len(self._told) < self._launch.nodes - 1 and time.monotonic() < deadline:
            time.sleep(0.05)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                peer = Connection(self._listener.accept()[0].detach())
                threading.Thread(target=self._keep_informed, args=(peer,), daemon=True).start()

    def _keep_informed(self, peer: Connection) -> None:
        with peer, suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(peer, self._token)
            answer_challenge(peer, self._token)
            node = int(peer.recv_bytes(16))
            self._seen.add(node)
            while node not in self._told:
                notice = dict(self._notice)
                peer.send_bytes(json.dumps(notice).encode())
                if notice["status"] is not None:
                    self._told.add(node)
                time.sleep(0.5)


def lend_devices(cluster: ClusterConfig, launch: Launch) -> int:
    """Keeps this node in the first node's Ray cluster until the run ends, and returns the run's status."""
    ray_node = None
    deadline = float("inf")
    last_up = 0.0
    with _meet_head(cluster, launch) as head, tempfile.TemporaryFile() as log:
        try:
            while time.monotonic() < deadline:
                try:
                    if not head.poll(_SILENCE_SECONDS):
                        raise EOFError
                    notice = json.loads(head.recv_bytes())
                except (EOFError, OSError):
                    raise BatonError(f"Node 0 ({launch.first_host}) is gone, so the run is over.") from None
                except KeyboardInterrupt:  # node 0 has most likely been told too, and needs this node to save
                    deadline = time.monotonic() + (_GRACE_SECONDS if deadline == float("inf") else 0)
                    continue
                if notice["status"] is not None:
                    print(f"The run ended with status {notice['status']}. Node 0's output has the details.")
                    return notice["status"]
                if notice["ray"] and ray_node is None:
                    print(f"Node {launch.node} of {launch.nodes} is joining the run at {notice['ray']}.", flush=True)
                    ray_node = _start_ray_node(notice["ray"], _own_address(cluster, launch), launch.node, log)
                # Ray also ends when the run does, a little before the status comes.
                if ray_node is None or ray_node.poll() is None:
                    last_up = time.monotonic()
                elif time.monotonic() - last_up > _SILENCE_SECONDS:
                    log.seek(0)
                    raise BatonError(f"Ray stopped on this node.\n{log.read().decode(errors='replace')[-2000:]}")
            raise KeyboardInterrupt
        finally:
            if ray_node:
                kill_and_wait(process_trees([ray_node.pid]))
                ray_node.wait()


def _meet_head(cluster: ClusterConfig, launch: Launch) -> Connection:
    token = _token()
    address = launch.first_host, _meeting_port(cluster, launch)
    deadline = time.monotonic() + cluster.join_timeout
    while True:
        try:
            with socket.create_connection(address, timeout=5) as line:
                line.settimeout(None)
                head = Connection(line.detach())
            if not head.poll(_SILENCE_SECONDS):
                raise TimeoutError("it does not answer")
            answer_challenge(head, token)
            deliver_challenge(head, token)
            head.send_bytes(str(launch.node).encode())
            return head
        except AuthenticationError:
            raise ConfigError("RAY_AUTH_TOKEN differs from node 0's. Give every node the same one.") from None
        except (OSError, EOFError) as error:
            if time.monotonic() > deadline:
                raise BatonError(
                    f"After cluster.join_timeout ({cluster.join_timeout:g} s), node 0 is still not at "
                    f"{address[0]}:{address[1]}: {error}."
                ) from None
            time.sleep(0.5)


def _start_ray_node(address: str, host: str, node: int, log: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that a signal to this process's group leaves it up for the last checkpoint."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--address={address}"]
    command += [
        f"--node-ip-address={host}",
        f"--labels={_NODE_LABEL}={node}",
        "--min-worker-port=0",
        "--max-worker-port=0",
    ]
    command += ["--dashboard-agent-listen-port=0"]
    return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, preexec_fn=die_with_parent)
