"""Telling whether a model is the one that a run began with, without reading all of its weights."""

import hashlib
import json
from pathlib import Path

from transformers.utils import cached_file

from baton.config.schema import ModelConfig

_SAMPLES_PER_FILE = 16
_SAMPLE_BYTES = 4096


def fingerprint(model: ModelConfig) -> str:
    """A digest of the config, with a hub model's name or with samples of a folder's weights. A folder may move."""
    folder = Path(model.name)
    settings = json.loads(Path(cached_file(model.name, "config.json", revision=model.revision)).read_bytes())
    settings.pop("transformers_version", None)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    if not folder.is_dir():
        digest.update("@".join(filter(None, [model.name, model.revision])).encode())
    for path in weight_files(folder):
        with path.open("rb") as file:
            for sample in range(_SAMPLES_PER_FILE):
                file.seek(path.stat().st_size * sample // _SAMPLES_PER_FILE)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
