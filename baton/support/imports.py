"""Importing torch and transformers, which is most of a run's start-up time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any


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


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Swaps an attribute of another library's module or class, where it has no setting for what is needed."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def import_transformers() -> None:
    """Imports its model code without scikit-learn and SciPy, which MLflow installs and which take a second.

    transformers uses the first to tune speculative decoding, and one function of the second for object detection.
    """
    with (
        no_collections(),
        replaced(import_module("transformers.utils"), "is_sklearn_available", lambda: False),
        _imported_on_first_call("scipy.optimize", "linear_sum_assignment"),
    ):
        import_module("transformers.models.auto.auto_factory")
        import_module("transformers.modeling_utils")


@contextmanager
def _imported_on_first_call(module: str, function: str) -> Iterator[None]:
    """Meanwhile, `from module import function` gives a wrapper that imports the module when it is called."""

    def real(name: str) -> Any:
        if sys.modules.get(module) is stand_in:
            del sys.modules[module]
        return getattr(import_module(module), name)

    stand_in = ModuleType(module)
    vars(stand_in).update({"__path__": [], "__file__": None, "__getattr__": real})
    setattr(stand_in, function, lambda *arguments, **options: real(function)(*arguments, **options))
    sys.modules.setdefault(module, stand_in)
    try:
        yield
    finally:
        if sys.modules.get(module) is stand_in:
            del sys.modules[module]


@contextmanager
def quiet_datasets() -> Iterator[Any]:
    """The `datasets` library, with no progress bars. It is slow to import, and most data files do without it."""
    import datasets

    with ExitStack() as stack:
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield datasets


@contextmanager
def heavy_imports() -> Iterator[None]:
    """For the controller's imports of torch, transformers and the rest, which take seconds.

    They must not run on a thread while Ray starts: they add environment variables, which can crash Ray's native code.
    """
    with no_collections():
        import_transformers()
        yield
        gc.freeze()  # or each large batch would set off a pass over all that has been imported
