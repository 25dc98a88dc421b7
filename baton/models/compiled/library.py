"""Compiles the kernels when they are first needed."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from torch import Tensor

_LEAST_WEIGHTS = 1 << 17  # a model with smaller layers would not win back the time of compiling
_LEAST_OUTPUTS = 12  # a tile's
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


def suits(weight: Tensor) -> bool:
    is_large = weight.numel() >= _LEAST_WEIGHTS and len(weight) >= _LEAST_OUTPUTS
    return is_large and weight.is_cpu and weight.is_contiguous()


@cache
def library() -> ctypes.CDLL | None:
    """Each process compiles for its own processor, so nothing is kept that another host could load."""
    with suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory() as folder:
        source, target = Path(__file__).with_name("llama.c"), f"{folder}/kernels.so"
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, *_FLAGS, source, "-o", target, "-lm"], check=True, capture_output=True, timeout=60)
        return ctypes.CDLL(target)
    return None


def call(kernel: str, *arguments: Tensor | int | ctypes.Array | ctypes.Structure) -> None:
    """Tensors must be contiguous. Integers go as int64, and all else by its address."""
    if not getattr(library(), kernel)(*map(_as_argument, arguments)):
        raise MemoryError


def _as_argument(argument: Tensor | int | ctypes.Array | ctypes.Structure) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_int64(argument) if isinstance(argument, int) else ctypes.byref(argument)
