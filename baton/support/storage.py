"""Writing files on storage that may have no appends, renames or fsync."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from baton.errors import BatonError

T = TypeVar("T")
_RETRY_PAUSES = (0.5, 2.0, 5.0)  # seconds
UNSUPPORTED = {errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EPERM, errno.ESPIPE, errno.EXDEV, errno.ENOLCK}


def absolute_url(location: str) -> str:
    return location.rstrip("/") if "://" in location else str(Path(location).absolute())


def with_retries(action: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    """Network storage fails for a moment now and then."""
    for pause in _RETRY_PAUSES:
        try:
            return action(*arguments, **options)
        except BatonError:
            raise
        except Exception:  # each file system has its own
            time.sleep(pause)
    return action(*arguments, **options)


def make_folder(fs: Any, path: str) -> None:
    """S3 needs no folders, and s3fs would create a bucket whose name was misspelt."""
    if "s3" not in fs.protocol:
        fs.makedirs(path, exist_ok=True)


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
    """Atomically if the storage can rename. If not, a copy that fails leaves the whole new file beside it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            with if_supported():
                os.fsync(file.fileno())
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    move_file(partial, path)


def move_file(source: Path, target: Path) -> None:
    with if_supported():
        source.replace(target)
        return
    shutil.copyfile(source, target)
    source.unlink()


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
