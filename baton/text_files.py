"""Text files as editors and spreadsheets save them."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from baton.errors import ConfigError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line endings, gzipped or not."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as raw:
        encoding = _encoding(raw.peek(4)[:4])
        try:
            yield io.TextIOWrapper(raw, encoding=encoding)
        except UnicodeError:
            raise ConfigError(f"{path} is not valid {encoding.removesuffix('-sig')} text. Save it as UTF-8.") from None


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"
