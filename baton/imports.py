"""Imports are most of a run's start-up time, and each process pays for them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from unittest import mock


@contextmanager
def no_collections() -> Iterator[None]:
    """Importing makes many objects and little garbage, so the collector would go through them all for nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def import_transformers() -> None:
    """Without scikit-learn, which MLflow installs and transformers would load to tune its speculative decoding."""
    with no_collections(), mock.patch("transformers.utils.is_sklearn_available", lambda: False, create=True):
        import_module("transformers.models.auto.auto_factory")
