"""Turns on decoding by CUDA graph, if replays give what the same passes give when they are launched one by one."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from transformers.utils import import_utils

from baton.actors.rollout.engines.decoding.batched import BatchDecoder
from baton.actors.rollout.engines.decoding.graph import Capture, DecodeGraph, Pass
from baton.actors.rollout.engines.decoding.interface import Shortcut
from baton.errors import one_line
from baton.support.imports import replaced

_TOLERANCE = 1e-3  # in a token's mean log-prob. Both sides run the same kernels, so it is the same for any dtype.
_PROMPTS = [[3, 1, 4, 1, 5], [9, 2, 6], [3, 1, 4, 1, 5]]
_LENGTHS = [4, 7, 6]  # so that rows and prefixes change places between replays


@torch.inference_mode()
def use_graph(decoder: BatchDecoder, capture: Capture, device: torch.device) -> None:
    """Leaves the decoder empty, and has it say whether it uses graphs."""
    try:
        obstacle = _obstacle(decoder, capture, device)
    except Exception as error:  # an unsuited model can fail anywhere in its own code
        obstacle = f"its pass cannot be captured ({one_line(error)})"
    decoder.clear()
    decoder.prefilled = 0
    decoder.shortcut = None if obstacle else DecodeGraph(capture, device)
    decoder.shortcut_note = f", without CUDA graphs because {obstacle}" if obstacle else ", by CUDA graph"


def _obstacle(decoder: BatchDecoder, capture: Capture, device: torch.device) -> str | None:
    def rehearse(one_pass: Pass) -> Pass:
        """Finds a pass that waits for the GPU before any capture, since a spoilt one can upset torch's allocator."""

        def launch() -> Tensor:
            with as_if_capturing(), _refusing_syncs(device):
                return one_pass()

        return launch

    launched = DecodeGraph(rehearse, device)
    replayed = DecodeGraph(capture, device)
    expected = trial_logprobs(decoder, launched)
    found = trial_logprobs(decoder, replayed)
    if replayed.failure:
        return replayed.failure
    gap = (found - expected).abs().mean(-1).max().item()
    return None if gap < _TOLERANCE else f"a replay's log-probs are off by {gap:.2g}"


def as_if_capturing() -> AbstractContextManager[None]:
    """During a capture, transformers leaves out its checks that read a tensor's values."""
    return replaced(import_utils, "is_cuda_stream_capturing", lambda: True)


@contextmanager
def _refusing_syncs(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def trial_logprobs(decoder: BatchDecoder, shortcut: Shortcut | None) -> Tensor:
    """Decodes a few fixed samples to their ends."""
    decoder.clear()
    decoder.shortcut = shortcut
    for key, (prompt, length) in enumerate(zip(_PROMPTS, _LENGTHS)):
        decoder.add(key, prompt, length)
    found = []
    for count in range(1, max(_LENGTHS) + 1):
        keys, logits = decoder.step()
        found.append(logits.float().log_softmax(-1))
        for key in keys:
            if count < _LENGTHS[key]:
                decoder.append(key, 10 * key + count)
            else:
                decoder.remove(key)
    return torch.cat(found)
