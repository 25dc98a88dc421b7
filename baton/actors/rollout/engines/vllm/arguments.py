"""What vLLM is started with: its engine arguments and its environment variables."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from baton.actors.rollout.engines.vllm.model import caches_prefixes_on_cpus, model_arguments
from baton.actors.weights.cuda import ALLOCATOR_VARIABLES, without_expandable_segments
from baton.config.schema import RolloutConfig
from baton.models.stored.model import StoredModel
from baton.support.kept_sets import MAX_KEPT

_CPU_VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}


def set_variables(on_gpu: bool, rollout: RolloutConfig) -> list[str]:
    """For the processes that vLLM is about to start. Returns what the user should be told."""
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **({} if on_gpu else _CPU_VARIABLES)}
    os.environ |= {name: value for name, value in variables.items() if name not in os.environ}
    if not on_gpu or rollout.tensor_parallel == 1:  # sleep mode turns expandable segments off for its own memory
        return []
    given = {name: os.environ[name] for name in ALLOCATOR_VARIABLES if name in os.environ}
    plain = {name: without_expandable_segments(settings) for name, settings in given.items()}
    os.environ |= plain
    return [] if plain == given else ["expandable_segments off, as tensor ranks share memory through CUDA IPC"]


def engine_arguments(
    stored: StoredModel, rollout: RolloutConfig, on_gpu: bool, max_context: int, scratch: Path
) -> dict[str, Any]:
    """Those that any run has, before `rollout.engine_args`. `scratch` lasts as long as the engine."""
    from vllm.config import WeightTransferConfig

    ranks = rollout.tensor_parallel * rollout.pipeline_parallel
    arguments = model_arguments(stored, scratch) | {
        "model": stored.source.name,
        "trust_remote_code": stored.source.trust_remote_code,
        "max_model_len": max_context,
        "max_num_seqs": _max_sequences(rollout, ranks),
        "tensor_parallel_size": rollout.tensor_parallel,
        "pipeline_parallel_size": rollout.pipeline_parallel,
        "distributed_executor_backend": "mp" if ranks > 1 else "uni",
        "logprobs_mode": "processed_logprobs",  # at the sampling temperature, and after top-k and top-p
        "max_logprobs": MAX_KEPT,
        "generation_config": "vllm",  # none of the model's own sampling defaults
        "skip_tokenizer_init": True,
        "worker_extension_cls": "baton.actors.rollout.engines.vllm.worker.Extension",
        "weight_transfer_config": WeightTransferConfig(backend="baton"),
        "disable_log_stats": True,
        "enable_prefix_caching": True,
    }
    if not on_gpu:  # there, a seeded request whose prompt is prefilled in chunks crashes vLLM
        arguments |= {
            "enforce_eager": True,
            "enable_chunked_prefill": False,
            "enable_prefix_caching": caches_prefixes_on_cpus(stored),
            "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},  # its kernel gets some models wrong
            "max_num_batched_tokens": max(max_context, 2048),
        }
    return arguments


def usage_context() -> Any:
    """vLLM sizes its batches for the card only if it is told how it is used. This use is the one for throughput."""
    from vllm.usage.usage_lib import UsageContext

    return UsageContext.LLM_CLASS


def _max_sequences(rollout: RolloutConfig, ranks: int) -> int:
    """vLLM's limit for this card, unless the replica runs fewer episodes. A larger one would only cost memory."""
    from vllm import AsyncEngineArgs

    _, by_use = AsyncEngineArgs.get_batch_defaults(ranks)
    sequences = min(by_use[usage_context()], rollout.max_concurrent_episodes)
    return min(sequences, rollout.engine_args.get("max_num_batched_tokens") or sequences)  # each takes a token a pass
