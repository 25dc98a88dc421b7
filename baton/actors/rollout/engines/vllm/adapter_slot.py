"""Runs inside each vLLM worker. Takes a LoRA adapter from the link into vLLM's own adapter slot, with no files."""

from __future__ import annotations

from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.model_executor.models.utils import is_pp_missing_parameter

from baton.actors.rollout.engines.vllm.lora import ADAPTER_ID
from baton.actors.weights.adapters import factor_names
from baton.actors.weights.buckets import Checksum, NamedWeight
from baton.actors.weights.link import Link
from baton.errors import WeightUpdateError
from baton.models.pretrained import some_of
from baton.types import Receipt


def receive_adapter(model: Any, link: Link, layers: list[str], rank: int) -> Receipt:
    """Every rank receives the whole adapter, and vLLM keeps the part that belongs to its shard and its stage."""
    factors: dict[str, torch.Tensor] = {}
    checksum = Checksum()

    def keep(bucket: list[NamedWeight]) -> None:
        for (name,), tensor in bucket:
            factors[name] = tensor.to("cpu", copy=True)
            checksum.add([name], factors[name])

    version = link.receive(keep)
    expected = {name for layer in layers for name in factor_names(layer)}
    if different := expected ^ factors.keys():
        raise WeightUpdateError(f"Version {version} of the adapter differs from lora.targets in {some_of(different)}.")
    try:
        _activate(model, factors, rank)
    except Exception as error:  # vLLM and torch each raise their own types
        raise WeightUpdateError(f"The engine could not load version {version} of the adapter: {error}") from error
    return checksum.receipt(version)


def _activate(model: Any, factors: dict[str, torch.Tensor], rank: int) -> None:
    manager = model.lora_manager
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    adapter = LoRAModel.from_lora_tensors(
        ADAPTER_ID,
        factors,
        PEFTHelper(r=rank, lora_alpha=rank, target_modules=[]),  # a scale of 1, since B arrives scaled
        device="cpu",
        dtype=manager.lora_config.lora_dtype,
        weights_mapper=mapper.get_rename_mapper() if mapper else None,
    )
    manager.remove_all_adapters()
    manager.add_adapter(adapter)  # this renames the parts of a fused layer after that layer
    unplaced = {name for name in adapter.loras if name not in manager.modules}
    if ignored := {name for name in unplaced if not is_pp_missing_parameter(name, model)}:
        raise KeyError(f"vLLM has no adapter slot for {some_of(ignored)}")
    manager.activate_adapter(ADAPTER_ID)
