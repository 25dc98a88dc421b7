"""Putting an exported model in place. It is written beside its target first, and moved in only once it is whole."""

from __future__ import annotations

import asyncio
import json
import os
import re
import shutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from baton.config.schema import Config
from baton.errors import BatonError, ConfigError, one_line
from baton.models.text.chat import ChatFormat
from baton.support.storage import absolute_url, make_folder, move_file, with_retries

_ORIGIN = ".baton-export.json"  # names the run that an export outside its folder came from
_CONFIGS = ("config.json", "adapter_config.json")  # nothing loads without one, so they are removed first and added last
_WEIGHTS = re.compile(
    r"model(-\d{5})?\.safetensors(\.index\.json)?|(adapter/)?adapter_(model\.safetensors|config\.json)"
)
_MODEL_FILE = re.compile(
    r".*\.safetensors|pytorch_model.*|(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json"
)


async def export_model(
    config: Config, chat: ChatFormat, write: Callable[[Path], Awaitable[None]], target: Path, step: int
) -> None:
    """Exports the model of `step` to `target`. `write(folder)` writes the weights, or raises OSError.

    Raises ConfigError, with nothing changed, if `target` is a file or holds a model that this run did not export.
    """
    with staged_export(config, target, step) as staging:
        save_tokenizer(config, chat, staging)
        if config.lora.rank:
            (staging / "adapter").mkdir()
        await write(staging)
    if is_run_model(config, target) and (url := copy_url(config, step)):
        await asyncio.to_thread(_copy, target, url)


@contextmanager
def staged_export(config: Config, target: Path, step: int) -> Iterator[Path]:
    """Yields an empty folder, whose files replace the model in `target` if the block ends without an error."""
    target = Path(os.path.abspath(target))
    check_target(config, target)
    staging, listing = _staging_paths(target)
    try:
        _finish(target)
        staging.mkdir(parents=True)
        yield staging
        if not is_run_model(config, target):
            _refuse_overwriting(config, target, [name for name in _files_in(staging) if (target / name).exists()])
            (staging / _ORIGIN).write_text(json.dumps({"run": _run_path(config), "step": step}))
        listing.write_text("".join(f"{name}\n" for name in _files_in(staging)) + "\n")
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):
            listing.unlink()
        if not isinstance(error, OSError):
            raise
        raise BatonError(
            f"The model could not be written to {target}. {one_line(error)}\n"
            "What was there is unchanged, and so are the checkpoints. Fix the cause and run again."
        ) from None
    _finish(target)


def save_tokenizer(config: Config, chat: ChatFormat, folder: Path) -> None:
    """Writes the tokenizer, the chat template and the generation settings. Raises OSError if it cannot."""
    try:
        chat.save_for_inference(folder, config.rollout.temperature, config.rollout.top_p, config.rollout.top_k)
    except OSError:
        raise
    except Exception as error:  # tokenizers reports a full disk as a plain Exception
        raise OSError(str(error)) from error


def check_target(config: Config, target: Path) -> None:
    """Refuses a path at which an export would replace something that this run did not write."""
    if os.path.lexists(target) and not target.is_dir():
        raise ConfigError(f"Cannot export to {target}: it is a file. Name a folder.")
    if not target.is_dir() or is_run_model(config, target):
        return
    if (target / "run.json").is_file():
        raise ConfigError(f"Cannot export to {target}: it is a run's folder. Name another, or one inside it.")
    inputs = (config.model.name, config.lora.adapter, config.teacher.name, config.reference.name)
    if any(name and Path(name).resolve() == target.resolve() for name in inputs):
        raise ConfigError(f"Cannot export to {target}: the run loads a model from there. Name another folder.")
    _refuse_overwriting(config, target, sorted(filter(_MODEL_FILE.fullmatch, os.listdir(target))))


def is_run_model(config: Config, target: Path) -> bool:
    """Whether `target` is `model/` in the run folder."""
    return target.resolve() == Path(config.output_dir, "model").resolve()


def finish_interrupted_export(run: Path) -> None:
    """Completes or undoes an export to the run's `model/` that was killed."""
    _finish(run / "model")


def copy_url(config: Config, step: int) -> str | None:
    """Where `checkpoint.export_dir` gets the model. Each step has its own folder, so nothing there is replaced."""
    folder = config.checkpoint.export_dir
    return f"{absolute_url(folder)}/model-{step:06d}" if folder else None


def _run_path(config: Config) -> str:
    return str(Path(config.output_dir).resolve())


def _refuse_overwriting(config: Config, target: Path, names: list[str]) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads((target / _ORIGIN).read_bytes())["run"] == _run_path(config):
            return
    if names:
        raise ConfigError(
            f"Cannot export to {target}: it holds {names[0]}, which this run did not export. "
            "Name another folder, or remove that model first."
        )


def _staging_paths(target: Path) -> tuple[Path, Path]:
    """The folder that the new model is written in, and the list of its files, which is written once all are there."""
    return target.with_name(f".{target.name}-new"), target.with_name(f".{target.name}-ready")


def _finish(target: Path) -> None:
    """Moves a staged model into place if it is whole, and drops it if not. The user's own files in `target` stay."""
    staging, listing = _staging_paths(target)
    listed = listing.read_text() if listing.exists() else ""
    is_whole = listed.endswith("\n\n")
    if is_whole and (unmoved := _files_in(staging)):
        target.mkdir(exist_ok=True)
        for name in _CONFIGS:
            (target / name).unlink(missing_ok=True)
        for old in [*target.iterdir(), *target.glob("adapter/*")]:
            name = old.relative_to(target).as_posix()
            if _WEIGHTS.fullmatch(name) and name not in listed.splitlines():
                old.unlink()
        for name in unmoved:
            (target / name).parent.mkdir(exist_ok=True)
            move_file(staging / name, target / name)
    listing.unlink(missing_ok=True)
    shutil.rmtree(staging, ignore_errors=True)


def _files_in(folder: Path) -> list[str]:
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return sorted(names, key=lambda name: (name in _CONFIGS, name))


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
