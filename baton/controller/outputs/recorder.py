"""Sending a run's metrics, episodes and events to the run folder, the loggers and the terminal."""

from __future__ import annotations

import asyncio
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.config.schema import Config
from baton.config.secrets import SecretFilter
from baton.controller.cluster.placement import Placement
from baton.controller.collapse.watch import Watch
from baton.controller.health import Health
from baton.controller.outputs.console import Console
from baton.controller.outputs.microbatch_size import MicrobatchSize
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.outputs.tracking import Tracker
from baton.errors import one_line
from baton.types import Batch, Metrics, StepResult, Transcript

if TYPE_CHECKING:
    from baton.models.text.chat import ChatFormat

_SAMPLED_STEPS = 20  # about this many steps put a group in the loggers' tables, and send traces
_SAMPLE_CHARACTERS = 4000
_STATUS_WORDS = {"FINISHED": "finished", "FAILED": "failed", "KILLED": "stopped"}


class Recorder:
    """The outputs of one run, for as long as its process lasts."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        console: Console,
        chat: ChatFormat,
        trains: bool = True,
        tracker: type[Tracker] = Tracker,
    ) -> None:
        """`trains` is false for a run that had already finished, whose settings are then not logged."""
        self._config = config
        self.folder = folder
        self.console = console
        self._chat = chat
        self.tracker = tracker(config, folder, console.say, log_settings=trains)
        self._hide_secrets = SecretFilter(config)
        self.microbatch_size = MicrobatchSize(config, folder, self.event)
        self.watch = Watch(config)
        self.health = Health(config, self.event, lambda: self.watch.collapse is not None)
        self._step = 0
        self._placement: list[str] = []
        self._logged_names: set[str] = set()

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        step = self._step if step is None else step
        message = self._hide_secrets(message)
        self.console.say(message if kind == "resume" else f"Warning: {message}")
        self.tracker.log_event(step, kind, message)
        with suppress(OSError):  # the event may be that the disk is full
            self.folder.add_event(step, kind, message)

    def show_placement(self, placement: Placement) -> None:
        if placement.describe() != self._placement:
            self._placement = placement.describe()
            engine = f"Engine: {placement.engine}. " if placement.rollout else ""
            self.console.say("\n  ".join([f"{engine}Placement:", *self._placement]))

    async def rewind(self, step: int) -> None:
        self._step = step
        await self.folder.rewind(step)
        self.watch = await asyncio.to_thread(Watch, self._config, self.folder.records("metrics.jsonl"))
        await asyncio.to_thread(self.tracker.catch_up)

    async def step(
        self, batch: Batch, result: StepResult, metrics: Metrics, logged: Metrics, last_step: int | None
    ) -> None:
        """`logged` are the user's own metrics. A session that the user drives has no `last_step`."""
        step = self._step = batch.step
        line = metrics | self._apart_from(metrics, logged)
        self.folder.append("metrics.jsonl", line)
        self.microbatch_size.note_step(metrics)
        self.tracker.log_metrics(line)
        await self.folder.episodes.write(batch, result)
        self.console.step(metrics, last_step)
        if not self.tracker.is_checked:  # a checkpoint must name the MLflow run, and a refusal must stop this one
            await asyncio.to_thread(self.tracker.check)
        if step in (1, last_step) or step % math.ceil(self._config.train.steps / _SAMPLED_STEPS) == 0:
            first = [stored for e, stored in zip(batch.episodes[:8], batch.transcripts) if e.group == 0]
            transcripts = await asyncio.gather(*(stored.read() for stored in first))
            self.tracker.log_samples(_table(batch, result, transcripts))
            self._send_traces(batch, result)
            is_sampled = not batch.episodes[0].is_given
            if last_step and step in (1, last_step) and is_sampled and not self._config.has_held_out_rows:
                self._show_sample(step == last_step, transcripts[0])
        self.health.check_episodes(batch)
        for alarm in self.watch.add(line):  # as a resumed run will read it
            self.event(alarm.kind, alarm.message)
        self.health.check_step(metrics)
        self.health.check_ranking(line, is_held_out=False)

    def amend_last_step(self, logged: Metrics) -> None:
        """For metrics that were logged when no further step came to carry them."""
        if logged and (last := self._last_record("metrics.jsonl")):
            own = {name: value for name, value in last.items() if name not in self._logged_names}
            added = self._apart_from(own, logged)
            self.folder.replace_last("metrics.jsonl", last | added)
            self.tracker.log_metrics({"step": last["step"], **added})

    def recorded_evaluation(self, step: int) -> Metrics | None:
        return next(
            (_with_nans(record) for record in self.folder.records("eval.jsonl") if record["step"] == step), None
        )

    async def evaluation(self, metrics: Metrics, batch: Batch | None, is_last: bool) -> None:
        """`batch` has the episodes, if the evaluation sampled any."""
        step = int(metrics["step"])
        self.health.check_ranking(metrics, is_held_out=True)
        self.folder.append("eval.jsonl", metrics)
        self.tracker.log_metrics(metrics)
        if batch and (step == 0 or is_last):
            self._show_sample(step > 0, await batch.transcripts[0].read())
        if batch and (failed := [episode for episode in batch.episodes if episode.error]):
            message = f"{len(failed)} held-out episodes failed. Row {failed[0].row}:"
            self.event("episode_error", f"{message}\n{failed[0].error}")
        self.console.evaluation(f"at step {step}", metrics)

    def final_metrics(self) -> Metrics:
        return self._last_record("eval.jsonl") | self._last_record("metrics.jsonl")

    def close(self, status: str) -> Path | None:
        """Tells the loggers how the run ended, with one of MLflow's statuses. Returns the report, if any."""
        self.console.close()
        report = None
        try:
            if any((self.folder.path / name).exists() for name in ("metrics.jsonl", "eval.jsonl")):
                from baton.report.page import write_report

                tokenizer = getattr(self._chat.tokenizer, "backend_tokenizer", None)
                report, _ = write_report(self.folder.path, None, tokenizer, _STATUS_WORDS[status])
        except Exception as error:  # no report is worth a run
            self.console.say(f"Warning: the report could not be written. {one_line(error)}")
        finally:
            self.tracker.close(status, report)
        return report

    def _last_record(self, name: str) -> Metrics:
        return _with_nans(next(self.folder.records(name, last=1), {}))

    def _apart_from(self, own: Metrics, logged: Metrics) -> Metrics:
        """A user's metric never replaces one of Baton's, which the report and the health checks rely on."""
        renamed = {}
        for name, value in logged.items():
            if name in own:
                if f"user/{name}" not in self._logged_names:
                    self.event("warning", f"Baton has a metric '{name}' of its own, so yours is 'user/{name}'.")
                name = f"user/{name}"
            renamed[name] = value
        self._logged_names.update(renamed)
        return renamed

    def _send_traces(self, batch: Batch, result: StepResult) -> None:
        if self._config.mlflow.traces and any(episode.turns > 1 for episode in batch.episodes):
            from baton.controller.outputs.traces import sampled_traces

            for trace in sampled_traces(batch, result, self._config.mlflow.traces, self._chat.decode):
                self.tracker.log_trace(trace.send)

    def _show_sample(self, after: bool, transcript: Transcript) -> None:
        if after:
            self.console.close()
        self.console.sample("After" if after else "Before", _question(transcript), transcript.text)


def _with_nans(record: dict[str, Any]) -> Metrics:
    return {name: math.nan if value is None else value for name, value in record.items()}


def _question(transcript: Transcript) -> str:
    return next((message["content"] for message in reversed(transcript.messages) if message["role"] == "user"), "")


def _table(batch: Batch, result: StepResult, transcripts: list[Transcript]) -> dict[str, list[Any]]:
    episodes = batch.episodes[: len(transcripts)]
    task = ["task"] if batch.episodes[0].task else []
    return {
        **{name: [getattr(e, name) for e in episodes] for name in ("step", *task, "row", "index", "finish_reason")},
        "prompt": [_question(transcript)[-_SAMPLE_CHARACTERS:] for transcript in transcripts],
        "text": [transcript.text[-_SAMPLE_CHARACTERS:] for transcript in transcripts],
        "reward": result.rewards[: len(episodes)],
        "advantage": result.advantages[: len(episodes)],
    }
