import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import torch.distributed as dist
from backend_suite import on_ranks

from baton.actors.weights import cuda
from baton.actors.weights.link import Link, host_store, join_store, receive_into, send_weights


def network(seed, device="cpu", tied=False):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(33, 33) for _ in range(3))).to(device)
    if tied:
        model[2].weight = model[0].weight
    return model


def named(model):
    aliases = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    return [(names, parameter.detach()) for parameter, names in aliases.items()]


def linked_pair(pool, one_host=True):
    store, address = host_store("127.0.0.1", 30)
    host = "127.0.0.1" if one_host else "127.0.0.2"
    receiver = pool.submit(lambda: Link(join_store(address, 30), 1, 2, host, torch.device("cpu"), 30))
    return Link(store, 0, 2, "127.0.0.1", torch.device("cpu"), 30), receiver.result()


def test_a_tied_tensor_fills_both_of_the_receivers_separate_ones_in_bounded_buckets():
    source, target = network(0, tied=True), network(1)
    with ThreadPoolExecutor(1) as pool:
        sender, receiver = linked_pair(pool)
        sizes, send = [], sender.send
        sender.send = lambda header, data=None: (sizes.append(header.get("bytes", 0)), send(header, data))
        loading = pool.submit(receive_into, target, receiver)
        assert send_weights(named(source), 3, {0: sender}, bucket_bytes=5000) == (loading.result(), [])
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert len(sizes) > 2
    assert max(sizes) <= 5000


@pytest.mark.parametrize("shared", [False, True])
def test_a_tensor_larger_than_a_bucket_is_copied_only_into_shared_memory(shared):
    source, target = network(0), network(1)
    source[1].weight.data = source[1].weight.data.T
    with ThreadPoolExecutor(1) as pool:
        sender, receiver = linked_pair(pool, one_host=shared)
        places, send = set(), sender.send

        def watched(header, data=None):
            places.add(None if data is None else data.data_ptr())
            send(header, data)

        sender.send = watched
        loading = pool.submit(receive_into, target, receiver)
        assert send_weights(named(source), 3, {0: sender}, bucket_bytes=1000) == (loading.result(), [])
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert (source[0].weight.data_ptr() in places) != shared


@pytest.mark.parametrize("hosts", [(True,), (False,), (False, True, True)], ids=str)
def test_slow_receivers_get_every_byte_of_any_mix_of_sizes_and_on_one_host_none_through_a_socket(hosts):
    rng = random.Random(0)
    with ThreadPoolExecutor(3) as pool:
        pairs = [linked_pair(pool, one_host) for one_host in hosts]
        for version in range(4):
            sizes = rng.choices([1, 7, 100, 249, 251, 700 * (version + 1)], k=30)
            weights = [([str(i)], torch.randn(size)) for i, size in enumerate(sizes)]

            def receive(link):
                found, broadcast = {}, []
                link._broadcast = lambda tensor: (broadcast.append(tensor), Link._broadcast(link, tensor))[1]

                def load(bucket):
                    time.sleep(0.002)  # the sender fills the next bucket meanwhile
                    found.update((name, tensor.clone()) for (name,), tensor in bucket)

                link.receive(load)
                return found, sum(tensor.nbytes for tensor in broadcast)

            loading = [pool.submit(receive, receiver) for _, receiver in pairs]
            senders = {i: sender for i, (sender, _) in enumerate(pairs)}
            assert send_weights(weights, version, senders, bucket_bytes=1000)[1] == []
            for one_host, future in zip(hosts, loading):
                found, moved = future.result()
                torch.testing.assert_close(found, {name: tensor for (name,), tensor in weights}, rtol=0, atol=0)
                assert (moved < 4 * sum(sizes)) == one_host


def test_the_next_bucket_is_gathered_while_one_is_in_flight():
    has_gathered_two = threading.Event()

    def weights():
        for i in range(3):
            if i == 2:
                has_gathered_two.set()
            yield [str(i)], torch.zeros(200)

    with ThreadPoolExecutor(1) as pool:
        sender, receiver = linked_pair(pool)
        waits = []
        loading = pool.submit(receiver.receive, lambda _: waits.append(has_gathered_two.wait(20)))
        send_weights(weights(), 5, {0: sender}, bucket_bytes=1000)
        assert (loading.result(), waits) == (5, [True] * 3)


def test_a_shared_buffer_is_allocated_with_expandable_segments_off_and_the_other_options_kept(monkeypatch, caplog):
    settings = ["max_split_size_mb:64,expandable_segments:True"]
    monkeypatch.setattr(torch._C, "_accelerator_getAllocatorSettings", lambda: settings[-1], raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: settings[-1])
    assert cuda.shareable_buffer(8, torch.device("cpu")) == "max_split_size_mb:64,expandable_segments:False"
    assert settings[-1] == settings[0]
    assert "expandable_segments is off" in caplog.text


def test_only_a_links_nccl_group_is_made_in_blocking_mode(monkeypatch):
    class Group:
        Options = type("Options", (), {})

        def __init__(self, *arguments):
            self.blocking = os.environ["TORCH_NCCL_BLOCKING_WAIT"]

        def eager_connect_single_device(self, device):
            self.device = device

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Group, raising=False)
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    group = cuda.nccl_group(None, 0, 2, torch.device("cuda"), 1)
    assert (group.blocking, group.device) == ("1", torch.device("cuda", 0))
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


def test_closing_a_link_ends_a_transfer_that_its_receiver_never_takes():
    with ThreadPoolExecutor(1) as pool:
        sender, _silent = linked_pair(pool)
        sending = pool.submit(send_weights, named(network(0)), 1, {7: sender})
        sender.close()
        assert sending.result(10)[1] == [7]


def test_a_receipt_shows_weights_that_were_not_kept():
    source, target = network(0), network(1).half()
    with ThreadPoolExecutor(1) as pool:
        sender, receiver = linked_pair(pool)
        loading = pool.submit(receive_into, target, receiver)
        assert send_weights(named(source), 1, {0: sender})[0] != loading.result()


def transfer(devices, scratch):
    """Rank 0 sends to each other rank on a link of its own. The last dies in the second update."""
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    device = torch.device(devices[rank])
    model, links = network(rank, device), {}
    for other in (1, 2):
        if rank in (0, other):
            links[other] = Link(dist.PrefixStore(f"link{other}", store), int(rank > 0), 2, "127.0.0.1", device, 60)
    dist.barrier = lambda: None  # the harness would wait for the rank that is gone
    if rank == 0:
        first = send_weights(named(model), 1, links, bucket_bytes=5000)
        return first, send_weights(named(network(5, device)), 2, links, bucket_bytes=5000)
    first = receive_into(model, links[rank])
    if rank == 1:
        return first, receive_into(model, links[rank])
    links[rank]._receive_header()
    return first, None  # which drops the link half-way


two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(["cpu"] * 3, id="cpu"),
        pytest.param(["cuda:0"] * 3, id="ipc", marks=tiny.needs_gpu),
        pytest.param(["cuda:0", "cuda:1", "cuda:1"], id="nccl", marks=two_gpus),
    ],
)
@pytest.mark.slow
def test_a_receiver_that_dies_in_a_transfer_breaks_only_its_own_link(devices):
    (first, second), survivor, (got_first, _) = on_ranks(3, transfer, devices)
    assert first == (got_first, []) == (survivor[0], [])
    assert second == (survivor[1], [2])
