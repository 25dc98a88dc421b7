"""Runs inside each vLLM worker. Registers Baton's link as a backend of vLLM's weight-transfer API."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.platforms import current_platform
from vllm.utils.nccl import unpinned_nccl_env

from baton.actors.rollout.engines.vllm import loading
from baton.actors.rollout.engines.vllm.adapter_slot import receive_adapter
from baton.actors.weights.buckets import Checksum, NamedWeight
from baton.actors.weights.link import Address, Link, join_store
from baton.errors import WeightUpdateError


@dataclass
class _LinkInfo:
    store_host: str
    store_port: int
    host: str
    timeout: float


@dataclass
class _UpdateInfo:
    """Nothing: the link carries its own headers."""


class LinkTransfer(WeightTransferEngine):
    """A failure is put in `report` and not raised, because vLLM would take it for a crash and lose the reason."""

    init_info_cls = _LinkInfo
    update_info_cls = _UpdateInfo

    def init_transfer_engine(self, info: _LinkInfo) -> None:
        store = join_store(Address(info.store_host, info.store_port), info.timeout)
        device = torch.device(self.device)
        with unpinned_nccl_env():  # VLLM_BATCH_INVARIANT sets NCCL variables that the trainer lacks, which would hang
            self.link = Link(store, dist.get_rank() + 1, dist.get_world_size() + 1, info.host, device, info.timeout)

    def start_weight_update(self) -> None:
        # vLLM fuses, shards and repacks what it loads, so the result cannot be compared with what was sent. A NaN in
        # each parameter shows instead whether the update reached the tensors that the kernels read.
        self._marked = {
            f"{prefix}.{name}": parameter.data[(0,) * parameter.ndim].fill_(torch.nan)
            for prefix, layer in self.model.named_modules()
            for name, parameter in layer.named_parameters(recurse=False)
            if parameter.numel() and not layerwise.is_deferred_attention_layer(layer)
        }
        self.report: dict[str, Any] = {"version": -1, "checksum": "", "problem": None}
        layerwise.initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(_UpdateInfo())

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        checksum = Checksum()

        def load(bucket: list[NamedWeight]) -> None:
            for names, tensor in bucket:
                checksum.add(names, tensor)
            # A tied tensor goes in under each name, since on the last pipeline stage the head is a tensor of its own.
            weights = ((name, tensor) for names, tensor in bucket for name in names)
            self.model.load_weights(loading.for_reloading(weights, self.model_config.hf_config.model_type))
            _copy_waiting_tensors(self.model, bucket[0][1].untyped_storage())

        try:
            self.report |= vars(checksum.receipt(self.link.receive(load)))
        except WeightUpdateError as error:
            self.report["problem"] = str(error)

    def finish_weight_update(self) -> None:
        missing = [name for name, layer in self.model.named_modules() if _partly_loaded(layer)]
        layerwise.finalize_layerwise_reload(self.model, self.model_config)
        missing += [name for name, mark in self._marked.items() if mark.isnan()]
        if current_platform.is_cpu():  # vLLM packs experts for its CPU kernel at the first load only
            for layer in self.model.modules():
                if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                    kernel.fused_experts.process_weights_after_loading(layer)
        if missing and not self.report["problem"]:
            self.report["problem"] = f"Rank {dist.get_rank()} did not get all of {', '.join(missing[:5])}."

    def shutdown(self) -> None:
        if hasattr(self, "link"):
            self.link.close()


def _copy_waiting_tensors(model: torch.nn.Module, bucket: torch.UntypedStorage) -> None:
    """vLLM holds on to a tensor until its whole layer has come, and the bucket is about to be overwritten."""

    def outside_bucket(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.untyped_storage().data_ptr() == bucket.data_ptr() else tensor

    for layer in model.modules():
        for _, call in layerwise.get_layerwise_info(layer).loaded_weights:
            call.arguments = tree_map_only(torch.Tensor, outside_bucket, call.arguments)


def _partly_loaded(layer: torch.nn.Module) -> bool:
    """Such as a fused projection with one of its parts. An embedding is padded, so it never looks complete."""
    if isinstance(layer, VocabParallelEmbedding) or layerwise.is_deferred_attention_layer(layer):
        return False
    info = layerwise.get_layerwise_info(layer)
    return info.can_load() and 0 < info.load_numel < info.load_numel_total - _constants(layer, info)


def _constants(layer: torch.nn.Module, info: Any) -> int:
    """How many of the values that vLLM waits for are in no checkpoint, such as the scale in Gemma 4's router."""
    names = info.kernel_non_persistent_buffers - meta.SKIP_LOAD_TENSORS
    return sum(buffer.numel() for name, buffer in layer.named_buffers(recurse=False) if name in names)


class Extension:
    """vLLM mixes this into its worker class."""

    model_runner: Any
    weight_transfer_engine: LinkTransfer

    def baton_prepare(self) -> None:
        """In eager mode on CPUs, vLLM never allocates the buffers that a later pipeline stage receives into."""
        from vllm.distributed import get_pp_group

        runner = self.model_runner
        if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
            )

    def baton_receive_adapter(self, layers: list[str], rank: int) -> dict[str, Any]:
        """Returns a report like LinkTransfer's. vLLM's weight-transfer calls would drop the adapter as they finish."""
        transfer = self.weight_transfer_engine
        try:
            return vars(receive_adapter(transfer.model, transfer.link, layers, rank)) | {"problem": None}
        except WeightUpdateError as error:
            return {"problem": str(error)}

    def baton_report(self) -> dict[str, Any]:
        return self.weight_transfer_engine.report


def _plain_linear(prepare: Callable[..., None], layer: Any, remove_weight: bool) -> None:
    if layer.weight.ndim == 2:
        layer.cpu_linear = torch.nn.functional.linear
    else:  # a convolution, which its kernel needs packed, and which is packed again after each update
        prepare(layer, remove_weight)


loading.register()
WeightTransferEngineFactory.register_engine("baton", LinkTransfer)
if current_platform.is_cpu():
    # The CPU kernels keep a repacked copy of each weight where no update reaches it.
    layer_utils.dispatch_cpu_unquantized_gemm = partial(_plain_linear, layer_utils.dispatch_cpu_unquantized_gemm)
