"""Combinations of keys that cannot work, as far as the config alone tells."""

import re
from collections.abc import Iterator
from dataclasses import replace

from baton.config.algorithm import COMPARING, AlgorithmConfig
from baton.config.data import SamplerConfig, eval_key
from baton.config.mcp import broken_by_servers
from baton.config.schema import ComposerConfig, Config, FrozenModelConfig, LoraConfig, RolloutConfig, TrainConfig
from baton.config.tasks import broken_by_names, broken_by_tasks, in_task, is_about_own_key

_ABOUT_SAMPLES = ("advantage", "whiten", "refills", "overlong_share", "max_staleness", "teacher_coef", "replay_routing")


def broken_rules(config: Config) -> Iterator[str]:
    """Each task must work as a run of its own would. What is wrong with the keys that they share is said once."""
    problems = list(broken_by_tasks(config)) if config.tasks else []
    for name, view in config.by_task().items():
        for problem in _broken_in_one_task(view):
            problems.append(in_task(name, problem) if is_about_own_key(problem) else problem)
    yield from dict.fromkeys(problems)
    yield from _broken_by_best_checkpoint(config)


def _broken_in_one_task(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if needs_rewards(config) and not _may_score(config):
        yield "rewards: nothing would score an episode. Add a reward, such as [{fn: gsm8k}], or an environment."
    yield from _broken_by_algorithm(config)
    yield from _broken_by_other_models(config)
    yield from _broken_by_supervised(config)
    if rollout.agent is not None and (rollout.tools or rollout.environment is not None):
        yield "rollout.agent plays the whole episode, so it cannot go with rollout.tools or rollout.environment."
    if rollout.environment == {}:
        yield "rollout.environment: the mapping is empty. Name at least one environment, or set it to null."
    if rollout.tools and rollout.max_turns == 1:
        yield "rollout.max_turns: with 1 turn the model never sees the result of rollout.tools. Use 2 or more."
    if rollout.mcp_servers and rollout.max_turns == 1:
        yield "rollout.max_turns: with 1 turn the model never sees a result from rollout.mcp_servers. Use 2 or more."
    if rollout.mcp_servers and rollout.agent is not None:
        yield "rollout.agent plays the whole episode, so it cannot go with rollout.mcp_servers. Connect in the agent."
    yield from broken_by_servers(rollout.mcp_servers)
    for key, strings in (("rollout.stop", rollout.stop), ("eval.stop", config.eval.stop or [])):
        if "" in strings:
            yield f"{key}: an empty string would end every reply at its first token. For no stop strings, write []."
    if rollout.engine == "torch":
        yield from needs_vllm(config)
    if config.cluster.colocate and config.algorithm.max_staleness:
        yield (
            "cluster.colocate makes the two sides take turns, so it cannot be combined with algorithm.max_staleness. "
            "Set max_staleness: 0 or colocate: false."
        )
    if rollout.keep_cache and not config.algorithm.max_staleness:
        yield "rollout.keep_cache: no reply is in flight during an on-policy update. Set algorithm.max_staleness too."
    if config.train.backend != "composer" and config.train.composer != ComposerConfig():
        yield "train.composer: these settings would be ignored. Set train.backend: composer."
    if (config.train.composer.fsdp or {}).keys() & {"activation_checkpointing", "activation_cpu_offload"}:
        yield "train.composer.fsdp: Composer's wrappers would rename the weights. Use train.activation_checkpointing."
    yield from _broken_by_mesh(config.train)
    yield from _remote_paths(config)
    yield from _broken_by_data(config)
    if config.health.max_rollbacks and config.checkpoint.every is None and config.train.step is None:
        yield "health.max_rollbacks: checkpoint.every is null, so a rollback would lose the whole run. Set it."
    yield from _broken_by_environment_kind(rollout)
    if not all(mark.strip() for mark in config.model.thinking_marks or []):
        yield "model.thinking_marks: a mark cannot be empty. Give two, such as [<reasoning>, </reasoning>]."
    for name in config.env:
        if not name or "=" in name or "\0" in name + config.env[name]:
            yield f"env: {name!r} cannot be set as an environment variable."


def needs_rewards(config: Config) -> bool:
    """A user's step may bring its own, and a teacher or the data's replies can take their place."""
    return config.train.step is None and config.algorithm.name != "sft" and not config.algorithm.resolved().teacher_coef


def without_idle_replicas(config: Config) -> Config:
    """Supervised training samples only to evaluate, or for a client."""
    evaluated = [view for view in config.by_task().values() if view.data.eval is not None]
    evaluates_samples = any(_may_score(view) or config.teacher.name for view in evaluated)
    if config.algorithm.name != "sft" or config.train.step is not None or evaluates_samples or config.rollout.http:
        return config
    return replace(config, rollout=replace(config.rollout, replicas=0))


def _may_score(config: Config) -> bool:
    return bool(config.rewards) or config.rollout.environment is not None or config.rollout.agent is not None


def _broken_by_other_models(config: Config) -> Iterator[str]:
    algorithm = config.algorithm.resolved()
    is_built_in = config.train.step is None
    has_own_loss = not isinstance(algorithm.loss, str) or ":" in algorithm.loss
    if algorithm.teacher_coef and not config.teacher.name:
        yield "teacher.name: distillation needs a teacher. Name one, as in teacher: {name: ...}."
    if config.teacher.name and is_built_in and not (algorithm.teacher_coef or has_own_loss):
        yield "teacher: it would be ignored. Set algorithm.name: distill, or algorithm.teacher_coef."
    if config.reference.name and is_built_in and not (algorithm.needs_reference or has_own_loss):
        yield "reference: it would be ignored. Set algorithm.kl_coef."
    for key, model in (("teacher", config.teacher), ("reference", config.reference)):
        if not model.name and model != FrozenModelConfig():
            yield f"{key}: these settings would be ignored. Set {key}.name."


def _broken_by_supervised(config: Config) -> Iterator[str]:
    if config.train.step is not None:
        return
    if config.algorithm.name != "sft":
        if not config.rollout.replicas:
            yield f"rollout.replicas: {config.algorithm.name} samples its episodes, so it needs at least 1."
        return
    if _may_score(config) and (config.data.eval is None or not config.rollout.replicas):
        yield (
            "rewards: sft scores only held-out samples, so they would be ignored. Set data.eval and at least one "
            "rollout replica, or remove the rewards, environment or agent."
        )
    unset = AlgorithmConfig(name="sft").resolved()
    for name in _ABOUT_SAMPLES:
        if getattr(config.algorithm.resolved(), name) != getattr(unset, name):
            yield f"algorithm.{name}: sft trains on given replies, so this would be ignored. Remove it."


def _broken_by_data(config: Config) -> Iterator[str]:
    if isinstance(config.data.eval, dict):
        yield from broken_by_names("data.eval", config.data.eval)
    sampler = config.data.sampler
    if not sampler.is_on and sampler != SamplerConfig():
        yield "data.sampler: these settings would be ignored. Set skip_above, skip_below or revisit_below."
    if sampler.is_on and config.train.step is None and (config.algorithm.name == "sft" or not _may_score(config)):
        yield "data.sampler: it goes by the rewards of each row's episodes, and the training episodes get none."
    if sampler.skip_above is not None and (sampler.skip_below or 0) > sampler.skip_above:
        yield "data.sampler: skip_below is above skip_above, so every row would be skipped."
    if sampler.revisit_below is not None and sampler.revisit_below <= (sampler.skip_below or 0):
        yield "data.sampler: a row that is skipped is not revisited, so set revisit_below above skip_below."


def _broken_by_best_checkpoint(config: Config) -> Iterator[str]:
    checkpoint = config.checkpoint
    key = "checkpoint.keep_highest" if checkpoint.keep_highest else "checkpoint.keep_lowest"
    metric = checkpoint.keep_highest or checkpoint.keep_lowest
    if checkpoint.keep_highest and checkpoint.keep_lowest:
        yield "checkpoint.keep_highest and checkpoint.keep_lowest: only one checkpoint is the best. Remove one of them."
    if metric and checkpoint.every is None:
        yield f"{key}: checkpoint.every is null, so none would be saved. Set checkpoint.every."
    if metric and metric.startswith("eval/") and not config.has_held_out_rows:
        yield f"{key}: {metric} is measured on held-out rows, and there are none. Set data.eval."


def _broken_by_mesh(train: TrainConfig) -> Iterator[str]:
    for name, size in (("shard_size", train.shard_size), ("context_parallel", train.context_parallel)):
        if size and train.replicas % size:
            divisors = ", ".join(str(n) for n in range(1, train.replicas + 1) if train.replicas % n == 0)
            yield (
                f"train.{name}: {size} does not divide train.replicas, which counts all the train ranks and is "
                f"{train.replicas}. Set train.replicas to a multiple of {size}, or train.{name} to one of: {divisors}."
            )
    is_set = {
        "shard_size": train.shard_size not in (None, train.replicas),
        "context_parallel": train.context_parallel > 1,
        "offload": train.offload,
        "overlap": train.overlap,
    }
    for name in is_set:
        if is_set[name] and train.backend == "composer":
            yield f"train.{name}: the Composer backend cannot do this. Remove it, or set train.backend: torch."


def _remote_paths(config: Config) -> Iterator[str]:
    """To the operating system, `dbfs:/x` is a relative path through a folder called `dbfs:`."""
    local = {"output_dir": config.output_dir, "model.name": config.model.name}
    local["data.train"] = config.data.train
    local |= {eval_key(name): str(data.eval) for name, data in config.data.by_eval_set().items()}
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
    is_built_in = config.train.step is None
    is_supervised = algorithm.name == "sft"
    compares = is_built_in and not is_supervised and _may_score(config)
    if size < 2 and compares and (algorithm.advantage in COMPARING or algorithm.refills):
        yield "rollout.generations_per_prompt: a group of one has no baseline, so nothing is learned. Use 2 or more."
    if algorithm.refills and is_built_in and not is_supervised and not _may_score(config):
        yield "algorithm.refills: dynamic sampling compares rewards, and there are none. Set it to 0."
    count = config.train.prompts_per_step * (1 if is_supervised else size)
    if is_built_in and algorithm.minibatches > count:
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
    if not all(0 <= beta < 1 for beta in config.train.betas):
        yield "train.betas: each must be at least 0 and below 1, as in [0.9, 0.999]."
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
        elif value is not None and (not isinstance(value, int | float) or value <= 0):
            yield f"rollout.engine_args.cache_gb: expected a positive number, got {value!r}."
