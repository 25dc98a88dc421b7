"""MLflow, from a thread of its own. When the server is away, what is to be logged waits, and training does not."""

from __future__ import annotations

import hashlib
import json
import os
import queue
import re
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from baton.config.save import flatten, public_tree, without_passwords
from baton.config.schema import Config
from baton.controller.run_folder import RunFolder
from baton.errors import ConfigError, one_line

_MAX_PARAM = 6000
_FLUSH_SECONDS = 30.0
_RETRY_SECONDS = 2.0


def tracking_uri(config: Config) -> str:
    return config.mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or _default_uri(config)


def _default_uri(config: Config) -> str:
    return f"sqlite:///{Path(config.output_dir).resolve().parent / 'mlflow.db'}"


def legal_name(name: str) -> str:
    """A name that MLflow refuses gets a hash of itself, which keeps `pass@1` apart from `pass#1`."""
    parts = [re.sub(r"[^\w\-. ]|^\.+|^$", "_", part) for part in name.split("/")]
    legal = "/".join(parts)[:240]
    return name if legal == name else f"{legal}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def is_outage(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    from mlflow.exceptions import MlflowException, RestException

    if isinstance(error, RestException):
        return error.get_http_status_code() in (429, 500, 502, 503, 504)
    passing = "API request to .* failed with (exception|timeout|error code (429|5))|database is locked|Connection"
    return isinstance(error, MlflowException | OSError) and re.search(passing, str(error), re.S) is not None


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
        without_passwords(f"mlflow.tracking_uri: cannot log to {tracking_uri(config)}. {one_line(error)}")
    )


class Tracker:
    def __init__(self, config: Config, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._config, self._folder, self._warn = config, folder, warn
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._tried = threading.Event()
        self._refusal: ConfigError | None = None
        self._deadline: float | None = None
        self._events = 0
        self._known_run = os.environ.get("MLFLOW_RUN_ID") or folder.state().get("mlflow_run_id")
        self.run_id: str | None = None
        self._queue.put(self._open)
        self._thread = threading.Thread(target=self._drain, name="mlflow", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Waits for the first attempt to open the run. An outage is no reason to stop, but a wrong setting is."""
        self._tried.wait()
        if self._refusal:
            raise self._refusal

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        now = int(time.time() * 1000)
        self._queue.put(lambda: self._send_metrics([metrics], now))

    def catch_up(self) -> None:
        """Sends what the run folder has and MLflow lacks, after an outage that outlasted an earlier process."""
        records = [*self._folder.records("metrics.jsonl"), *self._folder.records("eval.jsonl")]

        def send() -> None:
            names = ("time/step", "eval/turns/mean")
            had = {(name, m.step) for name in names for m in self._client.get_metric_history(self.run_id, name)}
            missing = [r for r in records if not any(name in r and (name, r["step"]) in had for name in names)]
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
        self._queue.put(None)
        self._deadline = time.monotonic() + (_FLUSH_SECONDS if status == "FINISHED" else 5)
        self._thread.join(_FLUSH_SECONDS)

    def how_to_open(self) -> str:
        uri = without_passwords(tracking_uri(self._config))
        if uri.startswith(("http", "databricks")):
            return f"run {self.run_id} in the experiment '{self._config.mlflow.experiment}' at {uri}"
        return f"mlflow ui --backend-store-uri {shlex.quote(uri)}"

    def _drain(self) -> None:
        away, complained = False, False
        for job in iter(self._queue.get, None):
            while True:
                try:
                    job()
                    away = False
                    break
                except Exception as error:
                    reason = without_passwords(one_line(error))
                    if not is_outage(error) and not self._tried.is_set():
                        self._refusal = _unusable(self._config, error)
                        return
                    if not is_outage(error):
                        if not complained:
                            self._warn(f"MLflow refused something, which the run folder still has. {reason}")
                        complained = True
                        break
                    if not away:
                        self._warn("MLflow cannot be reached. Training goes on, and its metrics will follow.")
                    away = True
                finally:
                    self._tried.set()
                if self._deadline and time.monotonic() > self._deadline:
                    return self._warn("MLflow is still away. Run the same command again to send it the rest.")
                time.sleep(_RETRY_SECONDS)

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
        client.update_run(self.run_id, status="RUNNING")
        params = {
            legal_name(key): (value if isinstance(value, str) else json.dumps(value))[:_MAX_PARAM]
            for key, value in flatten(public_tree(self._config)).items()
        }
        # A param cannot change, so a resumed run's new values go in as tags.
        changed = {
            key: v for key, v in params.items() if run.data.params.get(key, v) != v or f"now.{key}" in run.data.tags
        }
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
        return run if run and run.info.lifecycle_stage == "active" else None

    def _send_metrics(self, records: list[dict[str, Any]], timestamp: int) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(legal_name(name), float(value), timestamp, record["step"])
            for record in records
            for name, value in record.items()
            if value is not None and value == value
        ]
        self._client.log_batch(self.run_id, metrics=metrics)
