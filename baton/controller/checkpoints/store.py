"""Checkpoint folders: which are complete, committing one, and pruning the old.

The trainers write the tensors. `commit.json`, written last, makes the folder count: it holds the format version, the
controller's state and the size of every other file.

A folder that was read and found wanting is damaged, and is passed over. One that could not be read may be perfectly
good, so it is neither passed over nor deleted.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import fsspec

from baton.config.schema import Config
from baton.config.secrets import without_passwords
from baton.errors import BatonError, ConfigError, DamagedCheckpoint, one_line
from baton.support.storage import absolute_url, durable_file, replace_file, with_retries

FORMAT = 1
_MARKER = "commit.json"
_OWN_FILE = re.compile(r"commit\.json|tensors\.json|rank-\d+\.bin")


class _NeverCommitted(DamagedCheckpoint):
    pass


@dataclass
class Checkpoint:
    step: int
    position: int  # rows drawn. Those that were being sampled ahead are the next draws, and are sampled again.
    identity: dict[str, str]  # of the data, the model and whatever else must not change
    output_dir: str = ""  # of the run that it belongs to
    mlflow_run_id: str | None = None
    state: dict[str, Any] = field(default_factory=dict)  # the step function's own
    draws_cut: int = 0  # by which batches were cut short, to end a run of train.passes exactly
    stopped_of: int | None = None  # if the step function stopped the run at this step: of how many train.steps
    scores: dict[str, float] = field(default_factory=dict)  # by the metric that ranks checkpoints, if there is one
    rollbacks: int = 0  # that the run has made after a collapse
    skipped_steps: list[int] = field(default_factory=list)  # whose batches those left out, also later steps
    run_id: str | None = None  # by which the loggers beside MLflow know the run
    draws: dict[str, Any] = field(default_factory=dict)  # each task's place, its sampler, and the next draws


Spare = Callable[[list[Checkpoint]], Collection[int]]  # given the whole checkpoints, the steps that must stay


class Checkpoints:
    def __init__(self, config: Config) -> None:
        self.url = absolute_url(config.checkpoint.dir or str(Path(config.output_dir, "checkpoints")))
        self._fs, self._path = fsspec.url_to_fs(self.url)
        self._keep = config.checkpoint.keep

    def folder(self, step: int) -> str:
        return f"{self.url}/step-{step:06d}"

    def newest_first(self, skipped: Callable[[str], None] = lambda _: None) -> Iterator[Checkpoint]:
        """Raises BatonError if the storage keeps failing."""
        try:
            for step in with_retries(self._steps):
                try:
                    yield with_retries(self._open, step)
                except DamagedCheckpoint as why:
                    skipped(f"Passing over {without_passwords(self.folder(step))}: {why}.")
        except BatonError:
            raise
        except Exception as error:  # each file system has its own
            raise unreadable(self.url, one_line(error)) from None

    def commit(self, checkpoint: Checkpoint, spare: Spare = lambda _: (), damaged: Collection[int] = ()) -> list[str]:
        """Makes the checkpoint count, and only then prunes. It raises only if the checkpoint does not count."""
        marker = self._marker(checkpoint)
        with durable_file(self._fs, f"{self._at(checkpoint.step)}/{_MARKER}") as file:
            file.write(marker)
        return self.prune(checkpoint.step, spare, damaged)

    def amend(self, checkpoint: Checkpoint) -> None:
        """Replaces the controller's state in a checkpoint that counts. It goes on counting throughout."""
        path = f"{self._at(checkpoint.step)}/{_MARKER}"
        if "file" in self._fs.protocol:
            replace_file(Path(path), self._marker(checkpoint))
        else:  # an object store replaces an object in one go
            with_retries(self._fs.pipe_file, path, self._marker(checkpoint))

    def prune(self, newest: int, spare: Spare = lambda _: (), damaged: Collection[int] = ()) -> list[str]:
        """Removes what is older than the `keep` whole checkpoints up to `newest`, and what was never committed.

        Those that `spare` names stay all the same. `damaged` are known not to load. Returns what could not be read or
        removed.
        """
        try:
            found = self._open_all()
        except Exception as error:  # each file system has its own
            return [f"The folder could not be listed. {one_line(error)}"]
        whole = [each for each in _whole_through(found, newest) if each.step not in damaged]
        staying = {*(each.step for each in whole[: self._keep]), *spare(whole)}
        oldest_kept = whole[self._keep - 1].step if len(whole) >= self._keep else 0
        problems = []
        for step, outcome in found.items():
            if isinstance(outcome, Checkpoint):
                must_go = step in damaged or (step < newest and step not in staying)
            elif isinstance(outcome, DamagedCheckpoint):
                must_go = step < (newest if isinstance(outcome, _NeverCommitted) else oldest_kept)
            else:
                problems.append(f"Step {step}: {one_line(outcome)}")
                continue
            try:
                if must_go:
                    self.remove(step)
            except Exception as error:  # each file system has its own
                problems.append(f"Step {step}: {one_line(error)}")
        return problems

    def readable_through(self, last: int) -> list[Checkpoint]:
        """The whole checkpoints up to that step that can be read just now, newest first."""
        with suppress(Exception):  # each file system has its own
            return _whole_through(self._open_all(), last)
        return []

    def remove(self, step: int) -> None:
        """The marker goes first. Files that Baton did not write stay."""
        for name in sorted(self._sizes(step), key=lambda name: name != _MARKER):
            self._fs.rm_file(f"{self._at(step)}/{name}")
        with suppress(OSError):  # it holds other files, or the storage has no folders
            self._fs.rmdir(self._at(step))

    def remove_after(self, last: int) -> None:
        for step in self._steps():
            if step > last:
                self.remove(step)

    def remove_all(self) -> None:
        self.remove_after(-1)
        with suppress(OSError):
            self._fs.rmdir(self._path)

    def _marker(self, checkpoint: Checkpoint) -> bytes:
        sizes = with_retries(self._sizes, checkpoint.step)
        sizes.pop(_MARKER, None)
        return json.dumps({"format": FORMAT, **asdict(checkpoint), "files": sizes}, indent=1).encode()

    def _at(self, step: int) -> str:
        return f"{self._path}/step-{step:06d}"

    def _list(self, folder: str) -> dict[str, int]:
        """Sizes by name. `fs.exists` is not used, because it takes any failure for absence."""
        self._fs.invalidate_cache()
        try:
            entries = self._fs.ls(folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", name) for name in self._list(self._path))
        return sorted((int(found[1]) for found in names if found), reverse=True)

    def _sizes(self, step: int) -> dict[str, int]:
        return {name: size for name, size in self._list(self._at(step)).items() if _OWN_FILE.fullmatch(name)}

    def _open_all(self) -> dict[int, Checkpoint | Exception]:
        """By step, newest first: each checkpoint, or why it is damaged or could not be read."""
        found: dict[int, Checkpoint | Exception] = {}
        for step in self._steps():
            try:
                found[step] = self._open(step)
            except Exception as error:  # each file system has its own
                found[step] = error
        return found

    def _open(self, step: int) -> Checkpoint:
        sizes = self._list(self._at(step))
        try:
            data = self._fs.cat_file(f"{self._at(step)}/{_MARKER}")
        except FileNotFoundError:
            if _MARKER in sizes:
                raise
            raise _NeverCommitted("it was never committed") from None
        try:
            marker = json.loads(data)
            if marker["format"] != FORMAT:
                raise ConfigError(
                    f"checkpoint.dir: step {step} has format {marker['format']}, which needs a newer Baton."
                )
            if wrong := [name for name, size in marker["files"].items() if sizes.get(name) != size]:
                raise DamagedCheckpoint(f"{wrong[0]} is missing or cut short")
            return Checkpoint(
                **{known.name: marker[known.name] for known in fields(Checkpoint) if known.name in marker}
            )
        except (ValueError, KeyError, TypeError):
            raise DamagedCheckpoint(f"{_MARKER} is damaged") from None


def _whole_through(found: dict[int, Checkpoint | Exception], last: int) -> list[Checkpoint]:
    return [each for step, each in found.items() if isinstance(each, Checkpoint) and step <= last]


def unreadable(url: str, reason: str) -> BatonError:
    return BatonError(
        without_passwords(f"{url} cannot be read. {reason}\nNothing was changed. Run again once it can be read.")
    )
