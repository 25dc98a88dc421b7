"""Finding the checkpoints and the base model of a run that another process trains or has trained."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.config.load import load_saved_keys
from baton.config.schema import Config
from baton.config.secrets import without_passwords
from baton.controller.checkpoints.best import Ranking
from baton.controller.checkpoints.store import Checkpoints
from baton.errors import ConfigError
from baton.models.fingerprint import fingerprint
from baton.support.run_state import read_run_state

# The rest of the saved config may need files and variables that only the training job had.
_KEYS = (
    "output_dir",
    "model",
    "lora",
    "data.chat_template_kwargs",
    "rollout.temperature",
    "rollout.top_p",
    "rollout.top_k",
    "checkpoint.dir",
    "checkpoint.keep_highest",
    "checkpoint.keep_lowest",
    "env",
)


class EarlierRun:
    """A run folder, which is only read. It may be in use, or may have been moved since it was written.

    `config` has the run's settings for the model and its checkpoints, and the defaults for all other keys.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._identity = _read_state(folder).get("identity", {})
        saved = load_saved_keys(folder / "config.yaml", _KEYS)
        self._saved_output_dir = saved.output_dir
        checkpoint = replace(saved.checkpoint, dir=self._find_checkpoint_dir(saved.checkpoint.dir))
        self.config = replace(saved, output_dir=str(folder), checkpoint=checkpoint)

    def kept_steps(self) -> list[int]:
        """The steps of the run's whole checkpoints, oldest first. Raises ConfigError if there are none."""
        checkpoints, passed_over = self._checkpoints(), list[str]()
        found = checkpoints.newest_first(passed_over.append)
        steps = sorted(checkpoint.step for checkpoint in found if self._is_own(checkpoint.identity))
        if not steps:
            model = self.folder / "model"
            hints = [*passed_over, f"Its final model is in {model}."] if model.is_dir() else passed_over
            where = without_passwords(checkpoints.url)
            raise ConfigError(" ".join([f"The run in {self.folder} has no whole checkpoint in {where}.", *hints]))
        return steps

    def best_step(self) -> int:
        """By the metric in the run's config. Raises ConfigError if it names none, or no checkpoint has a value."""
        ranking = Ranking.of(self.config.checkpoint)
        if ranking is None:
            raise ConfigError(
                f"--best: the run in {self.folder} set neither checkpoint.keep_highest nor checkpoint.keep_lowest. "
                "Choose a checkpoint with --step."
            )
        best = ranking.best(each for each in self._checkpoints().newest_first() if self._is_own(each.identity))
        if best is None:
            raise ConfigError(f"--best: no checkpoint of the run in {self.folder} has a value for {ranking.metric}.")
        return best.step

    def checkpoint(self, step: int) -> str:
        """The path or URL of that step's checkpoint. Raises ConfigError, which lists the kept steps, for any other."""
        if step not in (kept := self.kept_steps()):
            raise ConfigError(
                f"The run in {self.folder} has no whole checkpoint of step {step}. "
                f"Its kept steps are: {', '.join(map(str, kept))}."
            )
        return self._checkpoints().folder(step)

    def with_base_model(self, base_model: str | None = None) -> Config:
        """`config`, with the paths at which the model that the run began with, and its chat template, are now.

        A run without LoRA takes no weights from that model, so the run's own `model/` can stand in for it.
        """
        config, model = self.config, self.config.model
        names = [base_model] if base_model else self._places_of(model.name)
        name = next(filter(self._is_base_model, names), None)
        templates = self._places_of(model.chat_template) if model.chat_template else []
        template = next(filter(os.path.isfile, templates), None)
        has_template = template is not None or not templates
        if name and has_template:
            if os.path.isdir(name):
                name = str(Path(name).absolute())  # an exported adapter names it, and is loaded from anywhere
            return replace(config, model=replace(model, name=name, chat_template=template))
        final = self.folder / "model"
        if not base_model and not config.lora.rank and (final / "config.json").is_file():
            data = replace(config.data, chat_template_kwargs={})  # its template already has them as defaults
            return replace(config, model=replace(model, name=str(final), revision=None, chat_template=None), data=data)
        if name:
            raise ConfigError(f"The run's chat template, {model.chat_template}, is not there. Put it back.")
        raise ConfigError(
            f"{base_model or model.name} cannot be read, or is not the model that the run in {self.folder} began with. "
            "Give that model's folder to `baton export --base-model`."
        )

    def _checkpoints(self) -> Checkpoints:
        try:
            return Checkpoints(self.config)
        except (ImportError, ValueError) as error:  # fsspec does not know the protocol, or lacks its package
            raise ConfigError(f"checkpoint.dir: cannot be read. {without_passwords(str(error))}") from None

    def _is_own(self, identity: dict[str, str]) -> bool:
        return all(identity.get(key, value) == value for key, value in self._identity.items())

    def _is_base_model(self, name: str) -> bool:
        with suppress(OSError, ValueError, TypeError):  # what transformers raises for a model that it cannot find
            return fingerprint(replace(self.config.model, name=name)) == self._identity.get("model.name")
        return False

    def _find_checkpoint_dir(self, saved: str | None) -> str | None:
        if saved is None or "://" in saved:
            return saved
        return next(filter(os.path.isdir, self._places_of(saved)), saved)

    def _places_of(self, path: str) -> list[str]:
        """Where a path in the saved config may be now: as it was written, or at the same place relative to the run."""
        if os.path.isabs(path) != os.path.isabs(self._saved_output_dir):
            places = [path]
            if (relative := os.path.relpath(path, self.folder)).startswith(os.pardir):
                return places
        else:
            relative = os.path.relpath(path, self._saved_output_dir)
        moved = os.path.normpath(self.folder.resolve() / relative)
        if not os.path.exists(moved) or os.path.realpath(path) == os.path.realpath(moved):
            return [path]
        is_inside_run = not relative.startswith(os.pardir)
        return [moved, path] if is_inside_run or not os.path.isabs(path) else [path, moved]


def _read_state(folder: Path) -> dict[str, Any]:
    try:
        state = read_run_state(folder)
    except OSError as error:
        raise ConfigError(f"{folder / 'run.json'} cannot be read: {error}") from None
    if state is None:
        hint = " Choose its checkpoint with --step." if folder.name.startswith("step-") else ""
        raise ConfigError(f"{folder} is not a run folder, since it has no run.json. Give the run's output_dir.{hint}")
    return state
