"""Storage for torch.distributed.checkpoint: raw tensor bytes, one file per rank, and a JSON index.

torch's own storage pickles its index and renames it into place. This one unpickles nothing, and writes each file once
from start to end, which is all that Databricks Volumes and object stores allow.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from typing import Any

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from baton.actors.train.parallel.collectives import rank
from baton.errors import DamagedCheckpoint, StorageError, one_line
from baton.support.storage import durable_file, make_folder, with_retries

INDEX = "tensors.json"


def save_tensors(tensors: dict[str, torch.Tensor], folder: str, heartbeat: Callable[[], None]) -> str | None:
    """Collective. Returns what went wrong, on every rank, if any rank failed."""
    failures = _run(dcp.save, tensors, storage_writer=_Writer(folder, heartbeat))
    return str(failures[0]) if failures else None


def load_tensors(tensors: dict[str, torch.Tensor], folder: str, heartbeat: Callable[[], None]) -> None:
    """Fills in `tensors`, however they were sharded when saved. Collective.

    Raises StorageError if the checkpoint could not be read, and DamagedCheckpoint if what was read is wrong.
    """
    failures = _run(dcp.load, tensors, storage_reader=_Reader(folder, heartbeat))
    for failure in failures:
        if not isinstance(failure, DamagedCheckpoint):
            raise StorageError(one_line(failure))
    if failures:
        raise DamagedCheckpoint(str(failures[0]))


def _run(action: Callable[..., Any], tensors: dict[str, torch.Tensor], **storage: Any) -> list[BaseException]:
    try:
        action(tensors, no_dist=not dist.is_initialized(), **storage)
    except dcp.CheckpointException as error:
        return [failure for failure, _ in error.failures.values()]
    return []


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _Folder:
    """What the reader and the writer have in common, which is mostly the hooks that they do not need."""

    def __init__(self, folder: str, heartbeat: Callable[[], None]) -> None:
        self._fs, self._path = fsspec.url_to_fs(folder)
        self._heartbeat = heartbeat

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class _Writer(_Folder, dcp.StorageWriter):
    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        make_folder(self._fs, self._path)

    def write_data(self, plan: Any, planner: Any) -> Future[Any]:
        name = f"rank-{rank()}.bin"
        results = []
        start = 0
        with durable_file(self._fs, f"{self._path}/{name}") as file:
            for item in plan.items:
                tensor = planner.resolve_data(item).detach().cpu().contiguous()
                data = tensor.flatten().view(torch.uint8).numpy().data
                file.write(data)
                chunk = {"offsets": list(item.tensor_data.chunk.offsets), "shape": list(tensor.shape), "file": name}
                results.append(WriteResult(item.index, len(data), chunk | {"start": start, "crc32": zlib.crc32(data)}))
                start += len(data)
                self._heartbeat()
        return _done(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        index: dict[str, Any] = {
            name: {"dtype": str(entry.properties.dtype).removeprefix("torch."), "shape": list(entry.size), "chunks": []}
            for name, entry in metadata.state_dict_metadata.items()
        }
        for result in (result for of_rank in results for result in of_rank if result.size_in_bytes):
            index[result.index.fqn]["chunks"].append(result.storage_data)
        with durable_file(self._fs, f"{self._path}/{INDEX}") as file:
            file.write(json.dumps(index).encode())


class _Reader(_Folder, dcp.StorageReader):
    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        data = with_retries(self._fs.cat_file, f"{self._path}/{INDEX}")
        try:
            index = json.loads(data)
            # The first release trained Gemma inside its wrapper, where the language model's names are longer.
            self._index = {name.replace("/model.language_model.", "/model."): index[name] for name in index} | index
            return self._metadata()
        except (ValueError, LookupError, AttributeError, TypeError):
            raise DamagedCheckpoint(f"{INDEX} is damaged") from None

    def _metadata(self) -> Any:
        return dcp.Metadata(
            {
                name: TensorStorageMetadata(
                    TensorProperties(getattr(torch, entry["dtype"])),
                    torch.Size(entry["shape"]),
                    [ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["shape"])) for c in entry["chunks"]],
                )
                for name, entry in self._index.items()
            }
        )

    def read_data(self, plan: Any, planner: Any) -> Future[None]:
        for item in plan.items:
            entry = self._index[item.storage_index.fqn]
            chunk = entry["chunks"][item.storage_index.index]
            tensor = torch.empty(chunk["shape"], dtype=getattr(torch, entry["dtype"]))
            span = {"start": chunk["start"], "end": chunk["start"] + tensor.nbytes}
            data = with_retries(self._fs.cat_file, f"{self._path}/{chunk['file']}", **span)
            if zlib.crc32(data) != chunk["crc32"]:
                raise DamagedCheckpoint(f"{chunk['file']} is damaged at {item.storage_index.fqn}")
            tensor.flatten().view(torch.uint8).numpy().data[:] = data
            if item.storage_index.fqn.startswith("model/") and not tensor.isfinite().all():
                raise DamagedCheckpoint(f"{item.storage_index.fqn} is not finite")
            part = tuple(slice(start, start + length) for start, length in zip(item.storage_offsets, item.lengths))
            target = planner.resolve_tensor(item).detach()
            planner.commit_tensor(item, target.copy_(tensor[part]))
            self._heartbeat()
        return _done(None)
