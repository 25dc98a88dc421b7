"""Whether a run can use its folders: writing to them, resuming from them, and reaching them from every node."""

from __future__ import annotations

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
import ray

from baton.actors.worker import on_node
from baton.config.schema import INTERACTIVE, Config
from baton.config.secrets import without_passwords
from baton.controller.checkpoints.export import copy_url
from baton.controller.checkpoints.store import Checkpoint, Checkpoints
from baton.controller.cluster import env_vars
from baton.controller.cluster.placement import Node, Placement
from baton.controller.cluster.ray_runtime import this_node
from baton.controller.outputs.run_folder import RunFolder, other_run
from baton.errors import BatonError, ConfigError, one_line
from baton.support.storage import absolute_url, make_folder


def check_writable(config: Config) -> None:
    for key, location in {"output_dir": config.output_dir, **_shared_folders(config)}.items():
        if "://" not in location:
            _check_persistent(key, Path(location).absolute())
    path = Path(config.output_dir).absolute()
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(f"output_dir: {existing} is not a folder that can be written to.")


def _shared_folders(config: Config) -> dict[str, str]:
    folders = {"checkpoint.dir": config.checkpoint.dir, "checkpoint.export_dir": config.checkpoint.export_dir}
    return {key: folder for key, folder in folders.items() if folder}


def _check_persistent(key: str, path: Path) -> None:
    """Refuses a path that looks like persistent storage, but whose files would be lost when the job ends."""
    mount = Path(*path.parts[:2])
    if mount.name in ("Volumes", "dbfs") and not mount.is_dir():
        raise ConfigError(f"{key}: {mount} is not mounted here, so {path} would be a folder on this node's own disk.")
    if "/runtime_resources/working_dir_files/" in f"{path.resolve()}/":
        raise ConfigError(
            f"{key}: {path} is inside Ray's temporary copy of the job's working directory, which Ray deletes. "
            "Give an absolute path on storage that lasts."
        )


def check_resumable(config: Config, identity: dict[str, str]) -> Checkpoint | None:
    """Returns the checkpoint that the run would go on from."""
    folder = RunFolder(config)
    folder_keys = "output_dir and checkpoint.dir" if config.checkpoint.dir else "output_dir"
    fresh = f"To start a new run, choose another {folder_keys}"
    state = folder.state()
    skipped: list[str] = []
    try:
        newest = next(Checkpoints(config).newest_first(skipped.append), None)
    except ConfigError:
        raise
    except BatonError as error:
        raise ConfigError(f"checkpoint.dir: {error}") from None
    except Exception as error:  # each file system has its own
        raise ConfigError(f"checkpoint.dir: cannot be read. {without_passwords(one_line(error))}") from None
    if newest and _belongs_to_another_run(newest, config, state):
        raise ConfigError(f"checkpoint.dir: it holds the checkpoints of the run in {newest.output_dir}. {fresh}.")
    if not newest and not state:
        _check_copy_is_new(config)
    trained = any(folder.records("metrics.jsonl"))
    before = identity  # a run that has neither saved nor trained may still change anything
    if newest:
        before = newest.identity
    elif trained:
        before = state["identity"]
    if changed := [key for key, value in identity.items() if before.get(key, value) != value]:
        advice = f"Restore it to resume. {fresh}."
        raise ConfigError(
            *(f"{key}: this differs from what the run in {folder.path} began with. {advice}" for key in changed)
        )
    has_an_end = config.train.step != INTERACTIVE
    if has_an_end and newest and newest.step > config.train.steps:
        length = "train.passes" if config.train.passes else "train.steps"
        raise ConfigError(f"{length}: the run in {folder.path} is already at step {newest.step}. {fresh}.")
    if newest or (has_an_end and state.get("finished") == config.train.steps):
        return newest
    if state.get("saved"):
        skipped.append(
            f"Its checkpoint of step {state['saved']} is not in {without_passwords(Checkpoints(config).url)}."
        )
    damaged = [why for why in skipped if "never committed" not in why]
    if damaged or state.get("finished") or (trained and config.checkpoint.every is None):
        raise ConfigError(
            " ".join(
                [f"output_dir: {folder.path} holds a run with no checkpoint to go on from.", *damaged, f"{fresh}."]
            )
        )
    return None


def _belongs_to_another_run(checkpoint: Checkpoint, config: Config, state: dict[str, Any]) -> bool:
    if not state:
        return checkpoint.output_dir != config.output_dir
    ours = Path(config.output_dir)
    is_inside = Path(config.checkpoint.dir or ours).resolve().is_relative_to(ours.resolve())
    return not is_inside and other_run(checkpoint.output_dir, ours) is not None  # this folder is then a copy of it


def _check_copy_is_new(config: Config) -> None:
    with suppress(ImportError, ValueError):  # check_nodes says why the URL cannot be used
        if (url := copy_url(config, config.train.steps)) and _exists(url, {}):
            raise ConfigError(f"checkpoint.export_dir: {without_passwords(url)} holds another run's model.")


def check_nodes(config: Config, placement: Placement) -> None:
    """Every trainer's node must see the checkpoint folder, and every node a model that is given as a folder."""
    nodes = {bundle.node for bundle in placement.bundles if bundle.node.id != this_node()}
    trainers = {slot.bundle.node for slot in placement.train}
    advice = "Use a hub name, or a shared folder."
    problems = [
        *_missing_folder("model.name", config.model.name, nodes, advice),
        *_missing_folder("teacher.name", config.teacher.name, nodes & trainers, advice),
        *_missing_folder("reference.name", config.reference.name, nodes & trainers, advice),
        *_missing_folder("lora.adapter", config.lora.adapter, nodes & trainers, "Copy it to a shared folder."),
    ]
    variables = env_vars.worker_variables(config)
    if config.checkpoint.every and placement.train and (nodes or config.checkpoint.dir):
        problems += _probe("checkpoint.dir", Checkpoints(config).url, trainers, variables)
    if config.checkpoint.export_dir and placement.train:
        problems += _probe("checkpoint.export_dir", absolute_url(config.checkpoint.export_dir), set(), variables)
    if problems:
        raise ConfigError(*problems)


def _missing_folder(key: str, name: str | None, nodes: set[Node], advice: str) -> list[str]:
    if not name or not Path(name).is_dir():
        return []
    folder = str(Path(name).absolute())
    missing = [node.host for node in nodes if not ray.get(on_node(_exists, node.id).remote(folder, {}))]
    return [f"{key}: {folder} is not on {', '.join(missing)}. {advice}"] if missing else []


def _probe(key: str, url: str, nodes: set[Node], variables: dict[str, str]) -> list[str]:
    """Writes a file there, and looks for it from each of the nodes."""
    probe = f"{url}/.probe-{secrets.token_hex(8)}"
    try:
        fs, path = fsspec.url_to_fs(probe)
        make_folder(fs, path.rpartition("/")[0])
        fs.pipe_file(path, b"probe")
        unshared = [node.host for node in nodes if not ray.get(on_node(_exists, node.id).remote(probe, variables))]
        fs.rm_file(path)
    except Exception as error:  # each file system has its own
        return [f"{key}: cannot be written to. {without_passwords(one_line(error))}"]
    if not unshared:
        return []
    return [
        f"{key}: {without_passwords(url)} is not shared with {', '.join(unshared)}. Set it to a shared folder such as "
        "/Volumes/... or a URL such as s3://..., or set checkpoint.every: null."
    ]


def _exists(url: str, variables: dict[str, str]) -> bool:
    os.environ.update(variables)
    fs, path = fsspec.url_to_fs(url)
    return fs.exists(path)
