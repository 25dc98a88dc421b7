"""The `health` section: what a run does when it collapses."""

from dataclasses import dataclass

from baton.config.keys import key


@dataclass(kw_only=True)
class HealthConfig:
    max_rollbacks: int = key(
        0,
        "Times that a run which collapses goes back to its last healthy checkpoint and skips the batch; 0 only warns.",
        ge=0,
    )
