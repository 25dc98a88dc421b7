"""Run folders with real checkpoints, made in one process without Ray."""

import json
import shutil
from pathlib import Path

import torch
from harness import ROOT, settings

from baton.actors.train.backends.factory import open_backend
from baton.actors.train.export import model_files
from baton.actors.train.parallel.shard_files import save_tensors
from baton.config.tree import dump_yaml
from baton.models.fingerprint import fingerprint


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def copy_of_release_run(folder):
    """It was trained on two ranks, and its paths are relative to the folder above it."""
    return shutil.copytree(ROOT / "tests/fixtures/format-1", folder) / "run"


def export(backend, folder, dtype=torch.float32):
    (folder / "adapter").mkdir(parents=True)
    for name, data in model_files(backend, True, dtype):
        (folder / name).write_bytes(data)
    return folder


def save_run(folder, model, /, steps=(1, 2), **changes):
    """Returns the run folder. The trainer's own export of each step is beside it, in `expected-STEP`."""
    from baton.config.load import load_config  # it needs pydantic, and `export` is used on machines without it
    from baton.config.save import public_tree
    from baton.controller.checkpoints.store import Checkpoint, Checkpoints
    from baton.models.text.chat import ChatFormat

    folder.mkdir(exist_ok=True)
    config = load_config(settings(folder, model, **changes))
    run, identity = Path(config.output_dir), {"model.name": fingerprint(config.model)}
    run.mkdir()
    (run / "config.yaml").write_text(dump_yaml(public_tree(config)))
    (run / "run.json").write_text(json.dumps({"format": 1, "identity": identity, "saved": steps[-1]}))
    backend, checkpoints = open_backend(config, torch.device("cpu")), Checkpoints(config)
    for step in steps:
        torch.manual_seed(step)
        for parameter in backend.trained().values():
            parameter.data = parameter.data + 0.05 * torch.randn_like(parameter)
        assert save_tensors(backend.tensors(), checkpoints.folder(step), lambda: None) is None
        checkpoints.commit(Checkpoint(step, 0, identity, config.output_dir))
        expected = export(backend, folder / f"expected-{step}")
        ChatFormat(config.model, config.data.chat_template_kwargs).save_for_inference(
            expected, config.rollout.temperature
        )
    return run
