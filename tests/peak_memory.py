"""A train rank's true peak of tensor bytes in real steps, beside the plan's estimate. Needs no Ray or pydantic."""

import gc

import numpy as np
import tiny
import torch
import torch.distributed as dist
import transformers
from torch.profiler import ProfilerActivity, profile

from baton.actors.train.backends.factory import open_backend
from baton.actors.train.learner import Learner
from baton.controller.cluster.memory.trainer import TrainerMemory
from baton.models.stored.model import StoredModel
from baton.types import Episode, TokenSequence, Transcript

PROMPT = 16


def save_random_model(folder, family, dtype="float32", **sizes):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return str(folder)


def estimated_and_measured(folder, tokens, device="cpu", dtype="float32", **sections):
    """Collective. The step has two micro-batches a rank, each one sequence of `tokens`."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    train = {"replicas": ranks, "max_tokens_per_microbatch": tokens} | sections.pop("train", {})
    config = tiny.config(folder, dtype, train=train, **sections)
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    gc.collect()
    others = torch.cuda.memory_allocated() if device.type == "cuda" else _live_bytes()
    learner = Learner(config, open_backend(config, device))
    count = 2 * ranks // config.train.context_parallel
    learner.step(1, *_batch(count, PROMPT + 8))  # it makes the optimizer's state
    peak = (_peak_on_gpu if device.type == "cuda" else _peak_on_cpu)(lambda: learner.step(2, *_batch(count, tokens)))
    estimate = TrainerMemory(config, getattr(torch, dtype), on_gpu=device.type == "cuda").peak(tokens)
    return estimate, peak - others


def _batch(count, tokens):
    rng, episodes, transcripts = np.random.default_rng(0), [], []
    mask = np.arange(tokens + 1) >= PROMPT
    for index in range(count):
        ids = rng.integers(256, size=len(mask))
        sizes = {"prompt_tokens": 0, "sampled_tokens": int(mask.sum()), "total_tokens": len(mask)}
        episodes.append(Episode(1, 0, 0, index, scores={"reward": index % 2}, **sizes))
        transcripts.append(Transcript("", [], [TokenSequence(ids, mask, np.float32(mask) * -9, ids * 0)]))
    return episodes, lambda indices: [transcripts[index] for index in indices]


def _peak_on_gpu(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def _peak_on_cpu(work):
    """What is alive beforehand, plus the highest running sum of the allocator's own events."""
    before = _live_bytes()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = sorted(_allocations(run.profiler.kineto_results.experimental_event_tree()))
    live, peak = 0, 0
    next_size = {}  # of the following event at each address
    is_seen_freed = []
    for _, address, size in reversed(events):
        is_seen_freed.append(next_size.get(address, 0) < 0)
        next_size[address] = size
    for (_, _, size), is_freed in zip(events, reversed(is_seen_freed)):
        peak = max(peak, live + size)
        if size < 0 or is_freed:  # gloo frees a collective's buffers when it ends, on a thread that is not recorded
            live += size
    return before + peak


def _allocations(events):
    for event in events:
        if hasattr(event.extra_fields, "alloc_size"):
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        yield from _allocations(event.children)


def _live_bytes():
    """A model's files stay mapped for an export. That takes no memory, so those tensors are dropped first."""
    for stored in [each for each in gc.get_objects() if type(each) is StoredModel]:
        stored.held.clear()
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    local = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
    storages = [tensor.untyped_storage() for tensor in local if type(tensor) in (torch.Tensor, torch.nn.Parameter)]
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.device.type == "cpu"}.values())
