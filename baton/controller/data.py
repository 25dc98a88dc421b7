"""Reading rows from files, folders and the hub into a memory-mapped data set.

JSON and CSV are parsed here and stored as JSON text, because Arrow's own readers retype values (007 becomes 7, and a
date-like answer a timestamp) and cannot say which line is wrong.
"""

import csv
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import datasets

from baton.controller import mds
from baton.errors import ConfigError, one_line
from baton.text_files import open_text

MAX_ROW_CHARACTERS = 4 << 20
MAX_JSON_CHARACTERS = 256 << 20  # a JSON array is read whole; JSONL has no such limit

Row = dict[str, Any]
_JSON, _TABLE, _PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
_HEADER_WITHIN = 20  # lines


class Rows:
    def __init__(self, source: str, split: str, subset: str | None, needed: Sequence[str], key: str) -> None:
        """`needed` are the columns that the run asks for. They tell a table's header from a title above it.
        The first is the prompt's."""
        datasets.disable_progress_bars()
        self._cache = tempfile.TemporaryDirectory(prefix="baton-data-")
        self._as_text = False
        try:
            self._dataset = self._load(source, split, subset, needed)
        except Exception as error:  # each format's library has its own exceptions
            cause = error.__cause__ or error
            reason = cause if isinstance(cause, ConfigError) else f"cannot read '{source}'. {one_line(cause)}"
            raise ConfigError(f"{key}: {reason}") from None
        if not len(self._dataset):
            raise ConfigError(f"{key}: {source} has no rows.")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        return self.take([index])[0]

    def __iter__(self) -> Iterator[Row]:
        for batch in self._dataset.iter(batch_size=256):
            yield from self._decode(batch)

    def take(self, numbers: list[int]) -> list[Row]:
        return self._decode(self._dataset[numbers])

    def _decode(self, columns: dict[str, list[Any]]) -> list[Row]:
        if self._as_text:
            return list(map(json.loads, columns["json"]))
        return [dict(zip(columns, values)) for values in zip(*columns.values())]

    def _load(self, source: str, split: str, subset: str | None, needed: Sequence[str]) -> Any:
        path = Path(source).expanduser()
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return _choose_split(datasets.load_from_disk(str(path)), split)
        if not path.exists():
            if _suffix(path) in (*_JSON, *_TABLE, *_PARQUET) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
                raise ConfigError(f"there is no file or folder {path.absolute()}.")
            return _choose_split(datasets.load_dataset(source, subset), split)
        if subset and path.is_dir() and any(entry.is_dir() for entry in path.glob("[!.]*")):
            path /= subset
            if not path.is_dir():
                raise ConfigError(f"there is no folder {path.absolute()} for data.subset.")
        if index := mds.find_index(path, split):
            return self._store(lambda: _as_lines(index.parent, mds.read_rows(index, needed[0] if needed else "")))
        files = _files_of(path, split) if path.is_dir() else [path]
        if all(_suffix(file) in _PARQUET for file in files):
            return datasets.Dataset.from_parquet([str(file) for file in files], cache_dir=self._cache.name)
        return self._store(lambda: (line for file in files for line in _json_lines(file, needed)))

    def _store(self, lines: Callable[[], Iterator[str]]) -> Any:
        def rows() -> Iterator[Row]:
            return ({"json": line} for line in lines())

        self._as_text = True
        if next(rows(), None) is None:
            return []
        features = datasets.Features({"json": datasets.Value("large_string")})
        return datasets.Dataset.from_generator(rows, features, cache_dir=self._cache.name)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _choose_split(loaded: Any, split: str) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    if split not in loaded:
        raise ConfigError(f"there is no split '{split}'. Set train_split or eval_split to one of {list(loaded)}.")
    return loaded[split]


def _files_of(folder: Path, split: str) -> list[Path]:
    """The data files that are named after the split. If none is named after any split, all of them are `train`."""
    names = {file: file.relative_to(folder).as_posix().lower() for file in sorted(folder.rglob("*"))}
    words = {
        file: set(re.split(r"[^a-z0-9]+", name))
        for file, name in names.items()
        if _suffix(file) in (*_JSON, *_TABLE, *_PARQUET) and not re.search(r"(^|/)[._]", name)
    }
    files = [file for file in words if set(re.split(r"[^a-z0-9]+", split.lower())) <= words[file]]
    if not files and split == "train" and not any(re.search(r"test|val|dev", names[file]) for file in words):
        files = list(words)
    if not files:
        raise ConfigError(f"{folder} has no JSONL, JSON, Parquet or CSV file with '{split}' in its name.")
    return files


def _json_lines(path: Path, needed: Sequence[str]) -> Iterator[str]:
    if _suffix(path) not in (*_JSON, *_TABLE):
        raise ConfigError(f"{path} is not named .jsonl, .json, .parquet, .csv or .tsv. Save it as one of those.")
    with open_text(path) as file:
        read = _read_table(file, path, needed) if _suffix(path) in _TABLE else _read_json(file, path)
        yield from _as_lines(path, read)


def _as_lines(path: Path, rows: Iterator[tuple[str, Any]]) -> Iterator[str]:
    for where, row in rows:
        if not isinstance(row, dict):
            raise ConfigError(f"{path}, {where}: expected an object with a key for each column, got {row!r:.60}.")
        if len(line := json.dumps(row)) > 6 * MAX_ROW_CHARACTERS:
            raise ConfigError(f"{path}, {where}: a row may be at most {MAX_ROW_CHARACTERS >> 20} MiB.")
        yield line


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise ConfigError(f"{path}, line {number}: a row may be at most {MAX_ROW_CHARACTERS >> 20} MiB.")
        yield line


def _read_json(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {line + error.lineno - 1}: not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise ConfigError(f"{path}, line {line}: the JSON is nested too deeply.") from None

    start = file.read(4096).lstrip()
    file.seek(0)
    if not re.match(r"\[|\{\s*\n", start):
        numbered = enumerate(_lines(file, path), 1)
        yield from ((f"line {number}", parse(line.strip(), number)) for number, line in numbered if line.strip())
        return
    if len(text := file.read(MAX_JSON_CHARACTERS + 1)) > MAX_JSON_CHARACTERS:
        raise ConfigError(f"{path}: a JSON array may be at most {MAX_JSON_CHARACTERS >> 20} MiB. Save it as JSONL.")
    if not isinstance(rows := parse(text, 1), list):
        raise ConfigError(f"{path}: expected a list of rows, or one row on each line.")
    yield from ((f"row {number}", row) for number, row in enumerate(rows))


def _read_table(file: TextIO, path: Path, needed: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Every value stays the text that it is in the file."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(file, path)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    spelling = {name.lower(): name for name in needed}
    layouts = [
        (skip, delimiter, [spelling.get(cell.strip().lower(), cell.strip()) for cell in cells])
        for skip, line in enumerate(top)
        for delimiter in ",;\t|"
        for cells in csv.reader([line], delimiter=delimiter)
        if any(cells)
    ]
    if not layouts:
        return
    skip, delimiter, header = max(layouts, key=lambda at: (len(set(needed) & set(at[2])), -at[0], len(at[2])))
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ConfigError(f"{path}, line {skip + 1}: the column '{repeated[0]}' appears twice.")
    spaced = f"{delimiter} " in top[skip]
    rest = itertools.chain(top[skip + 1 :], lines)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == header:
                continue
            if any(cells[len(header) :]) or len(cells) < len(header) - header.count(""):
                raise csv.Error(
                    f"{len(cells)} values under {len(header)} columns. Quote values that hold {delimiter!r}"
                )
            yield f"line {skip + 1 + reader.line_num}", {name: cell for name, cell in zip(header, cells) if name}
    except csv.Error as error:
        raise ConfigError(f"{path}, line {skip + 1 + reader.line_num}: {error}.") from None
