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


@contextmanager
def heavy_imports() -> Iterator[None]:
    """For the controller's imports of torch, transformers and the rest, which take seconds.

    They must not run on a thread while Ray starts: they add environment variables, which can crash Ray's native code.
    """
    with no_collections():
        import_transformers()
        yield
        gc.freeze()  # or each large batch would set off a pass over all that has been imported
