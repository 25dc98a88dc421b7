"""vLLM's async engine behind the engine interface.

A weight update cancels what vLLM is running, and each request is then sent again with its tokens so far. Every vLLM
request thus sees one version, which makes the version of each token exact and lets the prefix cache be cleared.
"""

from __future__ import annotations

import asyncio
import os
import tempfile
import time
import uuid
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from baton.actors.rollout.engines.interface import EngineError, Request, Token
from baton.actors.rollout.engines.vllm.experts import ExpertStream, VllmRecordLayout
from baton.actors.rollout.engines.vllm.model import caches_prefixes_on_cpus, model_arguments
from baton.actors.weights.link import Address
from baton.config.schema import ModelConfig, RolloutConfig
from baton.errors import WeightUpdateError
from baton.models.loading import compute_dtype
from baton.models.stored.model import StoredModel
from baton.types import Metrics, Receipt

_CPU_VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
_RESET_ATTEMPTS = 50


class VllmEngine:
    """An `Engine` on vLLM, whose own processes hold the weights, in tensor or pipeline parallel if configured."""

    def __init__(
        self,
        model: ModelConfig,
        rollout: RolloutConfig,
        device: torch.device,
        max_context: int,
        colocated: bool,
        record_experts: bool = False,
    ) -> None:
        on_gpu = device.type == "cuda"
        variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **({} if on_gpu else _CPU_VARIABLES)}
        os.environ |= {name: value for name, value in variables.items() if name not in os.environ}
        from vllm import AsyncEngineArgs
        from vllm.config import WeightTransferConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        self.ranks = rollout.tensor_parallel * rollout.pipeline_parallel
        self.takes_adapter = False
        self._scratch = tempfile.TemporaryDirectory(prefix="baton-vllm-")
        stored = StoredModel(model)
        defaults = {"enable_prefix_caching": True} | model_arguments(stored, Path(self._scratch.name))
        self._record_layout = VllmRecordLayout(stored) if record_experts else None
        if record_experts:
            defaults["enable_return_routed_experts"] = True
        if not on_gpu:  # there, a seeded request whose prompt is prefilled in chunks crashes vLLM
            defaults |= {
                "enforce_eager": True,
                "enable_chunked_prefill": False,
                "enable_prefix_caching": caches_prefixes_on_cpus(stored),
                "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},  # its kernel gets some models wrong
                "max_num_batched_tokens": max(max_context, 2048),
            }
        if colocated and on_gpu:
            defaults |= {"enable_sleep_mode": True, "gpu_memory_utilization": 0.4}
        arguments = AsyncEngineArgs(
            model=model.name,
            dtype=str(compute_dtype(model.dtype, device)).removeprefix("torch."),
            trust_remote_code=model.trust_remote_code,
            max_model_len=max_context,
            tensor_parallel_size=rollout.tensor_parallel,
            pipeline_parallel_size=rollout.pipeline_parallel,
            distributed_executor_backend="mp" if self.ranks > 1 else "uni",
            logprobs_mode="processed_logprobs",  # at the sampling temperature
            generation_config="vllm",  # none of the model's own sampling defaults
            skip_tokenizer_init=True,
            worker_extension_cls="baton.actors.rollout.engines.vllm.worker.Extension",
            weight_transfer_config=WeightTransferConfig(backend="baton"),
            **{"disable_log_stats": True, **defaults, **rollout.engine_args},
        )
        self.llm = AsyncLLM.from_engine_args(arguments)
        self._accepting = asyncio.Event()  # cleared during an update, after a failed one, and while asleep
        self._accepting.set()
        self._asleep = False
        self._prepared: asyncio.Future[Any] | None = None
        self._streams: set[asyncio.Task[None]] = set()
        self._version = 0
        self._sampled = 0
        self._prefilled = 0
        self._busy = 0.0
        self._counted_to = time.perf_counter()

    def describe(self) -> str:
        return f"vLLM's {self.llm.model_config.architecture}"

    async def generate(self, request: Request) -> AsyncGenerator[Token, None]:
        self._prepared = self._prepared or asyncio.ensure_future(self.llm.collective_rpc("baton_prepare"))
        await asyncio.shield(self._prepared)
        sampled: list[int] = []
        queue: asyncio.Queue[Token | None] = asyncio.Queue()
        while True:
            while not self._accepting.is_set():
                await self._accepting.wait()
            self._count_time()
            stream = asyncio.create_task(self._stream_tokens(request, list(sampled), queue))
            self._streams.add(stream)
            stream.add_done_callback(lambda task: self._stream_ended(task, queue))
            try:
                while (token := await queue.get()) is not None:
                    sampled.append(token.id)
                    yield token
                    if token.id in request.stop_ids or len(sampled) == request.max_tokens:
                        return
            finally:
                stream.cancel()
            if not stream.cancelled():
                raise EngineError(f"vLLM ended a request early: {stream.exception()!r}") from stream.exception()

    async def connect(self, address: Address, host: str, timeout: float) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        link = {"store_host": address.host, "store_port": address.port, "host": host, "timeout": timeout}
        await self.llm.init_weight_transfer_engine(WeightTransferInitRequest(link))

    async def load_weights(self) -> list[Receipt]:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._pause_requests()
        if self._asleep:
            await self.llm.wake_up(["weights"])
        await self.llm.start_weight_update()
        await self.llm.update_weights(WeightTransferUpdateRequest({}))
        await self.llm.finish_weight_update()
        reports = await self.llm.collective_rpc("baton_report")
        if problems := [report["problem"] for report in reports if report["problem"]]:
            raise WeightUpdateError(f"The weight update did not take in vLLM. {problems[0]}")
        if self._asleep:
            await self.llm.wake_up()
        await self._reset_cache()
        self._version = reports[0]["version"]
        self._asleep = False
        self._accepting.set()
        return [Receipt(report["version"], report["checksum"]) for report in reports]

    async def sleep(self) -> None:
        if not self._asleep:
            await self._pause_requests()
            self._asleep = True
            await self.llm.sleep(level=1)

    def counters(self) -> Metrics:
        if self.llm.errored:  # calls that were under way when it died may never return
            raise EngineError("vLLM's engine process has died. Its error is in this replica's log.")
        self._count_time()
        tokens = {"sampled_tokens": self._sampled, "prefilled_tokens": self._prefilled}
        return {"busy": self._busy, "requests": len(self._streams), **tokens}

    async def close(self) -> None:
        await asyncio.to_thread(self.llm.shutdown)
        self._scratch.cleanup()

    async def _pause_requests(self) -> None:
        self._accepting.clear()
        for stream in self._streams:
            stream.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)

    async def _reset_cache(self) -> None:
        """vLLM refuses while cancelled requests still hold blocks, which they do for a moment."""
        for _ in range(_RESET_ATTEMPTS):
            if await self.llm.reset_prefix_cache():
                return
            await asyncio.sleep(0.1)
        raise WeightUpdateError("vLLM did not clear its prefix cache, so prompts would be served from old weights.")

    async def _stream_tokens(self, request: Request, sampled: list[int], queue: asyncio.Queue[Token | None]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        prompt = request.prompt + sampled
        experts_from = len(prompt) - 1 if sampled else request.experts_from
        settings = SamplingParams(
            temperature=request.temperature,
            max_tokens=request.max_tokens - len(sampled),
            seed=int(np.random.default_rng((*request.seed, len(sampled))).integers(2**63)),
            stop_token_ids=list(request.stop_ids),
            ignore_eos=True,
            logprobs=request.top_logprobs,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            routed_experts_prompt_start=experts_from,
        )
        request_id = uuid.uuid4().hex
        layout = self._record_layout
        experts = ExpertStream(layout, self.llm, request_id, len(prompt) - experts_from) if layout else None
        version = self._version
        first = True
        async for output in self.llm.generate({"prompt_token_ids": prompt}, settings, request_id):
            if first:
                self._prefilled += len(prompt) - (output.num_cached_tokens or 0)
            first = False
            for token, entries in zip(output.outputs[0].token_ids, output.outputs[0].logprobs or []):
                ranked = sorted(((other, entry.logprob) for other, entry in entries.items()), key=lambda pair: -pair[1])
                top = tuple(ranked[: request.top_logprobs])
                routed = experts.take(output) if experts else None
                queue.put_nowait(Token(token, entries[token].logprob, version, top, routed))
                self._sampled += 1

    def _stream_ended(self, stream: asyncio.Task[None], queue: asyncio.Queue[Token | None]) -> None:
        self._count_time()
        self._streams.discard(stream)
        queue.put_nowait(None)

    def _count_time(self) -> None:
        now = time.perf_counter()
        if self._streams:
            self._busy += now - self._counted_to
        self._counted_to = now
