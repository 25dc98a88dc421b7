"""Compiles and calls few_rows.c, a matrix product for decoding on x86. Without a C compiler it is not used."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_LEAST_WEIGHTS = 1 << 17  # a model with smaller layers would not win back the time of compiling
_LEAST_OUTPUTS = 12
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


def few_rows_product(rows: Tensor, weight: Tensor) -> Tensor | None:
    """rows @ weight.T on the CPU, or None if the kernel does not suit them."""
    suits = weight.numel() >= _LEAST_WEIGHTS and len(weight) >= _LEAST_OUTPUTS and weight.is_contiguous()
    if not (suits and len(rows) and rows.dtype == weight.dtype and rows.shape[1:] == weight.shape[1:]):
        return None
    library = _library(weight.dtype)
    return _call(library, rows, weight) if library and weight.stride(0) * weight.itemsize % 4 == 0 else None


def _call(library: ctypes.CDLL, rows: Tensor, weight: Tensor) -> Tensor:
    rows = rows.contiguous()
    outputs, inputs = weight.shape
    result = torch.empty(len(rows), outputs, dtype=torch.float32)
    pointers = rows.data_ptr(), weight.data_ptr(), result.data_ptr()
    sizes = len(rows), inputs * weight.itemsize // 4, outputs
    if not library.product(*pointers, *sizes, weight.dtype == torch.bfloat16, torch.get_num_threads()):
        raise MemoryError
    return result.to(rows.dtype)


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernel, if it gives an exact product in this dtype."""
    library = _compile()
    if not library or not (dtype == torch.float32 or (dtype == torch.bfloat16 and library.suits_bfloat16())):
        return None
    rows, weight = ((torch.arange(count * 10.0).view(count, 10) % 7 - 3).to(dtype) for count in (37, 29))
    return library if torch.equal(_call(library, rows, weight), rows @ weight.T) else None


@cache
def _compile() -> ctypes.CDLL | None:
    """Each process compiles for its own processor, so nothing is kept that another host could load."""
    with suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory() as folder:
        source, target = Path(__file__).with_suffix(".c"), f"{folder}/few_rows.so"
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, *_FLAGS, source, "-o", target], check=True, capture_output=True, timeout=60)
        library = ctypes.CDLL(target)
        library.product.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 5
        return library
    return None
