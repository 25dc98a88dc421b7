"""Imports the user's `file.py` as a submodule of this one, under a name that spells out its path.

So a file called random.py shadows no library, and any process can import the file from its name alone. That is what
the children of a `spawn` or `forkserver` pool do, to unpickle a function from it.
"""

import hashlib
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

__path__: list[str] = []  # which makes this module a package


def import_file(path: Path) -> ModuleType:
    """The digest in the name keeps an edited file from being served stale."""
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    return importlib.import_module(f"{__name__}.v{digest}_{bytes(path).hex()}")


class _Importer:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}.v"):
            return None
        path = os.fsdecode(bytes.fromhex(name.rpartition("_")[2]))
        return ModuleSpec(name, self, origin=path)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        path = Path(module.__spec__.origin)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


sys.meta_path.append(_Importer())
