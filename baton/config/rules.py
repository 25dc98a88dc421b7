"""Combinations of keys that cannot work, as far as the config alone tells."""

import re
from collections.abc import Iterator

from baton.config.schema import ComposerConfig, Config, LoraConfig, RolloutConfig

_COMPARING = ("group_normalized", "group_centered", "leave_one_out")


def broken_rules(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if not config.rewards and rollout.environment is None and rollout.agent is None:
        yield "rewards: nothing would score an episode. Add a reward, such as [{fn: gsm8k}], or an environment."
    yield from _broken_by_algorithm(config)
    if rollout.agent is not None and (rollout.tools or rollout.environment is not None):
        yield "rollout.agent plays the whole episode, so it cannot go with rollout.tools or rollout.environment."
    if rollout.environment == {}:
        yield "rollout.environment: the mapping is empty. Name at least one environment, or set it to null."
    if rollout.tools and rollout.max_turns == 1:
        yield "rollout.max_turns: with 1 turn the model never sees the result of rollout.tools. Use 2 or more."
    if rollout.engine == "torch":
        yield from needs_vllm(config)
    if config.cluster.colocate and config.algorithm.max_staleness:
        yield (
            "cluster.colocate makes the two sides take turns, so it cannot be combined with algorithm.max_staleness. "
            "Set max_staleness: 0 or colocate: false."
        )
    if config.train.backend != "composer" and config.train.composer != ComposerConfig():
        yield "train.composer: these settings would be ignored. Set train.backend: composer."
    if (config.train.composer.fsdp or {}).keys() & {"activation_checkpointing", "activation_cpu_offload"}:
        yield "train.composer.fsdp: Composer's wrappers would rename the weights. Use train.activation_checkpointing."
    yield from _remote_paths(config)
    yield from _broken_by_environment_kind(rollout)
    if not all(mark.strip() for mark in config.model.thinking_marks or []):
        yield "model.thinking_marks: a mark cannot be empty. Give two, such as [<reasoning>, </reasoning>]."
    for name in config.env:
        if not name or "=" in name or "\0" in name + config.env[name]:
            yield f"env: {name!r} cannot be set as an environment variable."


def _remote_paths(config: Config) -> Iterator[str]:
    """To the operating system, `dbfs:/x` is a relative path through a folder called `dbfs:`."""
    local = {"output_dir": config.output_dir, "model.name": config.model.name}
    local |= {"data.train": config.data.train, "data.eval": config.data.eval or ""}
    urls = {"checkpoint.dir": config.checkpoint.dir or "", "checkpoint.export_dir": config.checkpoint.export_dir or ""}
    for key, path in (local | urls).items():
        found = re.match(r"([A-Za-z][\w+.-]+):(/+)(.*)", path)
        is_url = "://" in path
        if (is_url and key in urls) or not (found or is_url):
            continue
        if found and found[1].lower() == "dbfs":
            mounted = f"/{found[3]}" if found[3].startswith("Volumes/") else f"/dbfs/{found[3]}"
            yield f"{key}: give the path at which Databricks mounts this: {mounted}"
        elif found and key in urls:
            yield f"{key}: this looks like a URL that has lost a slash. Start it with {found[1]}://."
        elif key == "output_dir":
            yield f"{key}: this must be a folder on the first node. Only checkpoint.dir and export_dir can be URLs."
        else:
            yield f"{key}: a URL cannot be read. Give a hub name, or copy the files to a local path and give that."


def _broken_by_environment_kind(rollout: RolloutConfig) -> Iterator[str]:
    if rollout.environment_kind is not None and rollout.environment is None:
        yield "rollout.environment_kind: this would be ignored. Set rollout.environment."
    elif isinstance(rollout.environment_kind, dict):
        names = rollout.environment if isinstance(rollout.environment, dict) else {}
        for name in rollout.environment_kind.keys() - names.keys():
            yield f"rollout.environment_kind.{name}: rollout.environment has no environment of that name."


def _broken_by_algorithm(config: Config) -> Iterator[str]:
    algorithm, size = config.algorithm.resolved(), config.rollout.generations_per_prompt
    if size < 2 and (algorithm.advantage in _COMPARING or algorithm.refills):
        yield "rollout.generations_per_prompt: a group of one has no baseline, so nothing is learned. Use 2 or more."
    if algorithm.minibatches > (count := size * config.train.prompts_per_step):
        yield f"algorithm.minibatches: a batch has only {count} episodes. Use at most that many."
    if algorithm.kl_target and not algorithm.kl_coef:
        yield "algorithm.kl_target: it adapts kl_coef, which is 0. Set algorithm.kl_coef to a starting value."
    if algorithm.kl_coef and (algorithm.kl_estimator, algorithm.kl_in) == ("k1", "loss"):
        yield (
            "algorithm.kl_estimator: in the loss, k1's gradient is zero on average, so it would hold nothing back. "
            "Use k2 or k3, or set algorithm.kl_in: reward."
        )
    if algorithm.max_step_kl and algorithm.minibatches * algorithm.epochs == 1:
        yield "algorithm.max_step_kl: a step has only one update. Raise algorithm.minibatches or algorithm.epochs."
    if config.lora.rank is None and not config.lora.adapter and config.lora != LoraConfig():
        yield "lora: these settings would be ignored. Set lora.rank, such as 16."


def needs_vllm(config: Config) -> Iterator[str]:
    """What the built-in engine cannot do."""
    for name in ("tensor_parallel", "pipeline_parallel"):
        if getattr(config.rollout, name) > 1:
            yield f"rollout.{name} needs vLLM's async engine. Set rollout.engine: vllm, or rollout.{name}: 1."
    for name, value in config.rollout.engine_args.items():
        if name != "cache_gb":
            yield f"rollout.engine_args.{name}: the built-in engine takes only cache_gb. Set rollout.engine: vllm."
        elif not isinstance(value, int | float) or value <= 0:
            yield f"rollout.engine_args.cache_gb: expected a positive number, got {value!r}."
