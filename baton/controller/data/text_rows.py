"""Rows from JSON, CSV and TSV files, each with where it is in its file.

The standard library's parsers are used, because Arrow's retype values (007 becomes 7, and a date-like answer a
timestamp) and cannot say which line is wrong.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.controller.data.files import suffix
from baton.errors import ConfigError
from baton.support.text_files import open_text
from baton.types import Row

MAX_ROW_CHARACTERS = 4 << 20
MAX_JSON_CHARACTERS = 256 << 20  # a JSON array is read whole; JSONL has no such limit
_HEADER_WITHIN = 20  # lines
_ONE_ROW_EACH = 'Save one row on each line, as with to_json(path, orient="records", lines=True).'


def _lines(path: Path) -> Iterator[str]:
    """Without the byte-order marks that joining files leaves."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise ConfigError(f"{path}, line {number}: a row may be at most {MAX_ROW_CHARACTERS >> 20} MiB.")
            yield line.removeprefix("\ufeff")


def read_json(path: Path) -> Iterator[tuple[str, Any]]:
    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {line + error.lineno - 1}: not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise ConfigError(f"{path}, line {line}: the JSON is nested too deeply.") from None

    with open_text(path) as file:
        start = file.read(4096)
        is_one_value = re.match(r"\s*(\[|\{\s*\n)", start)
        text = start + file.read(MAX_JSON_CHARACTERS) if is_one_value else ""
    if not is_one_value:
        rows = ((f"line {n}", parse(line.strip(), n)) for n, line in enumerate(_lines(path), 1) if line.strip())
        first = list(itertools.islice(rows, 2))
        if len(first) == 1 and _is_whole_table(first[0][1]):
            raise ConfigError(f"{path} is one object that holds a whole table. {_ONE_ROW_EACH}")
        yield from itertools.chain(first, rows)
        return
    if len(text) > MAX_JSON_CHARACTERS:
        raise ConfigError(f"{path}: a JSON array may be at most {MAX_JSON_CHARACTERS >> 20} MiB. Save it as JSONL.")
    if not isinstance(listed := parse(text, 1), list):
        raise ConfigError(f"{path}: expected a list of rows. {_ONE_ROW_EACH}")
    yield from ((f"row {number}", row) for number, row in enumerate(listed))


def _is_whole_table(row: Any) -> bool:
    """As pandas writes one by default, or as `{"question": [...], "answer": [...]}`."""
    cells = list(row.values()) if isinstance(row, dict) else []
    if cells and all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells):
        return len(cells) > 1 or all(label.isdecimal() for label in cells[0])
    is_columns = len(cells) > 1 and all(isinstance(cell, list) and len(cell) == len(cells[0]) > 1 for cell in cells)
    return is_columns and not any(isinstance(item, dict) for item in cells[0])


@dataclass
class _Layout:
    skip: int  # lines above the header
    delimiter: str
    header: list[str]
    spaced: bool  # a space follows each delimiter


def read_table(path: Path, needed: Sequence[str], note: Callable[[str], None]) -> Iterator[tuple[str, Row]]:
    """Every value stays the text that it is in the file. `needed` tells the header from a title above it."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    if (layout := _find_layout(path, needed)) is None:
        return
    header, quoting = layout.header, _quotes_are_syntax(path, layout)
    if not quoting:
        note(f"{path}: its quotation marks do not enclose values, so they are read as text.")
    merged = []
    for line, cells, may_be_rows in _records(path, layout, quoting):
        names = [_spelt_as_needed(cell, needed) for cell in cells]
        if not any(names) or names == header:  # joined files repeat it
            continue
        if sorted(names) == sorted(header):
            raise ConfigError(f"{path}, line {line}: a second header, with the columns in another order.")
        if any(cells[len(header) :]) or len(cells) < len(header) - header.count(""):
            raise ConfigError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} columns. "
                f"Quote values that hold {layout.delimiter!r}."
            )
        merged += [line] * may_be_rows
        yield f"line {line}", {name: cell for name, cell in zip(header, cells) if name}
    if merged:
        note(
            f"Warning: {path}, line {merged[0]}: a quoted value that ends here spans lines which could each be a row. "
            f"It is read as one value, as are all {len(merged):,} such. If that is wrong, look for a stray quote."
        )


def _spelt_as_needed(cell: str, needed: Sequence[str]) -> str:
    name = cell.strip()
    return name if name in needed else next((other for other in needed if other.lower() == name.lower()), name)


def _find_layout(path: Path, needed: Sequence[str]) -> _Layout | None:
    delimiters = "\t,;|" if suffix(path) == ".tsv" else ",;\t|"  # the first wins where there is only one column
    layouts = [
        _Layout(skip, delimiter, [_spelt_as_needed(cell, needed) for cell in cells], f"{delimiter} " in line)
        for skip, line in enumerate(itertools.islice(_lines(path), _HEADER_WITHIN))
        for delimiter in delimiters
        for cells in csv.reader([line], delimiter=delimiter)
        if any(cells)
    ]
    if not layouts:
        return None
    best = max(layouts, key=lambda layout: (len(set(needed) & set(layout.header)), -layout.skip, len(layout.header)))
    if repeated := [name for name in best.header if name and best.header.count(name) > 1]:
        raise ConfigError(f"{path}, line {best.skip + 1}: the column '{repeated[0]}' appears twice.")
    return best


def _records(path: Path, layout: _Layout, quoting: bool) -> Iterator[tuple[int, list[str], bool]]:
    """Each record's last line and cells, and whether it spans lines that would each be a whole row."""
    spanned: list[str] = []

    def lines() -> Iterator[str]:
        for line in itertools.islice(_lines(path), layout.skip + 1, None):
            spanned.append(line)
            yield line

    mode: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=layout.delimiter, skipinitialspace=layout.spaced, quoting=mode, strict=True)
    try:
        for cells in reader:
            may_be_rows = len(spanned) > 1 and all(_is_whole_row(line, layout) for line in spanned)
            yield layout.skip + 1 + reader.line_num, cells, may_be_rows
            spanned.clear()
    except csv.Error as error:
        raise ConfigError(f"{path}, line {layout.skip + 1 + reader.line_num}: {error}.") from None


def _is_whole_row(line: str, layout: _Layout) -> bool:
    return line.count(layout.delimiter) == len(layout.header) - 1


def _quotes_are_syntax(path: Path, layout: _Layout) -> bool:
    """Tab-separated files come in two kinds: quoted as CSV is, and with no quoting at all.

    One is of the second kind if every line is a whole row, and reading it as the first fails or joins rows together.
    """
    lines = itertools.islice(_lines(path), layout.skip + 1, None)
    if layout.delimiter != "\t" or not all(_is_whole_row(line, layout) for line in lines if line.strip()):
        return True
    try:
        return not any(joined and len(layout.header) > 1 for _, _, joined in _records(path, layout, quoting=True))
    except ConfigError:
        return False
