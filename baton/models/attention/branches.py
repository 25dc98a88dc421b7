"""Tree attention on CPUs, one branch at a time: it copies no keys, and computes almost no masked pairs.

A pack lists its tree depth first, so the queries that see a branch's keys are one slice: the branch and all below it.
Each branch is therefore one causal call to torch's kernel, and the calls are merged by their log-sum-exps.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SHORT = 96  # neighbouring branches that fit in this many tokens share a call, under a mask
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Branch(NamedTuple):
    """A stretch of a pack's keys, and the queries that can see any of them."""

    keys: slice
    queries: slice
    mask: Tensor | None
    is_causal: bool


def find_branches(ends: Tensor, dtype: torch.dtype, first: int = 0) -> list[Branch]:
    """The queries are those of the tokens from `first` on, and they all see the keys before that."""
    ends = ends[first:] - first
    forks = [0, *(ends.diff().nonzero()[:, 0] + 1).tolist(), len(ends)]
    starts = [0]
    for start, stop in pairwise(forks[1:]):
        if stop - starts[-1] > _SHORT or ends[starts[-1]] - starts[-1] > 2 * _SHORT:  # or many would see it masked
            starts.append(start)
    branches = [Branch(slice(0, first), slice(0, len(ends)), None, is_causal=False)] if first else []
    for start, stop in pairwise([*starts, len(ends)]):
        own = ends[start:stop]
        mask = None
        last = int(own.max())
        if own.min() < last:
            queries = torch.arange(start, last)[:, None]
            mask = torch.where((torch.arange(start, stop) <= queries) & (queries < own), 0.0, -torch.inf).to(dtype)
        branches.append(Branch(slice(first + start, first + stop), slice(start, last), mask, mask is None))
    return branches


def attend_by_branch(
    query: Tensor, key: Tensor, value: Tensor, branches: list[Branch], scale: float, sinks: Tensor | None
) -> Tensor:
    """Takes and returns tensors as an `Attend` does. Keys and values must have the same dim."""
    query = query.unflatten(0, (len(key), -1))
    key, value = (
        t[:, None].expand(-1, query.shape[1], -1, -1) for t in (key, value)
    )  # to split the work by query head
    sinks = torch.full(query.shape[:2], -torch.inf) if sinks is None else sinks.float().view(query.shape[:2])
    return _Attention.apply(query, key, value, sinks, branches, scale).flatten(0, 1).transpose(0, 1)


class _Attention(torch.autograd.Function):
    """Tensors are [key heads, query heads of each, tokens, dim], and sinks have the first two of those."""

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, branches: list[Branch], scale: float
    ) -> Any:
        groups, heads, length, dim = query.shape
        output = torch.zeros(length, groups, heads, dim).permute(1, 2, 0, 3)  # as the next layer reads it
        total = sinks[..., None].repeat(1, 1, length)
        for keys, queries, mask, is_causal in branches:
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            part, own = _FORWARD(*inputs, is_causal=is_causal, attn_mask=mask, scale=scale)
            before = total[:, :, queries]
            output[:, :, queries].lerp_(part.float(), (own - before).sigmoid_()[..., None])
            torch.logaddexp(before, own, out=before)
        output = output.to(query.dtype)
        context.save_for_backward(query, key, value, sinks, output, total)
        context.branches = branches
        context.scale = scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, total = context.saved_tensors
        query_grad = torch.zeros_like(output, dtype=torch.float32)
        key_grad, value_grad = (torch.empty(key.shape) for _ in range(2))  # each key is in one branch
        for keys, queries, mask, is_causal in context.branches:
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            results = output[:, :, queries], total[:, :, queries]
            settings = {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": mask, "scale": context.scale}
            part, key_grad[:, :, keys], value_grad[:, :, keys] = _BACKWARD(
                gradient[:, :, queries], *inputs, *results, **settings
            )
            query_grad[:, :, queries].add_(part)
        sinks_grad = None
        if context.needs_input_grad[3]:
            sinks_grad = -((sinks[..., None] - total).exp() * (gradient.float() * output).sum(-1)).sum(-1)
        return query_grad, key_grad, value_grad, sinks_grad, None, None
