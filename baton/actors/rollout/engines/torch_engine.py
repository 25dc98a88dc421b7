"""The built-in engine: any transformers causal model, on a CPU or a GPU.

One task owns the decoder. It runs each step on the engine's thread and hands out tokens on the event loop. A weight
update takes the same lock as a step, so it falls between two of them.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from baton.actors.rollout.engines.adapters import attach_adapters
from baton.actors.rollout.engines.decoding.choosing import choose_decoder
from baton.actors.rollout.engines.decoding.interface import Decoder
from baton.actors.rollout.engines.interface import EngineError, Request, Token
from baton.actors.rollout.engines.sampler import sample
from baton.actors.rollout.engines.truncation import Truncation
from baton.actors.threads import half_the_threads
from baton.actors.weights.link import Address, Link, join_store, receive_into, receive_tensors
from baton.config.schema import LoraConfig, ModelConfig
from baton.models.loading import compute_dtype, load_model
from baton.types import Metrics, Receipt

T = TypeVar("T")


@dataclass(eq=False)
class _Job:
    request: Request
    rng: np.random.Generator
    output: asyncio.Queue[Token | BaseException] = field(default_factory=asyncio.Queue)
    sampled: list[int] = field(default_factory=list)
    version: int = 0  # of the oldest weights that its cache came from
    cancelled: bool = False

    def ends_with(self, token: int, count: int) -> bool:
        return token in self.request.stop_ids or count >= self.request.max_tokens


class TorchEngine:
    """An `Engine` that uses the fastest decoder whose log-probs match the model's plain forward pass."""

    ranks = 1

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device,
        cache_gb: float | None = None,
        record_experts: bool = False,
        lora: LoraConfig | None = None,
        keep_cache: bool = False,
    ) -> None:
        """With `lora`, the weights stay those of the model's files, and an update is an adapter."""
        self.takes_adapter = lora is not None
        self._keeps_cache = keep_cache
        self._factors: dict[str, torch.Tensor] = {}
        self._records_experts = record_experts
        self._device = device
        self._thread = ThreadPoolExecutor(1, "engine")
        self.model, self.decoder = self._thread.submit(self._load, config, cache_gb, lora).result()
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._lock = asyncio.Lock()
        self._stepping: asyncio.Task[None] | None = None
        self._version = 0
        self._sampled = 0
        self._busy = 0.0

    async def generate(self, request: Request) -> AsyncGenerator[Token, None]:
        job = _Job(request, np.random.default_rng(request.seed))
        self._waiting.append(job)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        try:
            for count in range(1, request.max_tokens + 1):
                token = await job.output.get()
                if isinstance(token, BaseException):
                    raise EngineError(f"The engine failed: {token!r}") from token
                yield token
                if job.ends_with(token.id, count):
                    return
        finally:
            job.cancelled = True

    async def connect(self, address: Address, host: str, timeout: float) -> None:
        self._link = await self._call(lambda: Link(join_store(address, timeout), 1, 2, host, self._device, timeout))

    async def load_weights(self) -> list[Receipt]:
        async with self._lock:
            await self._call(self._before_new_weights)
            receipt = await self._call(self._receive)
            self._version = receipt.version
        return [receipt]

    async def sleep(self) -> None:
        async with self._lock:
            self._restart_running()
            await self._call(torch.cuda.empty_cache)

    def describe(self) -> str:
        return str(self.decoder) + ("; LoRA unmerged" if self.takes_adapter else "")

    def counters(self) -> Metrics:
        tokens = {"sampled_tokens": self._sampled, "prefilled_tokens": self.decoder.prefilled}
        return {"busy": self._busy, "requests": len(self._waiting) + len(self._running), **tokens}

    async def close(self) -> None:
        if self._stepping:
            self._stepping.cancel()
        self._thread.shutdown(wait=False)

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    @torch.inference_mode()
    def _before_new_weights(self) -> None:
        """The cache's memory stays where it is, and so does any graph."""
        self.decoder.weights_changed()
        while self._running and not self._keeps_cache:
            self._waiting.appendleft(self._running[-1])
            self._finish(self._running[-1])

    def _receive(self) -> Receipt:
        if self.takes_adapter:
            return receive_tensors(self._factors, self._link)
        return receive_into(self.model, self._link)

    def _restart_running(self) -> None:
        self._waiting.extendleft(reversed(self._running))
        self._running = []
        self.decoder.clear()

    async def _step_until_idle(self) -> None:
        while self._waiting or self._running:
            async with self._lock:
                started = time.perf_counter()
                try:
                    for job, token in await self._call(self._step):
                        job.output.put_nowait(token)
                except Exception as error:
                    self._restart_running()
                    while self._waiting:
                        self._waiting.popleft().output.put_nowait(error)
                self._busy += time.perf_counter() - started

    @torch.inference_mode()
    def _step(self) -> list[tuple[_Job, Token]]:
        for job in [job for job in self._running if job.cancelled]:
            self._finish(job)
        self._admit()
        jobs, logits = self.decoder.step() if self._running else ([], torch.empty(0))
        if not jobs:
            return []
        truncation = Truncation([job.request for job in jobs])
        ids, logprobs = sample(logits, [job.request.temperature for job in jobs], [job.rng for job in jobs], truncation)
        chosen = logprobs.gather(1, ids[:, None])[:, 0]
        if not chosen.isfinite().all():
            raise FloatingPointError("the model's logits are not finite")
        tokens = []
        for row, (job, token, logprob) in enumerate(zip(jobs, ids.tolist(), chosen.tolist())):
            top = _top(logprobs, row, job.request.top_logprobs)
            kept = truncation.kept.get(row)
            tokens.append((job, Token(token, logprob, job.version, top, self._new_experts(job), kept)))
            job.sampled.append(token)
            self.decoder.append(job, token)
            if job.ends_with(token, len(job.sampled)):
                self._finish(job)
        self._sampled += len(jobs)
        return tokens

    def _new_experts(self, job: _Job) -> np.ndarray | None:
        """`Token.experts` for the token that the job is about to get."""
        if not self._records_experts:
            return None
        last_read = len(job.request.prompt) + len(job.sampled) - 1
        return self.decoder.experts(job, last_read if job.sampled else job.request.experts_from)

    def _admit(self) -> None:
        while self._waiting:
            job = self._waiting[0]
            if not job.cancelled:
                left = job.request.max_tokens - len(job.sampled)
                if not self.decoder.add(job, job.request.prompt + job.sampled, left):
                    return
                job.version = self._version
                self._running.append(job)
            self._waiting.popleft()

    def _finish(self, job: _Job) -> None:
        self._running.remove(job)
        self.decoder.remove(job, keep=job.request.has_next_turn)

    @torch.no_grad()
    @half_the_threads()
    def _load(self, config: ModelConfig, cache_gb: float | None, lora: LoraConfig | None) -> tuple[Any, Decoder]:
        model = load_model(config, compute_dtype(config.dtype, self._device)).to(self._device).requires_grad_(False)
        if lora:
            self._factors = attach_adapters(model, lora)
        default = torch.cuda.mem_get_info(self._device)[0] // 5 if self._device.type == "cuda" else 2 << 30
        cache_bytes = int(cache_gb * 2**30) if cache_gb else default
        return model, choose_decoder(model, cache_bytes, self._records_experts)


def _top(logprobs: torch.Tensor, row: int, count: int) -> tuple[tuple[int, float], ...]:
    if not count:
        return ()
    values, ids = logprobs[row].topk(count)
    return tuple((token, value) for token, value in zip(ids.tolist(), values.tolist()) if value > -torch.inf)
