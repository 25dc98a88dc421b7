"""Weights & Biases."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, Literal

from baton.controller.outputs.loggers.interface import Logger, Record, RunInfo
from baton.errors import ConfigError, one_line

# W&B uploads or writes a record some seconds after it is given it, so a kill loses the last few. Each record carries
# its number, and the last number that is found at a resume says how many arrived. The two modes count apart, since an
# offline run may be uploaded and then continued online.
_ONLINE_COUNT = "baton/records"
_OFFLINE_COUNT = "baton/offline_records"
_SETTINGS: dict[str, Any] = {
    "console": "off",
    "silent": True,
    "reinit": "create_new",  # the user's program may have a run of its own
    "stop_fn": lambda: None,  # or the server could interrupt training
    "init_timeout": 20.0,
    "finish_timeout": 20.0,
    "finish_timeout_raises": True,
    # The command line and the code may hold secrets, and the controller's machine says little about a cluster.
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


@dataclass(kw_only=True)
class WandbLogger(Logger):
    """W&B drops a row whose own step counter goes back. So the charts' axis is a metric, `step`, which may."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    notes: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: Literal["online", "offline", "disabled"] | None = None

    title = "W&B"
    longest_pause = 60.0  # each attempt to open leaves a folder
    __pydantic_config__ = {"coerce_numbers_to_str": True}  # noqa: RUF012

    def check(self, key: str) -> None:
        """Finds the credentials without a connection, so that `wandb.init` has nothing to ask for."""
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        os.environ.setdefault("WANDB_DISABLE_WEAVE", "1")  # or opening a run would start to trace the user's agents
        import wandb
        from wandb.sdk.lib.wbauth import authenticate_session

        try:
            given = self._given = wandb.Settings()
            given.update_from_system_settings()
            given.update_from_env_vars(dict(os.environ))
            given.update_from_dict({"project": self.project, "mode": self.mode, "run_tags": self.tags or None})
            needs_login = given.mode not in ("offline", "dryrun", "disabled")
            if needs_login and not authenticate_session(host=given.base_url, source="Baton", prompt=False):
                raise ConfigError(
                    f"{key}: W&B has no credentials. Set WANDB_API_KEY, run `wandb login`, or use the mode offline."
                )
        except (wandb.Error, ValueError) as error:
            raise ConfigError(f"{key}: {one_line(error)}") from None

    def open(self, run: RunInfo, say: Callable[[str], None]) -> str:
        import wandb

        self._say = say
        given = self._given
        run_id = given.run_id or run.id
        earlier_files = [file for file in run.folder.glob("wandb/offline-run-*/*.wandb") if run_id in file.name]
        try:
            self._run = wandb.init(
                id=run_id,
                resume="allow",
                dir=run.folder,
                project=given.project or "baton",
                entity=self.entity,
                name=self.name or given.run_name or run.name,
                group=self.group,
                notes=self.notes,
                tags=given.run_tags,
                mode=given.mode,  # type: ignore[arg-type]  # it also takes the old names "dryrun" and "run"
                config=run.config,
                allow_val_change=True,
                settings=wandb.Settings(**_SETTINGS, base_url=given.base_url),
            )
        except (wandb.Error, TimeoutError):
            # W&B's service keeps the id of a run that failed to start, and would refuse every further attempt.
            wandb.setup().assert_service().inform_finish(run_id)
            raise
        self._count_name = _OFFLINE_COUNT if self._run.offline else _ONLINE_COUNT
        self._run.define_metric("step")
        self._run.define_metric(self._count_name, hidden=True)
        self._run.define_metric("*", step_metric="step")
        self._exit_code = 1
        self._count = 0
        if self._run.offline:
            self._count = _records_written(earlier_files)
            say(f"W&B: offline, in {run.folder / 'wandb'}. Upload it with `wandb sync`.")
        elif not self._run.disabled:
            self._count = int(self._run.summary.get(_ONLINE_COUNT, 0))
            say(f"W&B: {self._run.url}")
        return f"{given.mode} {given.base_url} {self._run.path}"

    def records_received(self) -> int | None:
        return self._count

    def log_metrics(self, records: Sequence[Record]) -> None:
        for record in records:
            self._run.log({**record.metrics, "step": record.step, self._count_name: self._count + 1})
            self._count += 1

    def log_samples(self, columns: dict[str, list[Any]]) -> None:
        import wandb

        if rows := [list(values) for values in zip(*columns.values())]:
            self._run.log({"episodes": wandb.Table(list(columns), rows), "step": columns["step"][0]})

    def log_event(self, step: int, kind: str, message: str) -> None:
        self._run.log({f"events/{kind}": 1, "events/message": message, "step": step})

    def log_status(self, status: str) -> None:
        self._run.summary["status"] = status
        self._exit_code = 0 if status == "FINISHED" else 1

    def log_report(self, path: Path) -> None:
        import wandb

        self._run.summary["report"] = wandb.Html(path.read_text(), inject=False, data_is_not_path=True)

    def close(self) -> None:
        try:
            self._run.finish(self._exit_code)
        except TimeoutError:
            self._say("W&B has not uploaded everything. Run the same command again to send it the rest.")

    def is_outage(self, error: BaseException) -> bool:
        from wandb.errors import AuthenticationError, UsageError

        return super().is_outage(error) and not isinstance(error, AuthenticationError | UsageError)


def _records_written(files: list[Path]) -> int:
    """Each process of an offline run writes a file, which W&B can read only from its command line.

    The file's summary would not do: it is written first, so it may count a row that was lost.
    """
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", str(file)]
        with Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL) as reader:
            rows = (entry["history"]["item"] for entry in map(json.loads, reader.stdout or ()) if "history" in entry)
            if count := max((row.get(_OFFLINE_COUNT, 0) for row in rows), default=0):
                return count
    return 0
