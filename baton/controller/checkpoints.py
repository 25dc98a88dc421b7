"""Checkpoint folders: which are complete, committing one, and pruning the old.

The trainers write the tensors. `commit.json`, written last, makes the folder count: it holds the format version, the
controller's state and the size of every other file.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import fsspec

from baton.config.save import without_passwords
from baton.config.schema import Config
from baton.errors import ConfigError
from baton.storage import durable_file

FORMAT = 1
_MARKER = "commit.json"


@dataclass
class Checkpoint:
    step: int
    position: int  # groups drawn and trained. Those in flight are the next draws, and are generated again.
    identity: dict[str, str]  # of the data, the model and whatever else must not change
    output_dir: str = ""  # of the run that it belongs to
    mlflow_run_id: str | None = None


class Checkpoints:
    def __init__(self, config: Config) -> None:
        folder = config.checkpoint.dir or str(Path(config.output_dir, "checkpoints"))
        self.url = folder.rstrip("/") if "://" in folder else str(Path(folder).absolute())
        self._fs, self._path = fsspec.url_to_fs(self.url)
        self._keep = config.checkpoint.keep

    def folder(self, step: int) -> str:
        return f"{self.url}/step-{step:06d}"

    def newest_first(self, skipped: Callable[[str], None] = lambda _: None) -> Iterator[Checkpoint]:
        for step in self._steps():
            try:
                yield self._open(step)
            except (OSError, ValueError, KeyError) as error:
                why = "it was never committed" if isinstance(error, FileNotFoundError) else error
                skipped(f"Passing over {without_passwords(self.folder(step))}: {why}.")

    def commit(self, checkpoint: Checkpoint) -> None:
        """Older checkpoints are pruned only after this one counts."""
        marker = {"format": FORMAT, **asdict(checkpoint), "files": self._sizes(checkpoint.step)}
        with durable_file(self._fs, f"{self._at(checkpoint.step)}/{_MARKER}") as file:
            file.write(json.dumps(marker, indent=1).encode())
        kept = [other.step for other in self.newest_first() if other.step <= checkpoint.step][: self._keep]
        for step in set(self._steps()).difference(kept):
            self.remove(step)

    def remove(self, step: int) -> None:
        for path in (f"{self._at(step)}/{_MARKER}", self._at(step)):  # the marker goes first
            if self._fs.exists(path):
                self._fs.rm(path, recursive=True)

    def remove_all(self) -> None:
        if self._fs.exists(self._path):
            self._fs.rm(self._path, recursive=True)

    def _at(self, step: int) -> str:
        return f"{self._path}/step-{step:06d}"

    def _steps(self) -> list[int]:
        self._fs.invalidate_cache()
        paths = self._fs.ls(self._path, detail=False) if self._fs.exists(self._path) else []
        return sorted((int(found[1]) for path in paths if (found := re.search(r"/step-(\d+)/?$", path))), reverse=True)

    def _sizes(self, step: int) -> dict[str, int]:
        self._fs.invalidate_cache()
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in self._fs.ls(self._at(step), detail=True)}

    def _open(self, step: int) -> Checkpoint:
        marker = json.loads(self._fs.cat_file(f"{self._at(step)}/{_MARKER}"))
        if marker["format"] != FORMAT:
            raise ConfigError(f"checkpoint.dir: step {step} has format {marker['format']}, which needs a newer Baton.")
        sizes = self._sizes(step)
        if damaged := [name for name, size in marker["files"].items() if sizes.get(name) != size]:
            raise ValueError(f"{damaged[0]} is missing or cut short")
        return Checkpoint(**{field.name: marker[field.name] for field in fields(Checkpoint)})
