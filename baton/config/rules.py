"""Combinations of keys that cannot work, as far as the config alone tells."""

from collections.abc import Iterator

from baton.config.schema import ComposerConfig, Config, LoraConfig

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
    if "://" in config.output_dir:
        yield "output_dir: this must be a folder on the first node. Only checkpoint.dir can be a URL."
    for name in config.env:
        if not name or "=" in name or "\0" in name + config.env[name]:
            yield f"env: {name!r} cannot be set as an environment variable."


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
    if config.lora.rank is None and config.lora != LoraConfig():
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
