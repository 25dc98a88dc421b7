"""TensorBoard's event files."""

import io
import json
import os
import shlex
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.config.tree import dump_yaml
from baton.controller.outputs.loggers.interface import Logger, Record, RunInfo
from baton.errors import ConfigError
from baton.support.storage import append_file

_PREFIX = "events.out.tfevents."


@dataclass(kw_only=True)
class TensorBoardLogger(Logger):
    """It writes each event itself, because TensorBoard's own writer does so on a thread that hides a failure."""

    dir: str | None = None  # gets a folder with the run's name. Null is `tensorboard` in the run folder.

    title = "TensorBoard"

    def check(self, key: str) -> None:
        if self.dir and "://" in self.dir:
            raise ConfigError(f"{key}.args.dir: this must be a folder on this machine, and not a URL.")

    def open(self, run: RunInfo, say: Callable[[str], None]) -> str:
        self._folder = (
            Path(self.dir).expanduser().resolve() / run.folder.name if self.dir else run.folder / "tensorboard"
        )
        self._file: Path | None = None
        self._write_text(0, "config", dump_yaml(run.config))
        say(f"TensorBoard: tensorboard --logdir {shlex.quote(str(self._folder))}")
        return min(self._folder.glob(f"{_PREFIX}*")).name  # so a folder that was emptied gets the history

    def log_metrics(self, records: Sequence[Record]) -> None:
        for record in records:
            values = [{"tag": name, "simple_value": value} for name, value in record.metrics.items()]
            self._write(step=record.step, wall_time=record.time, summary={"value": values})

    def rewind(self, step: int) -> None:
        """A restart has TensorBoard drop what it has read from that step on. It passes over the first that it meets."""
        for _ in range(2):
            self._write(step=step + 1, wall_time=time.time(), session_log={"status": "START"})

    def log_samples(self, columns: dict[str, list[Any]]) -> None:
        episodes = [dict(zip(columns, values)) for values in zip(*columns.values())]
        if episodes:
            self._write_text(episodes[0]["step"], "episodes", json.dumps(episodes, indent=1, ensure_ascii=False))

    def log_event(self, step: int, kind: str, message: str) -> None:
        self._write_text(step, f"events/{kind}", message)

    def _write_text(self, step: int, tag: str, text: str) -> None:
        """TensorBoard reads text as Markdown, in which an indented block stays as it is."""
        block = textwrap.indent(text, "    ").encode(errors="replace")
        value = {
            "tag": tag,
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [block]},
        }
        self._write(step=step, wall_time=time.time(), summary={"value": [value]})

    def _write(self, **fields: Any) -> None:
        """After a failure it starts a new file, since a reader stops at a record that was cut short."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        data = io.BytesIO()
        writer = RecordWriter(data)
        if self._file is None:
            writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        writer.write(Event(**fields).SerializeToString())
        file = self._file or self._folder / f"{_PREFIX}{time.time():.6f}.{os.getpid()}"  # read in the order of names
        self._file = None
        self._folder.mkdir(parents=True, exist_ok=True)
        append_file(file, data.getvalue())
        self._file = file
