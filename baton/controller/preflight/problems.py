"""Collecting what is wrong with a config, so that the user can fix it all in one go."""

from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import ConfigError


class Problems(list[str]):
    @contextmanager
    def collect(self) -> Iterator[None]:
        """A ConfigError ends the block, and is kept."""
        try:
            yield
        except ConfigError as error:
            self.extend(problem for problem in error.problems if problem not in self)

    def raise_any(self) -> None:
        if self:
            raise ConfigError(*self)
