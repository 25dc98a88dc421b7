"""Refusing routing replay for a model or an engine with which it could not be right."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch

from baton.actors.rollout.engines.vllm.model import caches_prefixes_on_cpus
from baton.config.schema import Config
from baton.controller.cluster.placement import Placement
from baton.controller.preflight.model_checks import skeleton
from baton.errors import ConfigError, one_line
from baton.models.experts import ExpertLayers, expert_blocks
from baton.models.stored.model import StoredModel

_KEY = "algorithm.replay_routing"
_TRIAL_TOKENS = 32
_CONTEXT_PARALLEL = ("decode_context_parallel_size", "prefill_context_parallel_size")


def check_model(config: Config) -> None:
    if config.algorithm.replay_routing and (reason := why_not_replayable(skeleton(config.model))):
        raise ConfigError(f"{_KEY}: {config.model.name} cannot be replayed: {reason}. Set it to false.")


def why_not_replayable(model: Any) -> str | None:
    """`model` may be on the meta device."""
    if not expert_blocks(model):
        return "it has no experts, or none in transformers' common form"
    try:
        return _try_replay(model)
    except Exception as error:  # an unsuited model can fail anywhere in its own code
        return f"a trial on a few of its layers failed ({one_line(error)})"


def _try_replay(full_size: Any) -> str | None:
    """Replays random experts in a miniature, most of which its routers would not choose."""
    from baton.models.miniature import VOCABULARY, miniature  # slow to import, and most runs do not replay

    model = miniature(full_size)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(VOCABULARY, (1, _TRIAL_TOKENS), generator=generator)
    layers = ExpertLayers(model)
    free = layers.begin_pass()
    model(ids, use_cache=False)
    tokens, depth, k = free.used().shape
    given = torch.rand(tokens, depth, layers.experts, generator=generator).argsort()[..., :k]

    weights: list[torch.Tensor] = []
    for block in expert_blocks(model):
        block.experts.register_forward_pre_hook(lambda _, inputs: weights.append(inputs[2]))
    replay = layers.begin_pass(given)
    model(ids, use_cache=False)
    if not torch.equal(replay.used(), given):
        return "its experts are not the ones that its routers' topk returns"
    if not all(weight.isfinite().all() and weight.all() for weight in weights):
        return "its routers give no weight to an expert outside the groups that they prefer"
    return None


def check_engine(config: Config, placement: Placement) -> None:
    if not (config.algorithm.replay_routing and placement.engine == "vllm" and placement.rollout):
        return
    obstacles = _vllm_obstacles(config, on_gpu=bool(placement.rollout[0].gpus))
    problems = [f"{_KEY}: vLLM cannot record its experts {obstacle}" for obstacle in obstacles]
    if problems:
        raise ConfigError(*problems)


def _vllm_obstacles(config: Config, on_gpu: bool) -> Iterator[str]:
    arguments = config.rollout.engine_args
    if not on_gpu and not _has_triton():
        yield "on CPUs without Triton's CPU backend. Set rollout.engine: torch."
    if not on_gpu and not caches_prefixes_on_cpus(StoredModel(config.model)):
        yield "on CPUs for this model, which has no prefix cache there. Set rollout.engine: torch."
    if (os.environ | config.env).get("VLLM_USE_V2_MODEL_RUNNER") == "0":
        yield "with VLLM_USE_V2_MODEL_RUNNER=0. Unset that."
    if config.rollout.pipeline_parallel > 1:
        yield "across pipeline stages. Set rollout.pipeline_parallel: 1, and use rollout.tensor_parallel."
    for name in ("enable_prefix_caching", "enable_return_routed_experts"):
        if not arguments.get(name, True):
            yield f"with rollout.engine_args.{name} off. Remove that."
    for name in _CONTEXT_PARALLEL:
        if arguments.get(name, 1) != 1:
            yield f"with rollout.engine_args.{name}. Remove that."


def _has_triton() -> bool:
    """vLLM records experts only in its V2 model runner, whose kernels are Triton's."""
    from vllm.triton_utils import HAS_TRITON

    return HAS_TRITON
