"""Writing files on storage that may have no appends, renames or fsync."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

UNSUPPORTED = {errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EPERM, errno.ESPIPE, errno.EXDEV, errno.ENOLCK}


@contextmanager
def durable_file(fs: Any, path: str) -> Iterator[BinaryIO]:
    """A new file on an fsspec file system, flushed to disk on closing where that is possible."""
    with fs.open(path, "wb") as file:
        yield file
        if "file" in fs.protocol:
            file.flush()
            with if_supported():
                os.fsync(file.fileno())


@contextmanager
def if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def replace_file(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Atomically if the storage can rename, and in place if not."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
        with if_supported():
            partial.replace(path)
            return
        shutil.copyfile(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def finish_interrupted_writes(folder: Path) -> None:
    """A process killed while `replace_file` was copying in place leaves the file short, and its source whole."""
    for partial in folder.glob(".*.partial"):
        path = partial.with_name(partial.name[1:].removesuffix(".partial"))
        if path.exists() and partial.read_bytes().startswith(path.read_bytes()):
            shutil.copyfile(partial, path)
        partial.unlink()


def append_file(path: Path, data: bytes) -> None:
    """Where the storage cannot append, the file is written again whole."""
    with if_supported():
        with path.open("ab") as file:
            file.write(data)
        return
    replace_file(path, (path.read_bytes() if path.exists() else b"") + data)
