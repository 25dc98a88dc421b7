"""MLflow, from a thread of its own. While the server is unreachable, requests queue up and training goes on."""

from __future__ import annotations

import hashlib
import json
import math
import numbers
import os
import queue
import re
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from baton.config.save import flatten, public_tree
from baton.config.schema import Config
from baton.config.secrets import SecretFilter, without_passwords
from baton.controller.outputs.run_folder import RunFolder, other_run
from baton.errors import ConfigError, one_line

_MAX_PARAM = 6000
_FLUSH_SECONDS = 30.0
_RETRY_SECONDS = 2.0
_TRIES = 3  # of a request that fails while the server answers others
_MAX_POSTPONED = 1000
_FIRST_TRY_SECONDS = 60.0  # the Databricks SDK keeps trying for minutes by itself
_FOLDER_TAG = "baton.folder"


def tracking_uri(config: Config) -> str:
    return config.mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or _default_uri(config)


def _default_uri(config: Config) -> str:
    return f"sqlite:///{Path(config.output_dir).resolve().parent / 'mlflow.db'}"


def legal_name(name: str) -> str:
    """A name that MLflow refuses gets a hash of itself, which keeps `pass@1` apart from `pass#1`."""
    parts = [re.sub(r"[^\w\-. ]|^\.+|^$", "_", part) for part in name.split("/")]
    legal = "/".join(parts)[:240]
    return name if legal == name else f"{legal}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _numbers(record: dict[str, Any]) -> dict[str, float]:
    """The values that MLflow can hold, by the names that it accepts."""
    return {
        legal_name(name): float(value)
        for name, value in record.items()
        if isinstance(value, numbers.Real) and not math.isnan(value)
    }


def is_outage(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    from mlflow.exceptions import MlflowException, RestException

    if isinstance(error, TimeoutError):  # from the Databricks SDK
        return True
    if isinstance(error, RestException):  # its status comes from the error code, and is 500 for one that is unknown
        return error.get_http_status_code() in (429, 500, 502, 503, 504) and "not supported" not in str(error)
    if isinstance(error, MlflowException) and error.error_code == "TEMPORARILY_UNAVAILABLE":
        return True
    temporary = r"API request to .* failed with (exception|timeout|error code (408|429|50[0234]))|is locked|Connection"
    return isinstance(error, MlflowException | OSError) and re.search(temporary, str(error), re.S) is not None


def open_client(config: Config) -> Any:
    import mlflow

    uri = tracking_uri(config)
    database = Path(uri.removeprefix("sqlite:///")) if uri.startswith("sqlite:///") else None
    if database:
        database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock") if database else nullcontext():  # two new runs must not both make the tables
        client = mlflow.MlflowClient(uri)
        if not os.environ.get("MLFLOW_RUN_ID") and client.get_experiment_by_name(config.mlflow.experiment) is None:
            client.create_experiment(
                config.mlflow.experiment, str(database.absolute().parent / "mlartifacts") if database else None
            )
    return client


def check_reachable(config: Config) -> None:
    try:
        open_client(config).search_experiments(max_results=1)
    except Exception as error:  # each store has its own
        raise _unusable(config, error) from None


def _unusable(config: Config, error: Exception) -> ConfigError:
    return ConfigError(
        SecretFilter(config)(f"mlflow.tracking_uri: cannot log to {tracking_uri(config)}. {one_line(error)}")
    )


class Tracker:
    """One MLflow run. Each `log_` method queues a request and returns at once; `close` waits for the queue."""

    def __init__(
        self, config: Config, folder: RunFolder, warn: Callable[[str], None], log_settings: bool = True
    ) -> None:
        self._config = config
        self._folder = folder
        self._warn = warn
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._first_attempt_done = threading.Event()
        self._refusal: ConfigError | None = None
        self.is_checked = False
        self._deadline: float | None = None
        self._events = 0
        self._log_settings = log_settings
        self._hide_secrets = SecretFilter(config)
        self._experiment_name = config.mlflow.experiment
        self._postponed: list[Callable[[], None]] = []
        self._unreachable = False
        self._warned_of_refusal = False
        self._known_run = os.environ.get("MLFLOW_RUN_ID") or folder.state().get("mlflow_run_id")
        self.run_id: str | None = None
        self._queue.put(self._open)
        self._thread = threading.Thread(target=self._drain, name="mlflow", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Waits for the first attempt to open the run. An outage is no reason to stop, but a wrong setting is."""
        self._first_attempt_done.wait(_FIRST_TRY_SECONDS)
        self.is_checked = True
        self.raise_if_refused()

    def raise_if_refused(self) -> None:
        """Like `check`, but does not wait."""
        if self._refusal:
            self.is_checked = True
            raise self._refusal

    @property
    def is_local(self) -> bool:
        return tracking_uri(self._config).startswith("sqlite:///")

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        now = int(time.time() * 1000)
        self._queue.put(lambda: self._send_metrics([metrics], now))

    def catch_up(self) -> None:
        """Sends what the run folder has and MLflow lacks, after an outage that outlasted an earlier process."""
        records = [*self._folder.records("metrics.jsonl"), *self._folder.records("eval.jsonl")]

        def send() -> None:
            @cache
            def logged_steps(name: str) -> set[int]:
                return {metric.step for metric in self._client.get_metric_history(self.run_id, name)}

            missing = []
            for record in records:
                names = [name for name in _numbers(record) if name != "step"]
                if names and record["step"] not in logged_steps(names[-1]):  # its metrics are sent in order
                    missing.append(record)
            self._send_metrics(missing, int(time.time() * 1000))

        if records:
            self._queue.put(send)

    def log_samples(self, columns: dict[str, list[Any]]) -> None:
        self._queue.put(lambda: self._client.log_table(self.run_id, columns, "episodes.json"))

    def log_event(self, step: int, kind: str, message: str) -> None:
        self.log_metrics({"step": step, f"events/{kind}": 1})
        self._events += 1
        if self._events <= 100:  # a run can hold only so many tags
            key = f"event.{time.strftime('%Y%m%d-%H%M%S')}.{self._events}"
            self._queue.put(lambda: self._client.set_tag(self.run_id, key, f"step {step}: {message}"[:4000]))

    def log_trace(self, send: Callable[[str, str, str], None]) -> None:
        """`send` is given the tracking URI, the experiment's id and the run's."""
        self._queue.put(lambda: send(tracking_uri(self._config), self._experiment_id, str(self.run_id)))

    def close(self, status: str, report: Path | None = None) -> None:
        self._queue.put(lambda: self._client.set_terminated(self.run_id, status))
        if report:  # after the status, which should not wait for an artifact store
            self._queue.put(lambda: self._client.log_artifact(self.run_id, str(report)))
        self._queue.put(self._retry_postponed)
        self._queue.put(None)
        self._deadline = time.monotonic() + (_FLUSH_SECONDS if status == "FINISHED" else 5)
        self._thread.join(_FLUSH_SECONDS)
        if self._refusal and not self.is_checked:  # no step was made, so nothing has raised it
            self._warn(f"Warning: {self._refusal}")

    def how_to_open(self) -> str:
        uri = without_passwords(tracking_uri(self._config))
        if uri.startswith(("http", "databricks")):
            return f"run {self.run_id} in the experiment '{self._experiment_name}' at {uri}"
        return f"mlflow ui --backend-store-uri {shlex.quote(uri)}"

    def _drain(self) -> None:
        for job in iter(self._queue.get, None):
            if not self._send(job):
                return

    def _send(self, job: Callable[[], None]) -> bool:
        """Retries through an outage. A request that keeps failing while the server is up is put off until `close`.

        Returns whether to go on with the queue.
        """
        failures = 0
        while True:
            try:
                job()
                self._unreachable = False
                return True
            except Exception as error:
                if not is_outage(error) and not self._first_attempt_done.is_set():
                    self._refusal = _unusable(self._config, error)
                    return False
                if not is_outage(error):
                    self._warn_of_refusal(error)
                    return True
                if job != self._open and self._server_answers():
                    failures += 1
                elif not self._unreachable:
                    self._unreachable = True
                    self._warn("MLflow cannot be reached. Training goes on, and its metrics will follow.")
                if failures >= _TRIES:
                    self._warn_of_refusal(error)
                    self._postponed = [*self._postponed, job][-_MAX_POSTPONED:]
                    return True
            finally:
                self._first_attempt_done.set()
            if self._unreachable and self._deadline and time.monotonic() > self._deadline:
                self._warn("MLflow is still unreachable. Run the same command again to send it the rest.")
                return False
            time.sleep(_RETRY_SECONDS)

    def _server_answers(self) -> bool:
        try:
            self._client.get_run(self.run_id)
        except Exception:  # each store has its own
            return False
        return True

    def _warn_of_refusal(self, error: Exception) -> None:
        if not self._warned_of_refusal:
            self._warned_of_refusal = True
            self._warn(
                f"MLflow refused something, which the run folder still has. {self._hide_secrets(one_line(error))}"
            )

    def _retry_postponed(self) -> None:
        for job in self._postponed:
            with suppress(Exception):  # the user has been told
                job()

    def _open(self) -> None:
        from mlflow.entities import Param, RunTag

        client = self._client = open_client(self._config)
        run = self._find_run()
        if run is None:
            experiment = client.get_experiment_by_name(self._config.mlflow.experiment).experiment_id
            run = client.create_run(
                experiment, run_name=self._config.mlflow.run_name or self._folder.path.resolve().name
            )
        self.run_id = self._known_run = run.info.run_id
        self._experiment_id: str = run.info.experiment_id
        self._folder.update_state(mlflow_run_id=self.run_id)
        self._experiment_name = client.get_experiment(self._experiment_id).name
        client.update_run(self.run_id, status="RUNNING")
        client.set_tag(self.run_id, _FOLDER_TAG, str(self._folder.path.resolve()))
        params = {
            legal_name(key): (value if isinstance(value, str) else json.dumps(value))[:_MAX_PARAM]
            for key, value in flatten(public_tree(self._config)).items()
        }
        # A param cannot change, so a resumed run's new values go in as tags.
        changed = {
            key: v for key, v in params.items() if run.data.params.get(key, v) != v or f"now.{key}" in run.data.tags
        }
        changed = changed if self._log_settings else {}
        new = [Param(key, value) for key, value in params.items() if key not in run.data.params]
        client.log_batch(self.run_id, params=new, tags=[RunTag(f"now.{key}", v[:4000]) for key, v in changed.items()])

    def _find_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(self._known_run) if self._known_run else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST" or os.environ.get("MLFLOW_RUN_ID"):
                raise
            return None
        if os.environ.get("MLFLOW_RUN_ID") and run and run.info.lifecycle_stage != "active":
            raise ValueError(f"MLFLOW_RUN_ID names the run {run.info.run_id}, which has been deleted.")
        return (
            run if run and run.info.lifecycle_stage == "active" and not self._belongs_to_another_folder(run) else None
        )

    def _belongs_to_another_folder(self, run: Any) -> bool:
        """Whether this folder is a copy of one that still uses the run. A folder that was moved keeps its run."""
        if os.environ.get("MLFLOW_RUN_ID"):
            return False
        tags = run.data.tags
        owner = tags.get(_FOLDER_TAG) or tags.get("now.output_dir") or run.data.params.get("output_dir", "")
        if (other_run(owner, self._folder.path) or {}).get("mlflow_run_id") != run.info.run_id:
            return False
        self._warn(f"This folder is a copy of {owner}, so it gets an MLflow run of its own.")
        return True

    def _send_metrics(self, records: list[dict[str, Any]], timestamp: int) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, timestamp, record["step"])
            for record in records
            for name, value in _numbers(record).items()
        ]
        self._client.log_batch(self.run_id, metrics=metrics)
