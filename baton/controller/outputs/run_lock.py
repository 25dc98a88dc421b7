"""Keeps a second process out of a run folder.

The operating system's lock settles it where there is one. Network storage may have none, or one that holds on this
host only, so the owner also rewrites a heartbeat file, which a newcomer watches for a change.
"""

import fcntl
import json
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from baton.controller.outputs.run_folder import other_run
from baton.errors import ConfigError
from baton.support.storage import if_supported

HEARTBEAT_SECONDS = 5.0


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    heartbeat, process, done = folder / ".owner", psutil.Process(), threading.Event()
    identity = {"host": socket.gethostname(), "pid": process.pid, "started": process.create_time()}
    identity["folder"] = str(folder.resolve())

    def beat() -> None:
        with suppress(OSError):  # a full disk is reported by whatever needs the room
            heartbeat.write_text(json.dumps(identity | {"time": time.time()}))

    def keep_beating() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            beat()

    with (folder / ".lock").open("wb") as lock:
        try:
            with if_supported():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = _is_alive(heartbeat)
        except BlockingIOError:
            taken = True
        if taken:
            owner = _read(heartbeat)
            raise ConfigError(
                f"output_dir: process {owner.get('pid')} on {owner.get('host')} is using {folder}. "
                "Stop it, or choose another folder."
            )
        beat()
        thread = threading.Thread(target=keep_beating, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            heartbeat.unlink(missing_ok=True)


def _read(heartbeat: Path) -> dict[str, Any]:
    try:
        return json.loads(heartbeat.read_bytes())
    except (OSError, ValueError):
        return {}


def _is_alive(heartbeat: Path) -> bool:
    if not (owner := _read(heartbeat)):
        return False
    if owner["host"] == socket.gethostname():
        if other_run(owner.get("folder", heartbeat.parent), heartbeat.parent) is not None:  # a copy of a live run
            return False
        with suppress(psutil.Error):
            process = psutil.Process(owner["pid"])
            return process.create_time() == owner["started"] and process.status() != psutil.STATUS_ZOMBIE
        return False
    time.sleep(max(0.0, min(owner["time"] - time.time(), 0) + 4 * HEARTBEAT_SECONDS))
    return _read(heartbeat) not in (owner, {})
