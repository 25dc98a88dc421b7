"""The micro-batch size that the trainers fell back to. `run.json` keeps it, so that later fleets start with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from baton.config.schema import Config
from baton.controller.cluster.placement import Placement
from baton.controller.outputs.run_folder import RunFolder
from baton.types import Metrics

_KEY = "train.max_tokens_per_microbatch"


class MicrobatchSize:
    """Reports and remembers a run's retries. A size counts only while the settings that it was found with hold."""

    def __init__(self, config: Config, folder: RunFolder, report: Callable[[str, str], None]) -> None:
        """`report` takes an event's kind and its message."""
        self._config = config
        self._folder = folder
        self._report = report
        self._settings = _memory_settings(config)  # of the current fleet, as the user and the memory plan gave them

    def apply(self, placement: Placement) -> Placement:
        """For a new fleet: the placement, with any remembered size in its memory plan."""
        self._settings = _memory_settings(placement.memory.apply(self._config))
        remembered = self._folder.state().get("microbatch")
        if not remembered or remembered["found_with"] != self._settings:
            return placement
        tokens = remembered["tokens"]
        self._report(
            "out_of_memory",
            f"This run has run out of memory before, so its micro-batches hold at most {tokens:,} tokens. To try "
            f"another size, change {_KEY}.",
        )
        return replace(placement, memory=replace(placement.memory, settings=placement.memory.settings | {_KEY: tokens}))

    def note_step(self, metrics: Metrics) -> None:
        if "memory/retries" not in metrics:
            return
        tokens = int(metrics["memory/microbatch_tokens"])
        self._folder.update_state(microbatch={"tokens": tokens, "found_with": self._settings})
        self._report(
            "out_of_memory",
            f"A trainer ran out of memory at step {metrics['step']:.0f}, and did its work again. The update is the "
            f"same. From now on, micro-batches hold at most {tokens:,} tokens.",
        )


def _memory_settings(config: Config) -> dict[str, Any]:
    train = config.train
    return {
        "model.dtype": config.model.dtype,
        "model.max_context": config.model.max_context,
        "rollout.max_new_tokens": max(view.rollout.max_new_tokens for view in config.by_task().values()),
        "train.backend": train.backend,
        "train.replicas": train.replicas,
        "train.shard_size": train.shard_size,
        "train.context_parallel": train.context_parallel,
        _KEY: train.microbatch_tokens,
        "train.activation_checkpointing": bool(train.activation_checkpointing),
        "train.offload": bool(train.offload),
    }
