"""MLflow, which every run logs to."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from baton.config.save import flatten
from baton.config.schema import Config
from baton.config.secrets import SecretFilter, without_passwords
from baton.controller.outputs.loggers.interface import Logger, Record, RunInfo
from baton.controller.outputs.run_folder import RunFolder, other_run
from baton.errors import ConfigError, one_line

_MAX_PARAM = 6000
_MAX_EVENT_TAGS = 100  # a run can hold only so many tags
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


def is_outage(error: BaseException) -> bool:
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
        raise unusable(config, error) from None


def unusable(config: Config, error: BaseException) -> ConfigError:
    return ConfigError(
        SecretFilter(config)(f"mlflow.tracking_uri: cannot log to {tracking_uri(config)}. {one_line(error)}")
    )


class MlflowLogger(Logger):
    """MLflow cannot forget, so a step that is done again is there twice. The value that survives is the newer."""

    title = "MLflow"
    records_per_call = 100

    def __init__(self, config: Config, folder: RunFolder, log_settings: bool) -> None:
        self._config = config
        self._folder = folder
        self._log_settings = log_settings
        self._experiment_name = config.mlflow.experiment
        self._known_run = os.environ.get("MLFLOW_RUN_ID") or folder.state().get("mlflow_run_id")
        self._logged_steps: dict[str, set[int]] = {}
        self._events = 0
        self.run_id: str | None = None

    def open(self, run: RunInfo, say: Callable[[str], None]) -> str:
        from mlflow.entities import Param, RunTag

        self._say = say
        client = self._client = open_client(self._config)
        found = self._find_run()
        if found is None:
            experiment = client.get_experiment_by_name(self._config.mlflow.experiment).experiment_id
            found = client.create_run(experiment, run_name=run.name)
        self.run_id = self._known_run = found.info.run_id
        self._experiment_id: str = found.info.experiment_id
        self._folder.update_state(mlflow_run_id=self.run_id)
        self._experiment_name = client.get_experiment(self._experiment_id).name
        client.update_run(self.run_id, status="RUNNING")
        client.set_tag(self.run_id, _FOLDER_TAG, str(self._folder.path.resolve()))
        params = {
            legal_name(key): (value if isinstance(value, str) else json.dumps(value))[:_MAX_PARAM]
            for key, value in flatten(run.config).items()
        }
        # A param cannot change, so a resumed run's new values go in as tags.
        changed = {
            key: v for key, v in params.items() if found.data.params.get(key, v) != v or f"now.{key}" in found.data.tags
        }
        changed = changed if self._log_settings else {}
        new = [Param(key, value) for key, value in params.items() if key not in found.data.params]
        client.log_batch(self.run_id, params=new, tags=[RunTag(f"now.{key}", v[:4000]) for key, v in changed.items()])
        return found.info.run_id

    def log_metrics(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(legal_name(name), value, int(record.time * 1000), record.step)
            for record in records
            for name, value in {"step": record.step, **record.metrics}.items()
        ]
        self._client.log_batch(self.run_id, metrics=metrics)

    def log_samples(self, columns: dict[str, list[Any]]) -> None:
        self._client.log_table(self.run_id, columns, "episodes.json")

    def log_event(self, step: int, kind: str, message: str) -> None:
        if self._events < _MAX_EVENT_TAGS:
            key = f"event.{time.strftime('%Y%m%d-%H%M%S')}.{self._events + 1}"
            self._client.set_tag(self.run_id, key, f"step {step}: {message}"[:4000])
        self.log_metrics([Record(step, {f"events/{kind}": 1})])
        self._events += 1

    def log_trace(self, send: Callable[[str, str, str], None]) -> None:
        """`send` is given the tracking URI, the experiment's id and the run's."""
        send(tracking_uri(self._config), self._experiment_id, str(self.run_id))

    def log_status(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)

    def log_report(self, path: Path) -> None:
        self._client.log_artifact(self.run_id, str(path))

    def is_outage(self, error: BaseException) -> bool:
        return is_outage(error)

    def answers(self) -> bool:
        try:
            self._client.get_run(self.run_id)
        except Exception:  # each store has its own
            return False
        return True

    def holds(self, record: Record) -> bool:
        if not record.metrics:
            return False
        name = legal_name(next(reversed(record.metrics)))  # a record's metrics are sent in order
        if name not in self._logged_steps:
            self._logged_steps[name] = {metric.step for metric in self._client.get_metric_history(self.run_id, name)}
        return record.step in self._logged_steps[name]

    def how_to_open(self) -> str:
        uri = without_passwords(tracking_uri(self._config))
        if uri.startswith(("http", "databricks")):
            return f"run {self.run_id} in the experiment '{self._experiment_name}' at {uri}"
        return f"mlflow ui --backend-store-uri {shlex.quote(uri)}"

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
        self._say(f"This folder is a copy of {owner}, so it gets an MLflow run of its own.")
        return True
