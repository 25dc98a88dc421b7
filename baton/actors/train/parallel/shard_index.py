"""A checkpoint's index, which says where each shard of each tensor is. The controller can write it without torch."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import fsspec

from baton.errors import one_line
from baton.support.storage import durable_file

INDEX = "tensors.json"
Index = dict[str, dict[str, Any]]  # by tensor: its dtype, its shape, and the chunks of it that have been written


def write_index(folder: str, of_ranks: Iterable[Index | str]) -> str | None:
    """Joins the ranks' parts. Returns what went wrong, here or on a rank that gave a message in place of its part."""
    index: Index = {}
    for of_rank in of_ranks:
        if isinstance(of_rank, str):
            return of_rank
        for name, entry in of_rank.items():
            index.setdefault(name, entry | {"chunks": []})["chunks"] += entry["chunks"]
    try:
        fs, path = fsspec.url_to_fs(folder)
        with durable_file(fs, f"{path}/{INDEX}") as file:
            file.write(json.dumps(index).encode())
    except Exception as error:  # each file system has its own
        return str(error) or one_line(error)
    return None
