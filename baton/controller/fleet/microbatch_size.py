"""The micro-batch size that the trainers fell back to. `run.json` keeps it, so that later fleets start with it."""

from dataclasses import replace
from typing import Any

from baton.config.schema import Config
from baton.controller.outputs.run_folder import RunFolder
from baton.types import Metrics


def remember_size(config: Config, folder: RunFolder, metrics: Metrics) -> str:
    """For a step that has `memory/retries`. Returns what to tell the user."""
    tokens = int(metrics["memory/microbatch_tokens"])
    folder.update_state(microbatch={"tokens": tokens, "found_with": _memory_settings(config)})
    return (
        f"Step {metrics['step']:.0f} ran out of memory, and the work was done again, for the same update. The run "
        f"goes on with micro-batches of at most {tokens:,} tokens, as with train.max_tokens_per_microbatch: {tokens}."
    )


def with_remembered_size(config: Config, folder: RunFolder) -> Config:
    """The config for a new fleet. A size no longer counts once the user has changed a setting that it depends on."""
    remembered = folder.state().get("microbatch")
    if not remembered or remembered["found_with"] != _memory_settings(config):
        return config
    return replace(config, train=replace(config.train, max_tokens_per_microbatch=remembered["tokens"]))


def _memory_settings(config: Config) -> dict[str, Any]:
    train = config.train
    return {
        "model.dtype": config.model.dtype,
        "model.max_context": config.model.max_context,
        "rollout.max_new_tokens": config.rollout.max_new_tokens,
        "train.backend": train.backend,
        "train.replicas": train.replicas,
        "train.shard_size": train.shard_size,
        "train.context_parallel": train.context_parallel,
        "train.max_tokens_per_microbatch": train.microbatch_tokens,
        "train.activation_checkpointing": bool(train.activation_checkpointing),
        "train.offload": bool(train.offload),
    }
