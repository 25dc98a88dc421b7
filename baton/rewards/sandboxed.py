"""What the built-in rewards that run untrusted code have in common."""

from collections.abc import Collection
from dataclasses import dataclass

from baton.sandbox import Sandbox
from baton.types import Row


@dataclass(kw_only=True)
class SandboxedReward(Sandbox):
    """Its `args` include the sandbox's limits, and it checks the machine and the rows before a run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.seconds_for_a_call = float("inf")

    def fit_in(self, timeout: float) -> None:
        """A slow program must get its score before the reward's `timeout` makes an error of it."""
        self.seconds_for_a_call = 0.9 * timeout

    def check_run(self, columns: Collection[str], key: str) -> None:
        """Raises ConfigError if the reward cannot work on this machine, or with these columns."""

    def remark_on(self, name: str, row: Row, key: str) -> str | None:
        """What the user should know about how the row is scored. The reward is `name`, at the config's `key`."""
        raise NotImplementedError
