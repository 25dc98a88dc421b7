"""A run's loggers, as the rest of the controller sees them: MLflow, and those that `loggers` names."""

from __future__ import annotations

import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from baton.config.save import public_tree
from baton.config.schema import Config
from baton.config.secrets import SecretFilter
from baton.controller.outputs.loggers.choosing import chosen_loggers
from baton.controller.outputs.loggers.delivery import Delivery
from baton.controller.outputs.loggers.interface import Logger, Record, RunInfo
from baton.controller.outputs.loggers.mlflow_logger import MlflowLogger, tracking_uri, unusable
from baton.controller.outputs.run_folder import RunFolder

_FLUSH_SECONDS = 30.0
_PATIENCE_ON_FAILURE = 5.0  # with an outage, when the run itself has failed or was stopped
_FIRST_TRY_SECONDS = 60.0  # the Databricks SDK keeps trying for minutes by itself


class Tracker:
    """Each `log_` method queues a call for every logger and returns at once; `close` waits for the queues.

    Only MLflow can stop a run, by refusing to open.
    """

    def __init__(
        self, config: Config, folder: RunFolder, warn: Callable[[str], None], log_settings: bool = True
    ) -> None:
        self._config = config
        self._folder = folder
        self._warn = warn
        self.is_checked = False
        others = chosen_loggers(config)
        hide_secrets = SecretFilter(config)
        run_id = folder.claim_run_id()
        path = folder.path.resolve()

        def start(key: str, logger: Logger, is_required: bool = False) -> Delivery:
            run = RunInfo(run_id, config.mlflow.run_name or path.name, path, public_tree(config))
            ledger = path / ".sent" / f"{key}.jsonl"
            return Delivery(logger, run, ledger, lambda text: warn(hide_secrets(text)), is_required)

        self._mlflow = MlflowLogger(config, folder, log_settings)
        self._to_mlflow = start("mlflow", self._mlflow, is_required=True)
        self._deliveries = [self._to_mlflow, *(start(key, logger) for key, logger in others.items())]

    @property
    def run_id(self) -> str | None:
        """MLflow's, once it has answered."""
        return self._mlflow.run_id

    @property
    def is_local(self) -> bool:
        return tracking_uri(self._config).startswith("sqlite:///")

    def how_to_open(self) -> str:
        return self._mlflow.how_to_open()

    def check(self) -> None:
        """Waits for MLflow's first attempt to open the run. An outage is no reason to stop, but a wrong setting is."""
        self._to_mlflow.first_attempt_done.wait(_FIRST_TRY_SECONDS)
        self.is_checked = True
        self.raise_if_refused()

    def raise_if_refused(self) -> None:
        """Like `check`, but does not wait."""
        if self._to_mlflow.refusal:
            self.is_checked = True
            raise unusable(self._config, self._to_mlflow.refusal)

    def catch_up(self) -> None:
        """Has each logger forget what the run folder no longer has, and sends it what it lacks."""
        lines = [*self._folder.records("metrics.jsonl"), *self._folder.records("eval.jsonl")]
        history = sorted(map(Record.of, lines), key=lambda record: record.step)
        for delivery in self._deliveries:
            delivery.catch_up(history)

    def log_metrics(self, line: dict[str, Any]) -> None:
        record = Record.of(line)
        for delivery in self._deliveries:
            delivery.log_metrics(record)

    def log_samples(self, columns: dict[str, list[Any]]) -> None:
        for delivery in self._deliveries:
            delivery.call(partial(delivery.logger.log_samples, deepcopy(columns)))

    def log_event(self, step: int, kind: str, message: str) -> None:
        for delivery in self._deliveries:
            delivery.call(partial(delivery.logger.log_event, step, kind, message))

    def log_trace(self, send: Callable[[str, str, str], None]) -> None:
        self._to_mlflow.call(partial(self._mlflow.log_trace, send))

    def close(self, status: str, report: Path | None = None) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        for delivery in self._deliveries:
            delivery.close(status, report, _FLUSH_SECONDS if status == "FINISHED" else _PATIENCE_ON_FAILURE)
        for delivery in self._deliveries:
            delivery.join(deadline)
        if self._to_mlflow.refusal and not self.is_checked:  # no step was made, so nothing has raised it
            self._warn(f"Warning: {unusable(self._config, self._to_mlflow.refusal)}")


class NoTracker(Tracker):
    """For a trial, which logs nowhere."""

    def __init__(
        self, config: Config, folder: RunFolder, warn: Callable[[str], None], log_settings: bool = True
    ) -> None:
        self._config = config
        self._folder = folder
        self._mlflow = MlflowLogger(config, folder, log_settings)
        self._deliveries = []
        self.is_checked = True

    def check(self) -> None:
        pass

    def raise_if_refused(self) -> None:
        pass

    def log_trace(self, send: Callable[[str, str, str], None]) -> None:
        pass
