"""Loading a pretrained model with none of its weights left random."""

from collections.abc import Collection
from typing import Any

import torch

from baton.errors import ConfigError


def avoid_cudnn_attention() -> None:
    """For the whole process. torch prefers it on recent GPUs, but it makes a new plan for each new length."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def load_whole(kind: Any, name: str, key: str, **options: Any) -> tuple[Any, list[str]]:
    """`kind.from_pretrained`, which by itself only warns of a tensor that the files lack. `key` is for errors.

    Returns the model, and the names of the tensors in the files that it has no use for.
    """
    files = None if "state_dict" in options else name
    options["use_kernels"] = False  # newer releases would swap in kernels from the Hub, which no probe has proved
    model, found = kind.from_pretrained(files, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    missing = found["missing_keys"]
    unused = sorted(found["unexpected_keys"])
    if misshapen := [entry[0] for entry in found["mismatched_keys"]]:
        raise ConfigError(f"{key}: in {name}, {some_of(misshapen)} do not have the shapes that config.json gives.")
    if missing:
        prefixes = (other.removesuffix(lacking) for lacking in sorted(missing)[:1] for other in unused)
        prefix = next((start for start in prefixes if start.endswith(".")), None)
        advice = f" They are there with the prefix '{prefix}'. Save the model again without it." if prefix else ""
        others = f" The files have {some_of(unused)} instead." if unused and not prefix else ""
        raise ConfigError(f"{key}: {name} lacks {some_of(missing)}, which would be left random.{advice}{others}")
    return model, unused


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    noun = "tensors" if len(names) > 1 else "tensor"
    return f"the {noun} {', '.join(sorted(names)[:3])}{more}"
