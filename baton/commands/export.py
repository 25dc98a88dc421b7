"""`baton export`: a checkpoint as a Hugging Face model or a PEFT adapter. It needs no Ray and no GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from baton.config.schema import Config
from baton.controller.checkpoints.earlier_run import EarlierRun
from baton.controller.checkpoints.export import check_target, is_run_model, staged_export
from baton.controller.checkpoints.offline_export import CheckpointExporter
from baton.controller.cluster import env_vars
from baton.controller.outputs.console import Console
from baton.errors import BatonError, ConfigError, DamagedCheckpoint, StorageError

_ATTEMPTS = 3  # at the newest or the best step, which a run in progress may prune while it is being read


def run(
    folder: Path,
    target: Path,
    step: int | Literal["best"] | None = None,
    dtype: str = "float32",
    adapter: bool = False,
    base_model: str | None = None,
) -> None:
    earlier, console = EarlierRun(folder), Console()
    if adapter and not earlier.config.lora.rank:
        raise ConfigError(f"--adapter: the run in {folder} trained every weight, so it has no adapter.")
    with env_vars.as_in_workers(earlier.config), env_vars.no_progress_bars():
        earlier.checkpoint(_choose(earlier, step))  # fails now, before the model is loaded
        config = earlier.with_base_model(base_model)
        _check_target(config, target)
        exporter = CheckpointExporter(config)
        for attempts_left in reversed(range(_ATTEMPTS)):
            chosen = _choose(earlier, step)
            try:
                with staged_export(config, target, chosen) as staging:
                    exporter.write(earlier.checkpoint(chosen), staging, dtype, adapter)
                break
            except (DamagedCheckpoint, StorageError, ConfigError) as error:
                kept = earlier.kept_steps()
                if chosen in kept or isinstance(step, int) or not attempts_left:
                    raise _explained(error, chosen, kept) from None
    kind = f"a PEFT adapter for {config.model.name}" if adapter else "a whole model"
    console.say(f"Exported step {chosen} to {target}, as {kind}, in {dtype}.")


def _choose(earlier: EarlierRun, step: int | Literal["best"] | None) -> int:
    if step == "best":
        return earlier.best_step()
    return earlier.kept_steps()[-1] if step is None else step


def _check_target(config: Config, target: Path) -> None:
    if is_run_model(config, target):
        raise ConfigError(f"Cannot export to {target}: the run keeps its final model there. Name another folder.")
    check_target(config, target)


def _explained(error: BatonError, step: int, kept: list[int]) -> BatonError:
    if isinstance(error, ConfigError):
        return error
    if step not in kept:
        cause = "the run pruned it while it was being read"
    elif isinstance(error, DamagedCheckpoint):
        cause = str(error)
    else:
        cause = f"it cannot be read. {error}"
    return BatonError(
        f"The checkpoint of step {step} was not exported: {cause}. The kept steps are: {', '.join(map(str, kept))}."
    )
