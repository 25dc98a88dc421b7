"""Calls product.c, a matrix product for few rows."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from baton.models.compiled.library import call, library, suits


def few_rows_product(rows: Tensor, weight: Tensor) -> Tensor | None:
    """rows @ weight.T on the CPU, or None if the kernel does not suit them."""
    fit = rows.numel() and rows.dtype == weight.dtype and rows.shape[1:] == weight.shape[1:]
    has_whole_words = weight.shape[1] * weight.itemsize % 4 == 0
    return _product(rows, weight) if fit and has_whole_words and suits(weight) and _is_exact(weight.dtype) else None


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    result = torch.empty(rows.shape[0], outputs, dtype=torch.float32)
    sizes = rows.shape[0], inputs * weight.itemsize // 4, outputs
    call("product", rows.contiguous(), weight, result, *sizes, weight.dtype == torch.bfloat16, torch.get_num_threads())
    return result.to(rows.dtype)


@cache
def _is_exact(dtype: torch.dtype) -> bool:
    """Whether there is a kernel for this dtype, and it gives a product of small integers."""
    kernels = library()
    if not kernels or not (dtype == torch.float32 or (dtype == torch.bfloat16 and kernels.suits_bfloat16())):
        return False
    rows, weight = ((torch.arange(count * 10.0).view(count, 10) % 7 - 3).to(dtype) for count in (37, 29))
    return torch.equal(_product(rows, weight), rows @ weight.T)
