"""Reading a model's files, and telling its language model from the rest of them."""

from __future__ import annotations

import copy
import json
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file, cached_files

from baton.config.schema import ModelConfig
from baton.models.stored.quantised import Reader, expanded
from baton.models.stored.towers import has_tower, language_names

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class StoredModel:
    """A model's folder or hub repository. Its weights are not fetched or opened until they are asked for.

    `config` is the whole model's transformers config, and `settings` is the config.json that it was made from.
    """

    def __init__(self, source: ModelConfig) -> None:
        self.source = source
        self.config = transformers.AutoConfig.from_pretrained(source.name, **source.hub_options)
        config_file = Path(cached_file(source.name, "config.json", revision=source.revision))
        self._commit = config_file.parent.name  # for a hub model, whose branch may move while a run goes on
        self.settings: dict[str, Any] = json.loads(config_file.read_bytes())
        self.has_tower = has_tower(self.config)
        self.quantisation: dict[str, Any] | None = self.settings.get("quantization_config") or getattr(
            self.config.get_text_config(), "quantization_config", None
        )
        self.held: dict[str, Reader] = {}
        # A processor prefers its own template to the tokenizer's, so that one is left out if the run has another.
        names = _PROCESSOR if source.chat_template else (*_PROCESSOR, "chat_template.json")
        files = filter(None, map(self._file, names)) if self.has_tower else ()
        self.processor_files = {file.name: file.read_bytes() for file in files}

    @property
    def is_plain(self) -> bool:
        """Whether the files hold just an unquantised language model, which other libraries can load as it is."""
        return not (self.has_tower or self.quantisation)

    def raw_tensors(self, device: str = "cpu") -> dict[str, torch.Tensor]:
        """Mapped from their files. On the device "meta" they have only shapes."""
        from transformers.modeling_utils import load_state_dict

        files = (load_state_dict(file, map_location=device) for file in self._weight_files)
        return {name: tensor for tensors in files for name, tensor in tensors.items()}

    def tensors(self, device: str = "cpu") -> dict[str, Reader]:
        """Every tensor, by its name in the files. Those that are quantised are expanded as they are read."""
        return expanded(self.raw_tensors(device), self.quantisation)

    def language_tensors(self, device: str = "cpu") -> dict[str, Reader]:
        """The tensors that the language model would have if it had been saved alone and unquantised."""
        tensors = self.tensors(device)
        return {own: tensors[name] for own, name in self.stored_names.items()}

    def hold(self) -> None:
        """Maps the files for an export. A mapping takes no memory, and outlasts its file's removal or replacement."""
        self.held = self.tensors()

    @cached_property
    def stored_names(self) -> dict[str, str]:
        """For each of the `language_tensors`, its name in the files."""
        names = list(self.held or self.tensors("meta"))
        found = language_names(names) if self.has_tower else {}
        if all(own.startswith("lm_head.") for own in found.values()):  # the language model was saved alone
            return {name: name for name in names}
        return {own: name for name, own in found.items()}

    def language_config(self) -> Any:
        """The transformers config that goes with the `language_tensors`."""
        config = copy.deepcopy(self.config.text_config if self.has_tower else self.config)
        if hasattr(config, "quantization_config"):
            del config.quantization_config
        if self.has_tower and getattr(self.config, "tie_word_embeddings", False):
            config.tie_word_embeddings = config.tie_word_embeddings or "lm_head.weight" not in self.stored_names
        return config

    def dtype(self) -> torch.dtype:
        """That of most of the values in the files, once they are expanded. The config may name another."""
        if self.quantisation:
            return torch.bfloat16
        values = Counter[torch.dtype]()
        for tensor in self.raw_tensors("meta").values():
            values[tensor.dtype] += tensor.numel() if tensor.is_floating_point() else 0
        return values.most_common(1)[0][0]

    def _file(self, name: str) -> Path | None:
        found = cached_file(self.source.name, name, revision=self._commit, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    @cached_property
    def _weight_files(self) -> list[Path]:
        first = next(filter(None, map(self._file, _WEIGHTS)), None)
        if first is None:
            raise OSError(f"{self.source.name} has neither {_WEIGHTS[0]} nor {_WEIGHTS[1]}.")
        if first.suffix != ".json":
            return [first]
        shards = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
        return [Path(file) for file in cached_files(self.source.name, shards, revision=self._commit)]
