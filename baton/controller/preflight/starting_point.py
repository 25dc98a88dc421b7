"""What a run starts from, when that is not a plain model: an earlier run's checkpoint, or a PEFT adapter.

A checkpoint is exported to a temporary folder for the checks. Only a run that goes ahead moves it to `start/` in its
own folder, from which it resumes even after the earlier run has been pruned or deleted.
"""

from __future__ import annotations

import copy
import json
import os
import re
import shutil
import tempfile
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.actors.train.adapter_layout import AdapterLayout
from baton.config.schema import Config, LoraConfig
from baton.controller.checkpoints.earlier_run import EarlierRun
from baton.controller.checkpoints.export import staged_export
from baton.controller.checkpoints.offline_export import CheckpointExporter, write_merged
from baton.controller.preflight import model_checks
from baton.controller.preflight.adapter_checks import Adapter
from baton.errors import BatonError, ConfigError, one_line
from baton.models.fingerprint import fingerprint
from baton.support.storage import move_file

_SOURCE = ".baton-source.json"  # in start/: the checkpoint that it was exported from


class StartingPoint:
    """Resolves `model.name` and `lora.adapter`. In `config` they name a whole model and a local adapter.

    Its temporary files last until `keep` or `close` is called, or until the object is dropped.
    """

    def __init__(self, config: Config) -> None:
        self.config = replace(config, model=copy.copy(config.model))
        self.notes: list[str] = []
        self.adapter: Adapter | None = None
        self._scratch: Path | None = None
        self._source: dict[str, Any] | None = None  # of a checkpoint that is exported but not yet kept
        try:
            if (step := model_checks.checkpoint_step(config.model.name)) is not None:
                self._from_checkpoint(step)
            self._from_adapter()
        except BaseException:
            self.close()
            raise

    def keep(self) -> None:
        """Moves an exported checkpoint to `output_dir/start`. The caller holds the run folder's lock."""
        if self._source is None:
            return
        exported, start = Path(self.config.model.name), Path(self.config.output_dir, "start")
        former = _read_json(start / _SOURCE)
        if former and former["step"] != self._source["step"] and _read_json(start.parent / "run.json").get("saved"):
            raise ConfigError(
                f"model.name: the run in {start.parent} began with {former['name']}. "
                "Restore that to resume, or choose another output_dir."
            )
        with staged_export(self.config, start, self._source["step"]) as staging:
            for file in exported.iterdir():
                move_file(file, staging / file.name)
            (staging / _SOURCE).write_text(json.dumps(self._source))
        self.config.model.name = str(start)
        self._source = None
        self.close()

    def identity(self, lora: str) -> dict[str, str]:
        """What a resumed run must still start from, by config key. `lora` describes the adapters' shapes."""
        return {
            "model.name": fingerprint(self.config.model),
            "lora": f"{lora} from {self.adapter.fingerprint()}" if self.adapter else lora,
        }

    def merge_adapter(self) -> None:
        """For the commands without trainers, since rollout engines load only whole models."""
        if self.adapter is None:
            return
        model, merged = self.config.model, self._new_folder("merged")
        write_merged(self.config, merged)
        self.config = replace(self.config, model=replace(model, name=str(merged), revision=None), lora=LoraConfig())
        self.adapter = None

    def close(self) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _from_checkpoint(self, step: int) -> None:
        model, start = self.config.model, Path(self.config.output_dir, "start")
        source = {"name": model.name, "path": os.path.realpath(model.name), "step": step}
        kept = _read_json(start / _SOURCE)
        if (start / "config.json").is_file() and any(kept.get(field) == source[field] for field in ("name", "path")):
            model.name, model.revision = str(start), None
            return
        try:
            earlier = EarlierRun(_run_folder_of(Path(model.name)))
            checkpoint, config = earlier.checkpoint(step), earlier.with_base_model()
            if config.model.trust_remote_code and not model.trust_remote_code:
                raise ConfigError("that run's model has code of its own. Set model.trust_remote_code: true.")
            exported = self._new_folder("start")
            CheckpointExporter(config).write(checkpoint, exported)
        except (BatonError, OSError) as error:
            cause = str(error) if isinstance(error, BatonError) else one_line(error)
            raise ConfigError(f"model.name: cannot start from {model.name}: {cause}") from None
        shutil.rmtree(exported / "adapter", ignore_errors=True)
        merged = ", with its adapter merged in" if config.lora.rank else ""
        self.notes.append(f"The model is step {step} of the run in {earlier.folder}{merged}.")
        self._source = source
        model.name, model.revision = str(exported), None

    def _from_adapter(self) -> None:
        model, lora = self.config.model, self.config.lora
        if lora.adapter in (None, model.name) and model_checks.is_adapter(model.name, model.revision):
            adapter = Adapter.open("lora.adapter" if lora.adapter else "model.name", model.name, model.revision)
            model.name, model.revision = _base_model_of(adapter), adapter.settings.get("revision")
        elif lora.adapter:
            adapter = Adapter.open("lora.adapter", lora.adapter, None)
        else:
            return
        chat = model_checks.open_model(self.config)
        self.adapter = adapter
        layout = AdapterLayout(model_checks.skeleton(model))
        self.config.lora = lora = adapter.lora_config(lora, layout)
        self.notes.append(f"The model is {model.name} with the adapter in {lora.adapter}, of rank {lora.rank}.")
        if in_tower := adapter.tower_layers(layout):
            self.notes.append(
                f"Warning: {adapter.key}: it also adapts the model's tower, as in {in_tower[0]}. "
                "Text never reaches those layers, and their adapters will not be in the export."
            )
        base = adapter.settings.get("base_model_name_or_path")
        if base and os.path.realpath(base) != os.path.realpath(model.name):
            self.notes.append(f"Warning: {adapter.key}: the adapter was made for {base}, not for {model.name}.")
        template = adapter.folder / "chat_template.jinja"
        if not model.chat_template and template.is_file() and template.read_text() != chat.tokenizer.chat_template:
            self.notes.append(
                f"Warning: {adapter.key}: the adapter has a chat template that differs from the base model's. "
                f"To use it, set model.chat_template: {template}"
            )

    def _new_folder(self, name: str) -> Path:
        """On the storage of `output_dir`, which has room for a model and which other nodes may share."""
        if self._scratch is None:
            output_dir = Path(self.config.output_dir).absolute()
            near = next((path for path in output_dir.parents if path.is_dir()), output_dir)
            self._scratch = Path(tempfile.mkdtemp(prefix=".baton-", dir=near if os.access(near, os.W_OK) else None))
            weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
        (self._scratch / name).mkdir()
        return self._scratch / name


def _run_folder_of(checkpoint: Path) -> Path:
    """The folder two above the checkpoint's; or with `checkpoint.dir`, the one that the checkpoint names."""
    above = Path(os.path.normpath(checkpoint / os.pardir / os.pardir))
    if (above / "run.json").is_file():
        return above
    if not checkpoint.is_dir():
        raise ConfigError(f"there is no folder {checkpoint.absolute()}.")
    named = _read_json(checkpoint / "commit.json").get("output_dir")
    if not named or not Path(named, "run.json").is_file():
        raise ConfigError(f"its run folder was not found. Name it as RUN/checkpoints/{checkpoint.name}.")
    return Path(named)


def _base_model_of(adapter: Adapter) -> str:
    base = adapter.settings.get("base_model_name_or_path")
    is_missing = not isinstance(base, str) or not (Path(base).is_dir() or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base))
    if is_missing:
        raise ConfigError(
            f"{adapter.key}: the adapter's base model, {base}, is not there. "
            f"Set model.name to that model, and lora.adapter to {adapter.folder}."
        )
    return str(base)


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
