"""Turning a checkpoint into a model's files in one process, with the code that exports a running trainer's model.

The base model stays mapped from its files, and the checkpoint is read in windows, so neither has to fit in memory.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from baton.actors.train.backends.interface import Backend
from baton.actors.train.backends.torch_backend import TorchBackend
from baton.actors.train.export import adapter_files, model_files
from baton.actors.train.lora import add_adapters
from baton.actors.train.parallel.shard_files import load_tensors
from baton.actors.train.policy import Policy
from baton.config.schema import Config
from baton.controller.checkpoints.export import save_tokenizer
from baton.errors import ConfigError, one_line
from baton.models.loading import load_model, restore_float32
from baton.models.text.chat import ChatFormat
from baton.support.storage import replace_file

WINDOW_BYTES = 1 << 28


class CheckpointExporter:
    """Holds a run's base model, and writes it out with the trained tensors of any of the run's checkpoints."""

    def __init__(self, config: Config) -> None:
        self._config = config
        try:
            self._chat = ChatFormat(config.model, config.data.chat_template_kwargs)
            self._backend = _open_backend(replace(config, lora=replace(config.lora, adapter=None)))
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot load the run's base model, {config.model.name}. {one_line(error)}") from None

    def write(self, checkpoint: str, folder: Path, dtype: str = "float32", adapter_only: bool = False) -> None:
        """Raises DamagedCheckpoint or StorageError if `checkpoint` cannot be read, and OSError if writing fails."""
        save_tokenizer(self._config, self._chat, folder)
        self._backend.gather = _WindowedReader(checkpoint, self._backend.trained())
        files = adapter_files if adapter_only else model_files
        _write(files(self._backend, True, getattr(torch, dtype)), folder)


def write_merged(config: Config, folder: Path) -> None:
    """Writes the model that a run starts from, with `lora.adapter` merged in."""
    save_tokenizer(config, ChatFormat(config.model, config.data.chat_template_kwargs), folder)
    _write(model_files(_open_backend(config), leader=True), folder)


def _write(files: Iterator[tuple[str, bytes]], folder: Path) -> None:
    for name, data in files:
        (folder / name).parent.mkdir(exist_ok=True)
        replace_file(folder / name, data)
        del data  # or it would be held while the next file is made


def _open_backend(config: Config) -> Backend:
    """Loads the model in the dtypes of its files, in which it needs no copy."""
    model = load_model(config.model, "auto")
    restore_float32(model)
    if config.lora.rank:
        add_adapters(model, config.lora, config.model, config.seed)
    return TorchBackend(config.train, "float32", torch.device("cpu"), Policy(model, config.rollout.temperature))


class _WindowedReader:
    """Gives each trained parameter its value in a checkpoint, and each frozen one its own.

    The export asks for them in about the model's order, so each read also fetches those that follow.
    """

    def __init__(self, checkpoint: str, trained: dict[str, torch.nn.Parameter]) -> None:
        self._checkpoint = checkpoint
        self._keys: dict[torch.Tensor, str] = {parameter: f"model/{name}" for name, parameter in trained.items()}
        self._window: dict[str, torch.Tensor] = {}

    def __call__(self, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        key = self._keys.get(parameter)
        if key is None:
            return parameter.detach().to(dtype)
        if key not in self._window:
            self._read_from(key)
        return self._window[key].to(dtype)

    def _read_from(self, first: str) -> None:
        self._window = {}
        size = 0
        for parameter, key in self._keys.items():
            if key == first or 0 < size < WINDOW_BYTES:
                self._window[key] = torch.empty(parameter.shape, dtype=torch.float32)
                size += self._window[key].nbytes
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load_tensors(self._window, self._checkpoint, lambda: None)
