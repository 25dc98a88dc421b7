"""Whether a run can use its folders: writing to them, resuming from them, and reaching them from every node."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

import fsspec
import ray

from baton.actors.worker import on_node
from baton.config.save import without_passwords
from baton.config.schema import Config
from baton.controller import environment
from baton.controller.checkpoints import Checkpoint, Checkpoints
from baton.controller.cluster import this_node
from baton.controller.placement import Placement
from baton.controller.run_folder import RunFolder
from baton.errors import ConfigError, one_line


def check_writable(config: Config) -> None:
    path = Path(config.output_dir).absolute()
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(f"output_dir: {existing} is not a folder that can be written to.")


def check_resumable(config: Config, identity: dict[str, str]) -> Checkpoint | None:
    """Returns the checkpoint that the run would go on from."""
    folder = RunFolder(config)
    fresh = f"To start a new run, choose another output_dir{' and checkpoint.dir' * bool(config.checkpoint.dir)}"
    state, skipped = folder.state(), list[str]()
    try:
        newest = next(Checkpoints(config).newest_first(skipped.append), None)
    except ConfigError:
        raise
    except Exception as error:  # each file system has its own
        raise ConfigError(f"checkpoint.dir: cannot be read. {without_passwords(one_line(error))}") from None
    if newest and not state and newest.output_dir != config.output_dir:
        raise ConfigError(f"checkpoint.dir: it holds the checkpoints of the run in {newest.output_dir}. {fresh}.")
    trained = any(folder.records("metrics.jsonl"))
    before = newest.identity if newest else state["identity"] if trained else identity
    if changed := [key for key, value in identity.items() if before.get(key, value) != value]:
        advice = f"Restore it to resume. {fresh}."
        raise ConfigError(
            *(f"{key}: this differs from what the run in {folder.path} began with. {advice}" for key in changed)
        )
    if newest and newest.step > config.train.steps:
        raise ConfigError(f"train.steps: the run in {folder.path} is already at step {newest.step}. {fresh}.")
    if state.get("finished") == config.train.steps or newest:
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


def check_nodes(config: Config, placement: Placement) -> None:
    """Every trainer's node must see the checkpoint folder, and every node a model that is given as a folder."""
    nodes = {bundle.node for bundle in placement.bundles if bundle.node.id != this_node()}
    model = str(Path(config.model.name).absolute()) if Path(config.model.name).is_dir() else None
    problems = []
    if model and (missing := [n.host for n in nodes if not ray.get(on_node(_exists, n.id).remote(model, {}))]):
        problems.append(f"model.name: {model} is not on {', '.join(missing)}. Use a hub name, or a shared folder.")
    if config.checkpoint.every and placement.train:
        url = Checkpoints(config).url
        probe, variables = f"{url}/.probe-{secrets.token_hex(8)}", environment.worker_variables(config)
        fs, path = fsspec.url_to_fs(probe)
        try:
            if nodes or config.checkpoint.dir:
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                fs.pipe_file(path, b"probe")
                trainers = {seat.bundle.node for seat in placement.train}
                blind = [n.host for n in trainers if not ray.get(on_node(_exists, n.id).remote(probe, variables))]
                fs.rm(path)
                if blind:
                    problems.append(
                        f"checkpoint.dir: {without_passwords(url)} is not shared with {', '.join(blind)}. Set it to a "
                        "shared folder such as /Volumes/... or a URL such as s3://..., or set checkpoint.every: null."
                    )
        except Exception as error:  # each file system has its own
            problems.append(f"checkpoint.dir: cannot be written to. {without_passwords(one_line(error))}")
    if problems:
        raise ConfigError(*problems)


def _exists(url: str, variables: dict[str, str]) -> bool:
    os.environ.update(variables)
    fs, path = fsspec.url_to_fs(url)
    return fs.exists(path)
