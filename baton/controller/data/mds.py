"""Reading MDS shards, as mosaicml-streaming writes them and compose-rl keeps its prompts.

That package is not used, because it requires versions of transformers and NumPy that Baton cannot run on.
A shard is a count, count + 1 offsets and the samples. A sample is the sizes of its variable columns, then every value.
"""

import bz2
import json
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from baton.errors import ConfigError

MAX_SHARD_BYTES = 1 << 30

_CODECS = {"zstd": "zstd", "gz": "gzip", "br": "brotli", "snappy": "snappy"}
_DTYPES = {8: "u1", 9: "i1", 16: "u2", 17: "i2", 18: "f2", 32: "u4", 33: "i4", 34: "f4", 64: "u8", 65: "i8", 66: "f8"}
_NUMBERS = {np.dtype(code).name: np.dtype(code) for code in _DTYPES.values()} | {"int": np.dtype("i8")}
_TEXTS: dict[str, Callable[[bytes], Any]] = {
    "str": bytes.decode,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": bytes.decode,
}


def find_index(path: Path, split: str) -> Path | None:
    """The index of an MDS folder, or of its subfolder for the split."""
    for index in (path / split / "index.json", path / "index.json"):
        if index.is_file():
            with index.open("rb") as file:
                if b'"shards"' in file.read(256):
                    return index
    return None


def read_rows(index: Path, ids_column: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Bytes are int64 token ids in `ids_column`, and UTF-8 text elsewhere."""
    for shard in json.loads(index.read_bytes())["shards"]:
        if (shard["format"], shard["version"]) != ("mds", 2):
            raise ConfigError(f"{index}: only shards of format mds, version 2, can be read. Write them with MDSWriter.")
        names, fixed, name = shard["column_names"], shard["column_sizes"], shard["raw_data"]["basename"]
        decoders = [_decoder(*column, ids_column, index) for column in zip(names, shard["column_encodings"])]
        data, variable = _contents(index.parent, shard), struct.Struct(f"<{fixed.count(None)}I")
        for number, start in enumerate(struct.unpack_from(f"<{shard['samples']}I", data, 4)):
            sizes, at, row = iter(variable.unpack_from(data, start)), start + variable.size, {}
            for column, size, decode in zip(names, fixed, decoders):
                try:
                    row[column] = decode(data[at : (at := at + (size or next(sizes)))])
                except ValueError as error:
                    raise ConfigError(
                        f"{index.parent / name}, sample {number}: cannot decode the column '{column}': {error}. Bytes "
                        "are read as int64 token ids in data.prompt_column, and as UTF-8 elsewhere."
                    ) from None
            if isinstance(row.get("metadata"), dict) and row["metadata"].get("verified_answer") is not None:
                row["verified_answer"] = row["metadata"]["verified_answer"]
            yield f"{name}, sample {number}", row


def _contents(folder: Path, shard: dict[str, Any]) -> bytes:
    path, size = folder / shard["raw_data"]["basename"], shard["raw_data"]["bytes"]
    if size > MAX_SHARD_BYTES:
        raise ConfigError(f"{path}: a shard may be at most {MAX_SHARD_BYTES >> 30} GiB. Lower MDSWriter's size_limit.")
    if packed := bool(shard["zip_data"]) and not path.exists():
        path = folder / shard["zip_data"]["basename"]
    if not path.is_file() or path.stat().st_size != shard["zip_data" if packed else "raw_data"]["bytes"]:
        raise ConfigError(f"{path} is missing, or not the size that index.json gives. Copy the whole folder again.")
    if not packed:
        return path.read_bytes()
    if (codec := shard["compression"].partition(":")[0]) == "bz2":
        return bz2.BZ2Decompressor().decompress(path.read_bytes(), size)
    return pyarrow.decompress(path.read_bytes(), size, _CODECS[codec], asbytes=True)


def _decoder(name: str, encoding: str, ids_column: str, index: Path) -> Callable[[bytes], Any]:
    kind, *details = encoding.split(":")
    if kind == "bytes":
        return (lambda data: np.frombuffer(data, "<i8").tolist()) if name == ids_column else bytes.decode
    if kind == "ndarray":
        return lambda data: _array(data, *details)
    if kind in _NUMBERS:
        return lambda data: np.frombuffer(data, _NUMBERS[kind]).item()
    if kind not in _TEXTS:
        raise ConfigError(f"{index}: the column '{name}' is stored as {encoding}, which is not read. Store it as json.")
    return _TEXTS[kind]


def _array(data: bytes, dtype: str = "", shape: str = "") -> Any:
    """Whichever of the dtype and the shape the encoding leaves open comes before the values."""
    if not dtype:
        dtype, data = _DTYPES[data[0]], data[1:]
    if shape:
        return np.frombuffer(data, dtype).reshape([int(size) for size in shape.split(",")]).tolist()
    axes, width = data[0] >> 2, 1 << (data[0] & 3)
    return np.frombuffer(data[1 + axes * width :], dtype).reshape(np.frombuffer(data, f"<u{width}", axes, 1)).tolist()
