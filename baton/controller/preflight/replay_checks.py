"""Refusing routing replay for a model or an engine with which it could not be right."""

from __future__ import annotations

from collections.abc import Iterator

from baton.config.schema import Config
from baton.controller.cluster.placement import Placement
from baton.controller.preflight.model_checks import skeleton
from baton.errors import ConfigError
from baton.models.chat import ChatFormat
from baton.models.experts import why_not_replayable

_KEY = "algorithm.replay_routing"
_CONTEXT_PARALLEL = ("decode_context_parallel_size", "prefill_context_parallel_size")


def check_model(config: Config, chat: ChatFormat) -> None:
    if config.algorithm.replay_routing and (reason := why_not_replayable(skeleton(config.model, chat))):
        raise ConfigError(f"{_KEY}: {config.model.name} cannot be replayed, because {reason}. Set it to false.")


def check_engine(config: Config, placement: Placement) -> None:
    if not (config.algorithm.replay_routing and placement.engine == "vllm" and placement.rollout):
        return
    obstacles = _vllm_obstacles(config, on_gpu=bool(placement.rollout[0].gpus))
    problems = [f"{_KEY}: vLLM cannot record its experts {obstacle}" for obstacle in obstacles]
    if problems:
        raise ConfigError(*problems)


def _vllm_obstacles(config: Config, on_gpu: bool) -> Iterator[str]:
    arguments = config.rollout.engine_args
    if not on_gpu:
        yield "on CPUs. Set rollout.engine: torch."
    if config.rollout.pipeline_parallel > 1:
        yield "across pipeline stages. Set rollout.pipeline_parallel: 1, and use rollout.tensor_parallel."
    for name in ("enable_prefix_caching", "enable_return_routed_experts"):
        if not arguments.get(name, True):
            yield f"with rollout.engine_args.{name} off. Remove that."
    for name in _CONTEXT_PARALLEL:
        if arguments.get(name, 1) != 1:
            yield f"with rollout.engine_args.{name}. Remove that."
