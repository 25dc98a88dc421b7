"""Runs inside each vLLM worker. Hands vLLM's models their tensors in the forms that they can load."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import meta

from baton.config.schema import ModelConfig
from baton.models.stored.model import StoredModel

_GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


class LanguageModelLoader(DefaultModelLoader):
    """Makes the first load of a checkpoint that has a tower or is quantised."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        source = ModelConfig(
            name=model_config.model, revision=model_config.revision, trust_remote_code=model_config.trust_remote_code
        )
        return ((name, read()) for name, read in StoredModel(source).language_tensors().items())


def for_reloading(weights: Iterable[tuple[str, Tensor]], model_type: str) -> Iterator[tuple[str, Tensor]]:
    """An update reaches only what goes through a parameter's weight loader. gpt-oss's experts do so one at a time."""
    for name, tensor in weights:
        block, _, kind = name.rpartition(".")
        if model_type == "gpt_oss" and kind in _GPT_OSS_EXPERTS:
            yield from ((f"{block}.{i}.{_GPT_OSS_EXPERTS[kind]}", expert) for i, expert in enumerate(tensor))
        else:
            yield name, tensor


def register() -> None:
    register_model_loader("baton")(LanguageModelLoader)
    # gpt-oss copies its sinks straight into their parameter, so that must stay in place during an update.
    meta.SKIP_TENSORS.add("sinks")
    meta.SKIP_LOAD_TENSORS.add("sinks")
