"""vLLM's async engine behind the engine interface.

A weight update ends what vLLM is running, and each request is then sent again with its tokens so far. Every vLLM
request thus sees one version, which makes the version of each token exact and lets the prefix cache be cleared.
With `rollout.keep_cache`, requests are frozen for the update instead, and each version has its own prefix cache.
"""

from __future__ import annotations

import asyncio
import tempfile
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from baton.actors.rollout.engines.interface import EngineError, Request, Token
from baton.actors.rollout.engines.vllm.arguments import engine_arguments, set_variables, usage_context
from baton.actors.rollout.engines.vllm.candidates import report_candidates
from baton.actors.rollout.engines.vllm.experts import ExpertStream, VllmRecordLayout
from baton.actors.rollout.engines.vllm.lora import VllmLora
from baton.actors.rollout.engines.vllm.model import update_restores_everything
from baton.actors.weights.link import Address
from baton.config.schema import LoraConfig, ModelConfig, RolloutConfig
from baton.errors import WeightUpdateError
from baton.models.loading import compute_dtype
from baton.models.stored.model import StoredModel
from baton.support.kept_sets import MAX_KEPT
from baton.types import Metrics, Receipt

_RUN_TOKENS = 16  # handed over at a time. Handing over each token alone can take longer than sampling it.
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
        lora: LoraConfig | None = None,
    ) -> None:
        """With `lora`, an update is an adapter if vLLM can serve it. With `colocated`, it can sleep on a GPU."""
        on_gpu = device.type == "cuda"
        self._notes = set_variables(on_gpu, rollout)
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        report_candidates()
        self.ranks = rollout.tensor_parallel * rollout.pipeline_parallel
        self._scratch = tempfile.TemporaryDirectory(prefix="baton-vllm-")
        stored = StoredModel(model)
        dtype = compute_dtype(model.dtype, device)
        self._record_layout = VllmRecordLayout(stored) if record_experts else None
        float32_on_gpu = on_gpu and dtype == torch.float32
        self._lora = self._choose_lora(VllmLora(stored, lora, float32_on_gpu, rollout.engine_args)) if lora else None
        self._lora_request: Any = None  # until the first update, the base model is served
        self.takes_adapter = self._lora is not None
        self._keeps_cache = rollout.keep_cache and not self.takes_adapter  # its adapter slot cannot change under them
        arguments = engine_arguments(stored, rollout, on_gpu, max_context, Path(self._scratch.name))
        arguments["dtype"] = str(dtype).removeprefix("torch.")
        arguments["enable_return_routed_experts"] = record_experts
        arguments["enable_sleep_mode"] = colocated and on_gpu
        arguments |= self._lora.arguments() if self._lora else {}
        arguments |= rollout.engine_args
        self._discards_weights = update_restores_everything(stored, arguments)
        self.llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments), usage_context=usage_context())
        self._vocabulary = self.llm.model_config.get_vocab_size()
        self._accepting = asyncio.Event()  # cleared during an update, after a failed one, and while asleep
        self._accepting.set()
        self._asleep = False
        self._prepared: asyncio.Future[Any] | None = None
        self._streams: set[asyncio.Task[bool]] = set()
        self._request_ids: dict[Any, str] = {}  # by stream, for those that have had their first token
        self._version = 0
        self._sampled = 0
        self._prefilled = 0
        self._busy = 0.0
        self._counted_to = time.perf_counter()

    def describe(self) -> str:
        return "; ".join([f"vLLM's {self.llm.model_config.architecture}", *self._notes])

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
            goes_on = stream.cancelled() or (not stream.exception() and stream.result())
            if not goes_on:
                raise EngineError(f"vLLM ended a request early: {stream.exception()!r}") from stream.exception()

    async def connect(self, address: Address, host: str, timeout: float) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        link = {"store_host": address.host, "store_port": address.port, "host": host, "timeout": timeout}
        await self.llm.init_weight_transfer_engine(WeightTransferInitRequest(link))

    async def load_weights(self) -> list[Receipt]:
        keeps_cache = self._keeps_cache and not self._asleep
        await (self._freeze_requests() if keeps_cache else self._pause_requests())
        if self._asleep:
            await self.llm.wake_up(["weights"])
        reports = await self._receive()
        if problems := [report["problem"] for report in reports if report["problem"]]:
            raise WeightUpdateError(f"The weight update did not take in vLLM. {problems[0]}")
        if self._asleep:
            await self.llm.wake_up()
        await (self.llm.resume_generation() if keeps_cache else self._reset_cache())
        self._version = reports[0]["version"]
        self._lora_request = self._lora.request() if self._lora else None
        self._asleep = False
        self._accepting.set()
        return [Receipt(report["version"], report["checksum"]) for report in reports]

    async def sleep(self) -> None:
        if not self._asleep:
            await self._pause_requests()
            self._asleep = True
            await self.llm.sleep(level=2 if self._discards_weights else 1)  # level 1 copies them to the host

    def counters(self) -> Metrics:
        if self.llm.errored:  # calls that were under way when it died may never return
            raise EngineError("vLLM's engine process has died. Its error is in this replica's log.")
        self._count_time()
        tokens = {"sampled_tokens": self._sampled, "prefilled_tokens": self._prefilled}
        return {"busy": self._busy, "requests": len(self._streams), **tokens}

    async def close(self) -> None:
        await asyncio.to_thread(self.llm.shutdown)
        self._scratch.cleanup()

    def _choose_lora(self, lora: VllmLora) -> VllmLora | None:
        self._notes.append(str(lora))
        return None if lora.obstacle else lora

    async def _receive(self) -> list[dict[str, Any]]:
        """Each rank's report on the update."""
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        if self._lora:
            return await self.llm.collective_rpc("baton_receive_adapter", args=(self._lora.layers, self._lora.rank))
        await self.llm.start_weight_update()
        await self.llm.update_weights(WeightTransferUpdateRequest({}))
        await self.llm.finish_weight_update()
        return await self.llm.collective_rpc("baton_report")

    async def _freeze_requests(self) -> None:
        self._accepting.clear()
        await self.llm.pause_generation(mode="keep", clear_cache=False)

    async def _pause_requests(self) -> None:
        """An abort makes vLLM hand over the tokens of an unfinished run.

        Dropping them would favour short replies: a run is handed over at once if it has a stop token, and the others
        would get a second chance to sample one.
        """
        self._accepting.clear()
        for stream in self._streams - self._request_ids.keys():  # vLLM may not know of these yet
            stream.cancel()
        await self.llm.abort(list(self._request_ids.values()))
        await asyncio.gather(*self._streams, return_exceptions=True)

    async def _reset_cache(self) -> None:
        """vLLM refuses while cancelled requests still hold blocks, which they do for a moment."""
        for _ in range(_RESET_ATTEMPTS):
            if await self.llm.reset_prefix_cache():
                return
            await asyncio.sleep(0.1)
        raise WeightUpdateError("vLLM did not clear its prefix cache, so prompts would be served from old weights.")

    async def _stream_tokens(self, request: Request, sampled: list[int], queue: asyncio.Queue[Token | None]) -> bool:
        """Returns whether the request must be sent again: it was aborted, or a token of vLLM's was replaced."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        prompt = request.prompt + sampled
        experts_from = len(prompt) - 1 if sampled else request.experts_from
        top_k = min(request.top_k or self._vocabulary, self._vocabulary)
        most_kept = min(top_k, MAX_KEPT) if request.truncates and request.record_kept else 0
        settings = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=top_k if request.top_k else 0,
            max_tokens=request.max_tokens - len(sampled),
            seed=int(np.random.default_rng((*request.seed, len(sampled))).integers(2**63)),
            stop_token_ids=list(request.stop_ids),
            ignore_eos=True,
            logprobs=most_kept or request.top_logprobs,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            stream_interval=1 if request.streamed else _RUN_TOKENS,
            routed_experts_prompt_start=experts_from,
        )
        request_id = uuid.uuid4().hex
        layout = self._record_layout
        experts = ExpertStream(layout, self.llm, request_id, len(prompt) - experts_from) if layout else None
        version = self._version
        stream = asyncio.current_task()
        inputs: Any = {"prompt_token_ids": prompt} | ({"cache_salt": f"version {version}"} if self._keeps_cache else {})
        outputs = self.llm.generate(inputs, settings, request_id, lora_request=self._lora_request)
        position = len(sampled)
        finish_reason = None
        async with aclosing(outputs):
            async for output in outputs:
                if stream not in self._request_ids:
                    self._request_ids[stream] = request_id
                    self._prefilled += len(prompt) - (output.num_cached_tokens or 0)
                (run,) = output.outputs
                for offered in run.logprobs or []:
                    found = offered.among_the_listed(most_kept, (*request.seed, position, 1)) if most_kept else offered
                    top = found.top(request.top_logprobs)
                    routed = experts.take(output) if experts else None
                    kept = found.ids if most_kept else None
                    queue.put_nowait(Token(found.drawn, found.logprob, version, top, routed, kept))
                    position += 1
                    self._sampled += 1
                    if found.drawn != offered.drawn:  # vLLM's later tokens follow from its own
                        return True
                finish_reason = run.finish_reason
        return finish_reason == "abort"

    def _stream_ended(self, stream: asyncio.Task[bool], queue: asyncio.Queue[Token | None]) -> None:
        self._count_time()
        self._streams.discard(stream)
        self._request_ids.pop(stream, None)
        queue.put_nowait(None)

    def _count_time(self) -> None:
        now = time.perf_counter()
        if self._streams:
            self._busy += now - self._counted_to
        self._counted_to = now
