"""The files in `output_dir`."""

from __future__ import annotations

import json
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.config.save import changed_keys, public_tree
from baton.config.schema import Config
from baton.config.tree import dump_yaml, parse_yaml
from baton.controller.outputs.episode_files import EpisodeFiles
from baton.errors import ConfigError
from baton.support.run_state import FORMAT, read_run_state
from baton.support.storage import append_file, replace_file

_OUR_NAMES = ("config.yaml", "metrics.jsonl", "eval.jsonl", "episodes", "checkpoints", "model")


class RunFolder:
    """Reads and writes `output_dir`. docs/runs.md describes its files."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.path = Path(config.output_dir)
        self.model = self.path / "model"
        self._state_lock = threading.Lock()
        self.episodes = EpisodeFiles(config.episodes, self.path / "episodes")

    def state(self) -> dict[str, Any]:
        """`run.json`, or nothing for a new run. Refuses a folder with files that a new run would overwrite."""
        if (state := read_run_state(self.path)) is not None:
            return state
        if taken := [name for name in _OUR_NAMES if _holds_something(self.path / name)]:
            raise ConfigError(f"output_dir: {self.path} holds {taken[0]} but is not a Baton run. Choose another.")
        return {}

    def update_state(self, **changes: Any) -> None:
        with self._state_lock:  # MLflow's thread writes here too
            state = self.state() | {"format": FORMAT} | changes
            replace_file(self.path / "run.json", json.dumps(state, indent=1).encode())

    def begin(
        self, identity: dict[str, str], finished: bool, mlflow_run_id: str | None, run_id: str | None = None
    ) -> None:
        """The two ids are the checkpoint's, for a run whose folder was on a disk that is gone."""
        if finished:  # the saved config stays the one that made the model
            return
        state = self.state()
        self.update_state(
            identity=identity,
            finished=None,
            mlflow_run_id=state.get("mlflow_run_id", mlflow_run_id),
            run_id=state.get("run_id", run_id),
        )
        for name in ("episodes", "logs"):
            (self.path / name).mkdir(exist_ok=True)
        replace_file(self.path / "config.yaml", dump_yaml(public_tree(self._config)).encode())

    def claim_run_id(self) -> str:
        """The run's id for its loggers. A folder that was moved keeps it, and a copy gets a new one."""
        state = self.state()
        run_id = state.get("run_id")
        original = other_run(state["folder"], self.path) if "folder" in state else None
        if run_id is None or (original or {}).get("run_id") == run_id:
            run_id = uuid.uuid4().hex
        with suppress(OSError):  # a finished run may be read-only
            self.update_state(run_id=run_id, folder=str(self.path.resolve()))
        return run_id

    def unused_changes(self) -> list[str]:
        """The keys in which the config differs from the one that a finished run was trained with."""
        try:
            saved = parse_yaml((self.path / "config.yaml").read_text(), "config.yaml")
        except (OSError, ConfigError):  # it has been removed or edited
            return []
        return [key for key in changed_keys(saved, self._config) if key != "output_dir"]

    def append(self, name: str, record: dict[str, Any]) -> None:
        append_file(self.path / name, json.dumps(finite(record)).encode() + b"\n")

    def replace_last(self, name: str, record: dict[str, Any]) -> None:
        records = [*list(self.records(name))[:-1], finite(record)]
        replace_file(self.path / name, (json.dumps(each).encode() + b"\n" for each in records))

    def add_event(self, step: int, kind: str, message: str) -> None:
        self.append("events.jsonl", {"time": time.time(), "step": step, "kind": kind, "message": message})

    def records(self, name: str, last: int | None = None) -> Iterator[dict[str, Any]]:
        """All of them, or only the `last` few. A last line that a crash cut short is left out."""
        if (self.path / name).exists():
            with (self.path / name).open("rb") as file:
                lines = (line for line in file if line.endswith(b"\n"))
                yield from map(json.loads, lines if last is None else deque(lines, last))

    async def rewind(self, step: int) -> None:
        """Forgets the steps after `step`, which are about to be trained again."""
        await self.episodes.rewind(step)
        for name in ("metrics.jsonl", "eval.jsonl"):
            if (self.path / name).exists():
                kept = (json.dumps(record) + "\n" for record in self.records(name) if record["step"] <= step)
                replace_file(self.path / name, "".join(kept).encode())

    def publish_endpoints(self, urls: list[str] | None) -> None:
        if urls is None:
            (self.path / "endpoints.json").unlink(missing_ok=True)
        else:
            replace_file(self.path / "endpoints.json", json.dumps(urls).encode())


def other_run(folder: str, ours: Path) -> dict[str, Any] | None:
    """The state of the run in `folder`, if there is one there and it is not `ours`."""
    try:
        return None if ours.exists() and ours.samefile(folder) else read_run_state(Path(folder))
    except (OSError, ConfigError):
        return None


def finite(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has null, but no NaN or infinity."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()
