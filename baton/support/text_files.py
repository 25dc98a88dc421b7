"""Text files as editors and spreadsheets save them."""

import gzip
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from baton.errors import ConfigError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line endings, gzipped or not."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
        try:
            yield io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)[:4]))
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path} is not valid {error.encoding} text. Save it as UTF-8.") from None
