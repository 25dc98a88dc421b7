"""What would make a run fit. Each change is planned in full, and is named only if that plan has no problem."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from baton.config.schema import Config
from baton.controller.cluster.memory.hardware import Hardware
from baton.controller.cluster.memory.lengths import Lengths
from baton.controller.cluster.memory.planning import CACHE, MICROBATCH, SHARE, plan_memory
from baton.controller.cluster.memory.settings import Settings, as_overrides, with_settings
from baton.controller.cluster.placement import Placement, on_enough_nodes, plan
from baton.errors import ConfigError

_FACTORS = 2, 4, 8, 16, 32
_SHORTEST_REPLY = 128
_LORA_RANK = 32


def what_would_fit(
    config: Config, placement: Placement, hardware: Hardware, lengths: Lengths, is_valid: Callable[[Config], bool]
) -> str:
    """`is_valid` says whether the model can run with a config at all."""
    base = with_settings(config, {"rollout.engine": placement.engine})

    def described_if_it_fits(changes: Settings) -> str | None:
        changed = with_settings(base, changes)
        shortened = lengths.at_most(changes.get("model.max_context", max(lengths.sampled, lengths.trained)))
        for placed in _placements(changed, placement):
            memory = plan_memory(changed, placed, hardware, shortened)
            if not memory.problems and is_valid(changed):
                costs = [f"on {_gpus(placed)} GPUs"] if _gpus(placed) > _gpus(placement) else []
                costs += ["with offloading, which is slow"] if memory.settings.get("train.offload") else []
                return as_overrides(changes) + (f"  # {', '.join(costs)}" if costs else "")
        return None

    fixes: dict[str, Settings] = {}  # by the line that describes each
    for ladder in _ladders(base, placement, lengths):
        for changes in ladder:
            if any(milder.items() <= changes.items() for milder in fixes.values()):
                break
            if line := described_if_it_fits(changes):
                fixes[line] = changes
                break
    if fixes:
        return "\n  ".join(["Any one of these lines would make it fit:", *fixes])
    for factor in _FACTORS:
        larger = replace(hardware, card=factor * hardware.card, host=factor * hardware.host)
        if not plan_memory(config, placement, larger, lengths).problems:
            return f"No single change makes it fit. It would on machines with {factor} times the memory."
    return "No single change makes it fit. Choose a smaller model."


def _placements(config: Config, former: Placement) -> Iterator[Placement]:
    """On the nodes that the run had, and then on as many as it takes."""
    nodes = list(dict.fromkeys(bundle.node for bundle in former.bundles))
    with suppress(ConfigError):
        yield plan(config, nodes, bool(former.train))
    with suppress(ConfigError):
        yield on_enough_nodes(config, bool(former.train))


def _ladders(config: Config, placement: Placement, lengths: Lengths) -> Iterator[list[Settings]]:
    """Each is one kind of change, from the mildest to the strongest."""
    train, rollout = config.train, config.rollout
    given = {
        MICROBATCH: train.max_tokens_per_microbatch,
        "train.activation_checkpointing": train.activation_checkpointing,
        "train.offload": train.offload,
        "train.shard_size": train.shard_size,
        SHARE: rollout.engine_args.get("gpu_memory_utilization"),
        CACHE: rollout.engine_args.get("cache_gb"),
    }
    unset: Settings = {key: None for key, value in given.items() if value is not None}
    if unset:
        yield [*({key: None} for key in unset), unset]
    if placement.train and train.backend == "composer":
        yield [{"train.composer.fsdp": {}}, {"train.backend": "torch"}]
    if placement.train:
        yield [{"train.context_parallel": train.context_parallel * factor} for factor in _FACTORS]
        yield [{"train.replicas": train.replicas * factor} for factor in _FACTORS]
        yield [{"train.replicas": train.replicas * n, "train.context_parallel": n} for n in _FACTORS]
    if placement.train and not config.lora.rank:
        yield [{"lora.rank": _LORA_RANK}]
    if placement.colocated:
        yield [{"cluster.colocate": False}]
    sharding = [{"rollout.tensor_parallel": rollout.tensor_parallel * factor} for factor in _FACTORS[:3]]
    if placement.rollout and placement.engine == "vllm":
        yield sharding
        yield [split | {"train.replicas": train.replicas * n} for n in _FACTORS for split in sharding]
    longest = max(lengths.sampled, lengths.trained)
    contexts = [2**power for power in reversed(range((longest - 1).bit_length()))]
    yield [{"model.max_context": context} for context in contexts if context >= lengths.row + _SHORTEST_REPLY]


def _gpus(placement: Placement) -> int:
    return sum(bundle.gpus for bundle in placement.bundles)
