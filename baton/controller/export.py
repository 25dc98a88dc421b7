"""Writing the final model: beside the old one first, and in its place only once it is whole."""

from __future__ import annotations

import asyncio
import re
import shutil
from pathlib import Path

import fsspec

from baton.config.schema import Config
from baton.controller.fleet.supervision import Fleet
from baton.controller.schedule.dispatch import WorkerLost
from baton.errors import BatonError, one_line
from baton.models.chat import ChatFormat
from baton.support.storage import absolute_url, make_folder, move_file, with_retries

_STAGING = ".model-new"
_READY = ".model-ready"  # lists the staged files, and exists once they are all there
_CONFIG = "config.json"  # nothing loads without it, so it is the first to go and the last to come
_WEIGHTS = re.compile(r"model(-\d{5})?\.safetensors|model\.safetensors\.index\.json")


async def export_model(config: Config, chat: ChatFormat, fleet: Fleet) -> None:
    run = Path(config.output_dir)
    staging = run / _STAGING
    try:
        finish_interrupted_export(run)
        (staging / "adapter" if config.lora.rank else staging).mkdir(parents=True)
        chat.save_for_inference(staging, config.rollout.temperature)
        await fleet.export(staging)
        (run / _READY).write_text("".join(f"{name}\n" for name in _files_in(staging)) + "\n")
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        (run / _READY).unlink(missing_ok=True)
        if isinstance(error, WorkerLost) or not isinstance(error, Exception):
            raise
        raise BatonError(
            f"The model could not be written to {run / 'model'}. {one_line(error)}\n"
            "What was there is unchanged. Mend that and run again, which goes on from the last checkpoint."
        ) from None
    finish_interrupted_export(run)
    if url := copy_url(config, fleet.version):
        await asyncio.to_thread(_copy, run / "model", url)


def finish_interrupted_export(run: Path) -> None:
    """Puts a staged model in place if it is whole, and drops it if not. The user's own files in `model/` stay."""
    staging, model, ready = run / _STAGING, run / "model", run / _READY
    listing = ready.read_text() if ready.exists() else ""
    if listing.endswith("\n\n") and (left := _files_in(staging)):
        model.mkdir(exist_ok=True)
        (model / _CONFIG).unlink(missing_ok=True)
        for old in model.iterdir():
            if _WEIGHTS.fullmatch(old.name) and old.name not in listing.splitlines():
                old.unlink()
        for name in left:
            (model / name).parent.mkdir(exist_ok=True)
            move_file(staging / name, model / name)
    ready.unlink(missing_ok=True)
    shutil.rmtree(staging, ignore_errors=True)


def copy_url(config: Config, step: int) -> str | None:
    """Each step has a folder of its own there, so an extended run replaces nothing."""
    folder = config.checkpoint.export_dir
    return f"{absolute_url(folder)}/model-{step:06d}" if folder else None


def _files_in(folder: Path) -> list[str]:
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return sorted(names, key=lambda name: (name == _CONFIG, name))


def _copy(model: Path, url: str) -> None:
    try:
        fs, path = fsspec.url_to_fs(url)
        for name in _files_in(model):
            make_folder(fs, f"{path}/{name}".rpartition("/")[0])
            with_retries(fs.put_file, str(model / name), f"{path}/{name}")
    except Exception as error:  # each file system has its own
        raise BatonError(
            f"checkpoint.export_dir: the model is in {model}, but could not be copied. {one_line(error)}\n"
            "Run again to retry."
        ) from None
