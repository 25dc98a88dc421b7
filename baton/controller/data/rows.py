"""Reading rows from files, folders, the hub and generators. They are kept on disk, so they may outgrow memory."""

import os
import pickle
import re
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from baton.controller.data import generated, mds
from baton.controller.data.files import JSON, PARQUET, SUFFIXES, TABLE, listed, split_files, suffix
from baton.controller.data.text_rows import read_json, read_table
from baton.errors import ConfigError, one_line
from baton.support.imports import quiet_datasets
from baton.types import Row

_BATCH = 256  # rows


class Rows:
    """One split of one source. `origin` says where the rows came from, and `notes` what else the user should know."""

    def __init__(
        self,
        source: str,
        split: str,
        subset: str | None,
        needed: Sequence[str],
        key: str,
        revision: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`needed` are the columns that the run asks for, with the prompt's first. `options` are a generator's."""
        self.origin, self.notes = source, list[str]()
        try:
            if source.startswith(generated.PREFIX):
                self._rows = self._generate(source, split, options or {}, subset or revision)
            elif options:
                raise ConfigError(
                    f"options are for a source that starts with '{generated.PREFIX}', and this is '{source}'."
                )
            else:
                self._rows = self._load(source, split, subset, needed, revision)
        except Exception as error:  # each format's library has its own exceptions
            cause = error.__cause__ or error
            reason = cause if isinstance(cause, ConfigError) else f"cannot read '{source}'. {one_line(cause)}"
            raise ConfigError(f"{key}: {reason}") from None
        if not len(self._rows):
            raise ConfigError(f"{key}: {source} has no rows.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self.take([index])[0]

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _BATCH):
            yield from self.take(list(range(start, min(start + _BATCH, len(self)))))

    def take(self, numbers: list[int]) -> list[Row]:
        if isinstance(self._rows, _Spool):
            return [self._rows[number] for number in numbers]
        return list(_by_row(self._rows[numbers]))

    def _generate(self, source: str, split: str, options: Mapping[str, Any], unwanted: str | None) -> Any:
        if unwanted:
            raise ConfigError(f"{source} has no subsets or revisions. Remove '{unwanted}'.")
        self.origin += f", {'training' if split == 'train' else 'held-out'} questions, seed {options.get('seed', 0)}"
        return _Spool(generated.generate(source, split, options))

    def _load(self, source: str, split: str, subset: str | None, needed: Sequence[str], revision: str | None) -> Any:
        path = Path(source).expanduser()
        if _is_on_hub(source):
            self.origin += "".join(
                f", {word} {name}" for word, name in (("subset", subset), ("revision", revision)) if name
            )
            with quiet_datasets() as datasets:
                return self._choose_split(datasets.load_dataset(source, subset, revision=revision), split)
        if not path.exists():
            raise ConfigError(f"there is no file or folder {path.absolute()}.")
        if revision:
            raise ConfigError(f"{source} is a local path, so it has no revisions. Remove the revision.")
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            with quiet_datasets() as datasets:
                return self._choose_split(datasets.load_from_disk(str(path)), split)
        if subset and _has_subfolders(path):
            path /= subset
            if not path.is_dir():
                raise ConfigError(f"there is no folder {path.absolute()} for data.subset.")
        if index := mds.find_index(path, split):
            self.origin = str(index.parent)
            return _Spool(row for _, row in mds.read_rows(index, needed[0] if needed else ""))
        files, others = split_files(path, split) if path.is_dir() else ([path], [])
        self.origin = listed(files)
        if others:
            self.origin += f" (not from {listed([file.relative_to(path) for file in others])})"
        return _Spool(row for file in files for row in self._read(file, needed))

    def _choose_split(self, loaded: Any, split: str) -> Any:
        if not isinstance(loaded, dict):
            return loaded
        if split not in loaded:
            raise ConfigError(f"there is no split '{split}'. Set train_split or eval_split to one of {list(loaded)}.")
        self.origin += f", split {split}"
        return loaded[split]

    def _read(self, path: Path, needed: Sequence[str]) -> Iterator[Row]:
        if suffix(path) in PARQUET:
            yield from _read_parquet(path)
            return
        if suffix(path) not in (*JSON, *TABLE):
            raise ConfigError(f"{path} is not named .jsonl, .json, .parquet, .csv or .tsv. Save it as one of those.")
        for where, row in read_table(path, needed, self.notes.append) if suffix(path) in TABLE else read_json(path):
            if not isinstance(row, dict):
                raise ConfigError(f"{path}, {where}: expected an object with a key for each column, got {row!r:.60}.")
            yield row


def has_subset(source: str, subset: str, revision: str | None) -> bool:
    if not _is_on_hub(source):
        return (Path(source).expanduser() / subset).is_dir()
    try:
        with quiet_datasets() as datasets:
            return subset in datasets.get_dataset_config_names(source, revision=revision)
    except Exception:  # loading it will say what is wrong, or will find it in the cache
        return True


def _is_on_hub(source: str) -> bool:
    path = Path(source).expanduser()
    return not path.exists() and suffix(path) not in SUFFIXES and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source))


def _has_subfolders(path: Path) -> bool:
    return path.is_dir() and any(entry.is_dir() for entry in path.glob("[!.]*"))


def _read_parquet(path: Path) -> Iterator[Row]:
    """Each file keeps its own types. `datasets` decodes the columns that hold JSON, but cannot read every type."""
    import datasets

    with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw) as file:
        is_json = [field.name for field in file.schema_arrow if "extension<arrow.json>" in str(field.type)]
        features = datasets.Features.from_arrow_schema(pyarrow.schema(map(file.schema_arrow.field, is_json)))
        for batch in file.iter_batches(_BATCH):
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                yield row | features.decode_example({name: row[name] for name in is_json})


def _by_row(columns: dict[str, list[Any]]) -> Iterator[Row]:
    return (dict(zip(columns, values)) for values in zip(*columns.values()))


class _Spool:
    """Rows in a temporary file that has no name, so only this process can have written what it unpickles."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file = tempfile.TemporaryFile(prefix="baton-data-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        for row in rows:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(row)))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> Row:
        start, end = self._ends[number : number + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))
