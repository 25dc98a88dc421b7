"""A checkpoint's tensors: raw bytes in one file per rank, and a JSON index. torch.distributed.checkpoint loads them.

torch's own storage pickles its index and renames it into place. This one unpickles nothing, and writes each file once
from start to end, which is all that Databricks Volumes and object stores allow.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.futures import Future

from baton.actors.train.parallel.collectives import rank, world_size
from baton.actors.train.parallel.shard_index import INDEX, Index, write_index
from baton.errors import DamagedCheckpoint, StorageError, one_line
from baton.support.storage import durable_file, make_folder, with_retries


@dataclass
class Shard:
    """The part of a tensor that one rank writes."""

    name: str
    whole_shape: list[int]
    offsets: list[int]
    values: torch.Tensor


def own_shards(tensors: dict[str, torch.Tensor]) -> list[Shard]:
    """Those that this rank writes. Ranks that hold copies of the same shards take turns, with no need to confer."""
    shards = []
    for number, name in enumerate(sorted(tensors)):
        tensor = tensors[name].detach()
        copy, copies = _place_among_copies(tensor)
        if number % copies != copy:
            continue
        (item,) = create_default_local_save_plan({name: tensor}, is_coordinator=False).items
        assert item.tensor_data is not None
        values = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        shards.append(Shard(name, list(tensor.shape), list(item.tensor_data.chunk.offsets), values))
    return shards


def write_shards(shards: Iterable[Shard], folder: str, heartbeat: Callable[[], None]) -> Index | str:
    """Writes this rank's file, with no collective call. Returns its part of the index, or what went wrong."""
    index: Index = {}
    name = f"rank-{rank()}.bin"
    start = 0
    try:
        fs, path = fsspec.url_to_fs(folder)
        make_folder(fs, path)
        with durable_file(fs, f"{path}/{name}") as file:
            for shard in shards:
                chunks = []
                if shard.values.numel():
                    data = shard.values.cpu().contiguous().flatten().view(torch.uint8).numpy().data
                    file.write(data)
                    chunk = {"offsets": shard.offsets, "shape": list(shard.values.shape), "file": name}
                    chunks.append(chunk | {"start": start, "crc32": zlib.crc32(data)})
                    start += len(data)
                dtype = str(shard.values.dtype).removeprefix("torch.")
                index[shard.name] = {"dtype": dtype, "shape": shard.whole_shape, "chunks": chunks}
                heartbeat()
    except Exception as error:  # each file system has its own
        return str(error) or one_line(error)
    return index


def save_tensors(tensors: dict[str, torch.Tensor], folder: str, heartbeat: Callable[[], None]) -> str | None:
    """Collective. Writes the tensors from where they are. Returns what went wrong, on every rank, if any failed."""
    written = write_shards(own_shards(tensors), folder, heartbeat)
    if world_size() == 1:
        return write_index(folder, [written])
    of_ranks: list[Any] = [None] * world_size()
    dist.gather_object(written, of_ranks if rank() == 0 else None, dst=0)
    problem = [write_index(folder, of_ranks) if rank() == 0 else None]
    dist.broadcast_object_list(problem, src=0)
    return problem[0]


def load_tensors(tensors: dict[str, torch.Tensor], folder: str, heartbeat: Callable[[], None]) -> None:
    """Fills in `tensors`, however they were sharded when saved. Collective.

    Raises StorageError if the checkpoint could not be read, and DamagedCheckpoint if what was read is wrong.
    """
    try:
        dcp.load(tensors, storage_reader=_Reader(folder, heartbeat), no_dist=not dist.is_initialized())
    except dcp.CheckpointException as error:
        failures = [failure for failure, _ in error.failures.values()]
        for failure in failures:
            if not isinstance(failure, DamagedCheckpoint):
                raise StorageError(one_line(failure)) from None
        raise DamagedCheckpoint(str(failures[0])) from None


def _place_among_copies(tensor: torch.Tensor) -> tuple[int, int]:
    """Which of the ranks that hold the same shard this one is, and how many there are."""
    if not isinstance(tensor, DTensor):
        return rank(), world_size()
    mesh = tensor.device_mesh
    coordinates = mesh.get_coordinate()
    assert coordinates is not None and mesh.size() == world_size(), "a tensor's mesh must cover every train rank"
    copy, copies = 0, 1
    for placement, coordinate, size in zip(tensor.placements, coordinates, mesh.shape):
        if placement.is_replicate():
            copy = copy * size + coordinate
            copies *= size
    return copy, copies


class _Reader(dcp.StorageReader):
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
        done: Future[None] = Future()
        done.set_result(None)
        return done
