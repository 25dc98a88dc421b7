"""A rank's background writer: what it writes is the snapshot, each shard once, and its failures are reported."""

import json
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from baton.actors.train.parallel import background_writer, shard_files
from baton.actors.train.parallel.background_writer import BackgroundWriter
from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.actors.train.parallel.shard_index import write_index


def quiet():
    pass


def state(device="cpu"):
    torch.manual_seed(0)
    tensors = {
        "model/odd": torch.randn(5, 3).bfloat16(),
        "model/transposed": torch.randn(4, 6).T,
        "model/one_row": torch.randn(1, 7),
        "optimizer/moment": torch.randn(9),
        "kl_factor": torch.tensor(1.5, dtype=torch.float64),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def assert_holds(folder, expected):
    found = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    load_tensors(found, str(folder), quiet)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def storage_is_free(monkeypatch):
    """No file is opened until this event is set."""
    free, durable_file = threading.Event(), shard_files.durable_file

    @contextmanager
    def held_up(*arguments):
        assert free.wait(60)
        with durable_file(*arguments) as file:
            yield file

    monkeypatch.setattr(shard_files, "durable_file", held_up)
    yield free
    free.set()


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_weights_that_change_during_the_write_do_not_leak_into_it(tmp_path, storage_is_free, device):
    tensors, writer = state(device), BackgroundWriter()
    writer.reserve(tensors, 1)
    for save in ("first", "into the same memory"):
        expected = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
        storage_is_free.clear()
        assert writer.begin(tensors, str(tmp_path / save), 1, quiet)
        for tensor in tensors.values():
            tensor += 1
        time.sleep(0.05)
        assert not writer.written.done() and writer.stalled_for() > 0
        storage_is_free.set()
        assert write_index(str(tmp_path / save), [writer.written.result()]) is None
        assert writer.stalled_for() == 0
        assert_holds(tmp_path / save, expected)


def test_a_rank_with_no_room_for_a_snapshot_writes_before_it_returns(tmp_path, monkeypatch):
    assert background_writer.free_host_memory() > 0
    monkeypatch.setattr(background_writer, "free_host_memory", lambda: 2000)
    writer = BackgroundWriter()
    assert not writer.begin(state(), str(tmp_path), 8, quiet)
    assert write_index(str(tmp_path), [writer.written.result(timeout=0)]) is None
    assert_holds(tmp_path, state())
    assert writer.begin(state(), str(tmp_path), 1, quiet)
    writer.written.result()


def test_a_write_that_fails_says_why_and_leaves_no_index(tmp_path):
    (tmp_path / "rank-0.bin").symlink_to("/dev/full")
    writer = BackgroundWriter()
    writer.begin(state(), str(tmp_path), 1, quiet)
    assert "No space left" in write_index(str(tmp_path), [writer.written.result()])
    assert "No space left" in save_tensors(state(), str(tmp_path), quiet)
    assert not (tmp_path / "tensors.json").exists()


def save_in_each_layout(rank, scratch):
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    for shape in ((1, 2), (2, 1)):
        mesh = init_device_mesh("cpu", shape)
        tensors = {
            name: distribute_tensor(tensor.contiguous(), mesh, [Replicate(), Shard(0)]) if tensor.ndim else tensor
            for name, tensor in state().items()
        }
        assert save_tensors(tensors, f"{scratch}/waited-{shape[0]}", quiet) is None
        writer = BackgroundWriter()
        for turn in range(2):  # one rank at a time, so a collective call would hang
            if turn == rank:
                writer.begin(tensors, f"{scratch}/background-{shape[0]}", 2, quiet)
                Path(scratch, f"part-{shape[0]}-{rank}").write_text(json.dumps(writer.written.result()))
            dist.barrier()
    Path(scratch, "failing/rank-1.bin").mkdir(parents=True, exist_ok=True)
    assert "rank-1.bin" in save_tensors(tensors, f"{scratch}/failing", quiet)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_write_each_shard_once_whether_they_shard_or_replicate(tmp_path):
    mp.spawn(save_in_each_layout, (str(tmp_path),), nprocs=2)
    for copies in (1, 2):
        parts = [json.loads((tmp_path / f"part-{copies}-{rank}").read_text()) for rank in range(2)]
        assert write_index(str(tmp_path / f"background-{copies}"), parts) is None
        for folder in (tmp_path / f"waited-{copies}", tmp_path / f"background-{copies}"):
            sizes = [(folder / f"rank-{rank}.bin").stat().st_size for rank in range(2)]
            assert all(sizes) and sum(sizes) == sum(tensor.nbytes for tensor in state().values())
            assert_holds(folder, state())
