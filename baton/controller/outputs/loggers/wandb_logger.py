"""Weights & Biases."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from baton.controller.outputs.loggers.interface import Logger, Record, RunInfo
from baton.errors import ConfigError, one_line

_COUNT = "baton/records"  # how many records the run has been given. After a resume, its summary says how many arrived.
_SETTINGS: dict[str, Any] = {
    "console": "off",
    "silent": True,
    "reinit": "create_new",  # the user's program may have a run of its own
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
    __pydantic_config__ = {"coerce_numbers_to_str": True}  # noqa: RUF012

    def check(self, key: str) -> None:
        """Finds the credentials without a connection, so that `wandb.init` has nothing to ask for."""
        os.environ["WANDB_ERROR_REPORTING"] = "false"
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

        given = self._given
        self._run = wandb.init(
            id=given.run_id or run.id,
            resume="allow",
            dir=run.folder,
            project=given.project or "baton",
            entity=self.entity,
            name=self.name or given.run_name or run.name,
            group=self.group,
            notes=self.notes,
            tags=given.run_tags,
            mode=given.mode,
            config=run.config,
            allow_val_change=True,
            settings=wandb.Settings(**_SETTINGS, base_url=given.base_url),
        )
        self._run.define_metric("step")
        self._run.define_metric(_COUNT, hidden=True)
        self._run.define_metric("*", step_metric="step")
        self._is_online = not self._run.offline and not self._run.disabled
        self._count = int(self._run.summary.get(_COUNT, 0)) if self._is_online else 0
        self._exit_code = 1
        if self._is_online:
            say(f"W&B: {self._run.url}")
        elif self._run.offline:
            say(f"W&B: offline, in {run.folder / 'wandb'}. Upload it with `wandb sync`.")
        return f"{given.mode} {given.base_url} {self._run.path}"

    def records_received(self) -> int | None:
        return self._count if self._is_online else None

    def log_metrics(self, records: Sequence[Record]) -> None:
        for record in records:
            count = {_COUNT: self._count + 1} if self._is_online else {}
            self._run.log({**record.metrics, "step": record.step, **count})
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
        self._run.finish(self._exit_code)

    def is_outage(self, error: BaseException) -> bool:
        from wandb.errors import AuthenticationError, UsageError

        return super().is_outage(error) and not isinstance(error, AuthenticationError | UsageError)
