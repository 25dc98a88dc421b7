"""What one device of a rollout replica holds, and what a reward model does."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
import transformers

from baton.actors.rollout.engines.decoding.batched import PREFILL_TOKENS
from baton.actors.rollout.engines.vllm.model import update_restores_everything
from baton.actors.weights.buckets import BUCKET_BYTES
from baton.config.schema import Config
from baton.controller.cluster.memory.settings import GIB
from baton.controller.cluster.memory.sizes import Block, measure
from baton.models.stored.model import StoredModel
from baton.rewards.model import RewardModel

_PREFILL_TOKENS = {"vllm": 16384, "torch": PREFILL_TOKENS}  # in one pass
_LOGIT_BYTES = 16  # the sampler holds about four float32 copies
_CUDA_GRAPHS = GIB
_CLASSIFIER_VALUES = 24  # hidden sizes a token that one layer has alive at once


class EngineMemory:
    """Estimates for one device, in bytes. Tensor and pipeline ranks are taken to split the model evenly."""

    def __init__(self, config: Config, engine: str, dtype: torch.dtype) -> None:
        self._model = measure(config.model, dtype)
        self._adapters = measure(config.model, dtype, config.lora).trained if config.lora.rank else 0
        self._source = config.model
        self._rollout = config.rollout
        self._is_vllm = engine == "vllm"
        self._prefill_tokens = config.rollout.engine_args.get("max_num_batched_tokens") or _PREFILL_TOKENS[engine]
        self._ranks = config.rollout.tensor_parallel * config.rollout.pipeline_parallel
        self._cached = [self._as_cached(layer) for layer in self._model.layers]

    def weights(self) -> float:
        return (self._model.parameters + self._adapters) * self._model.value_bytes / self._ranks

    def asleep_on_host(self) -> float:
        return self.weights() if self._is_vllm and not self._discards_weights else 0

    def working(self) -> float:
        """One pass's activations and logits, and the CUDA graphs."""
        model = self._model
        widest = max((layer.largest_saved for layer in model.layers), default=0)
        per_token = 3 * widest / self._rollout.tensor_parallel + 4 * model.hidden * model.value_bytes
        logits = self._rollout.max_concurrent_episodes * model.vocabulary * _LOGIT_BYTES
        return self._prefill_tokens * per_token + logits + _CUDA_GRAPHS

    def sync(self) -> float:
        """The most that either end of a weight update holds: buckets, their clones, and a layer that is being reloaded.

        A tensor that is larger than a bucket, such as an embedding, travels whole. LoRA is counted as a full update,
        which is what an engine gets if it cannot take the adapter alone.
        """
        model = self._model
        largest = max(2 * BUCKET_BYTES, max(model.tensors) * model.value_bytes)
        layer = max((layer.parameters for layer in model.layers), default=0) * model.value_bytes
        return largest + (2 * BUCKET_BYTES + 2 * max(layer, largest) if self._is_vllm else largest)

    def cache(self, tokens: int) -> float:
        """For one sequence."""
        total = sum(layer.state + layer.cache * min(tokens, layer.window or tokens) for layer in self._cached)
        return total / self._rollout.pipeline_parallel / self._cache_splits()

    @cached_property
    def _discards_weights(self) -> bool:
        return not self._adapters and update_restores_everything(StoredModel(self._source), self._rollout.engine_args)

    def _as_cached(self, layer: Block) -> Block:
        """The built-in engine caches all that attention is given. vLLM keeps latent attention's keys compressed."""
        config = self._model.config
        if not self._is_vllm:
            return replace(layer, window=None)
        if layer.cache and getattr(config, "kv_lora_rank", None):
            return replace(layer, cache=(config.kv_lora_rank + config.qk_rope_head_dim) * self._model.value_bytes)
        return replace(layer, window=layer.window and layer.window + self._prefill_tokens)

    def _cache_splits(self) -> int:
        """Tensor ranks beyond the number of key heads hold copies."""
        config = self._model.config
        heads = 1 if getattr(config, "kv_lora_rank", None) else vars(config).get("num_key_value_heads")
        return min(self._rollout.tensor_parallel, heads or self._rollout.tensor_parallel)


def reward_model_bytes(args: dict[str, Any], auto_dtype: torch.dtype) -> float:
    """Its weights, and a batch's pass."""
    return _reward_model_bytes(tuple(args.items()), auto_dtype)


@cache
def _reward_model_bytes(args: tuple[tuple[str, Any], ...], auto_dtype: torch.dtype) -> float:
    settings = RewardModel(**dict(args))
    config = transformers.AutoConfig.from_pretrained(settings.model, **settings.hub_options)
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(
            config, trust_remote_code=settings.trust_remote_code
        )
    dtype = auto_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    activations = settings.batch_tokens * _CLASSIFIER_VALUES * model.get_input_embeddings().weight.shape[1]
    return (model.num_parameters() + activations) * dtype.itemsize
