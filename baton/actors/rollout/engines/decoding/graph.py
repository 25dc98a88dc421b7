"""Decoding by CUDA graph. Launching a pass's kernels from Python takes several times as long as a GPU needs for them.

A graph fixes every shape and address. So the pass is padded to a shape that lasts for many tokens, and it is captured
again when the samples outgrow that shape or the cache moves.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton.actors.rollout.engines.decoding.cache import CacheRows, round_up
from baton.actors.rollout.engines.decoding.tails import Shape, Tail, encode, least_shape
from baton.errors import one_line
from baton.support.imports import no_collections

Pass = Callable[[], Tensor]
Capture = Callable[[Pass], Pass]  # records a pass without running it, and returns what replays it

_STEPS = Shape(rows=8, prefixes=4, group=4, prefix_tokens=256, tail_tokens=256)  # sizes are multiples of these
_MOST_PADDING = 4  # a shape that reads this many times more of the cache than another would is given up
_LOG = logging.getLogger("baton")


class DecodeGraph:
    """A `Shortcut` that holds one graph at a time, whose memory `clear` gives back."""

    fixes_addresses = True

    def __init__(self, capture: Capture, device: torch.device) -> None:
        self._capture = capture
        self._device = device
        self.failure: str | None = None  # why passes are no longer captured
        self.captures = 0
        self.clear()

    def clear(self) -> None:
        self._shape: Shape | None = None
        self._encoded = torch.empty(0)
        self._replay: Pass | None = None

    def run(
        self, decode: Callable[[Tensor, Shape], Tensor], tails: list[Tail], prefix_rows: CacheRows, tail_rows: CacheRows
    ) -> Tensor:
        """The logits of `tails`. A shape's first pass is not captured, so that its kernels load and tune themselves."""
        room = Shape(tail_rows.rows, prefix_rows.rows, tail_rows.rows, prefix_rows.tokens, tail_rows.tokens)
        shape = self._choose_shape(least_shape(tails), room)
        encoded = encode(tails, shape)
        if shape != self._shape:
            self.clear()
            self._shape = shape
            self._encoded = encoded.to(self._device)
            return decode(self._encoded, shape)[: len(tails)]
        self._encoded.copy_(encoded)
        self._replay = self._replay or self._captured(partial(decode, self._encoded, shape))
        return self._replay()[: len(tails)].clone()  # the next replay overwrites its output

    def _choose_shape(self, needed: Shape, room: Shape) -> Shape:
        """Each size only grows, until most of the pass is padding. So samples that come and go cause few captures."""
        padded = Shape(*(min(round_up(size, step), most) for size, step, most in zip(needed, _STEPS, room)))
        if self._shape is None or _tokens_read(self._shape) >= _MOST_PADDING * _tokens_read(padded):
            return padded
        return Shape(*map(max, self._shape, padded))

    def _captured(self, one_pass: Pass) -> Pass:
        if self.failure is None:
            try:
                replay = self._capture(one_pass)
            except RuntimeError as error:
                self.failure = f"a capture failed ({one_line(error)})"
                _LOG.warning("The built-in engine decodes without CUDA graphs, which is slower: %s", self.failure)
            else:
                self.captures += 1
                return replay
        return one_pass


def _tokens_read(shape: Shape) -> int:
    return shape.rows * shape.tail_tokens + shape.prefixes * shape.prefix_tokens


class CudaCapture:
    """A `Capture` on one GPU."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def __call__(self, one_pass: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        # The outer block restores this thread's stream, which torch leaves changed when a capture fails.
        # With "thread_local", other threads may go on using the GPU, as NCCL's watchdog does.
        # The collector might free some other graph, which CUDA refuses during a capture, and which spoils it.
        with (
            no_collections(),
            torch.cuda.stream(torch.cuda.current_stream(self._stream.device)),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            output = one_pass()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
