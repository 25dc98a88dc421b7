"""What every train backend must do, on any number of ranks. Each rank is a process that calls `check_backend`."""

import math
import multiprocessing
import queue
import tempfile
import traceback
from contextlib import suppress
from datetime import timedelta

import numpy as np
import reference
import tiny
import torch
import torch.distributed as dist

from baton.actors.train.backends.factory import open_backend
from baton.actors.train.learner import Learner
from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.actors.weights.link import host_store, join_store
from baton.support.kept_sets import KeptSets
from baton.types import Episode, TokenSequence, TrainOptions, Transcript

LR = 0.5
# Imported once, by the process that every rank is forked from.
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama", "peft"]


def make_episodes(model, rewards, lengths=(2, 50, 7, 3), noise=0.0, temperature=1.0, seed=0, version=0):
    """Random replies to one prompt per group. Every third episode has two turns, and every fifth two sequences."""
    rng, episodes = np.random.default_rng(seed), []
    for group, scores in enumerate(rewards):
        prompt = [1, 0, *rng.integers(2, 300, 9).tolist()]  # holds the id that is both EOS and padding
        for index, reward in enumerate(scores):
            sequences = []
            for _ in range(2 if len(episodes) % 5 == 4 else 1):
                reply = [*rng.integers(2, 5, lengths[len(episodes) % len(lengths)] - 1).tolist(), 0]
                ids, mask = prompt + reply, [0] * len(prompt) + [1] * len(reply)
                if len(episodes) % 3 == 2:
                    ids, mask = [*ids, 9, 9, 5, 0], [*mask, 0, 0, 1, 1]
                with torch.no_grad():
                    sampler = reference.logprobs(model, ids, temperature).numpy() + noise * rng.normal(
                        size=len(ids) - 1
                    )
                sequences.append(
                    {"token_ids": ids, "loss_mask": mask, "logprobs": [0.0, *sampler], "versions": [version] * len(ids)}
                )
            episodes.append({"group": group, "index": index, "reward": reward, "sequences": sequences})
    return episodes


def train_on(learner, records, step=1, **options):
    return learner.step(step, *as_batch(records, step), TrainOptions(**options))


def as_sequence(record):
    ids, mask, versions = (np.array(record[name]) for name in ("token_ids", "loss_mask", "versions"))
    sets = reference.kept_sets(record)
    kept = sets and KeptSets.of([own for own in sets if own])
    return TokenSequence(ids, mask, np.float32(record["logprobs"]), versions, kept=kept)


def as_batch(records, step=1):
    """The episodes, and the function that fetches their transcripts."""
    episodes, transcripts = [], []
    for record in records:
        sequences = list(map(as_sequence, record["sequences"]))
        scores = record.get("scores", {"r": record["reward"]})
        episode = Episode(step, 0, record["group"], record["index"], record.get("ending", "stop"), scores)
        episode.dropped = record.get("dropped")
        episode.sampled_tokens = sum(int(sequence.loss_mask.sum()) for sequence in sequences)
        episode.prompt_tokens, episode.total_tokens = 11, sum(len(sequence.token_ids) for sequence in sequences)
        episodes.append(episode)
        transcripts.append(Transcript("", [], sequences))
    return episodes, lambda indices: [transcripts[index] for index in indices]


def weights_of(backend):
    return {name: tensor.clone() for names, tensor in backend.weights(torch.float32) for name in names}


def start(folder, device="cpu", dtype="float32", **train):
    """Each keyword is a key of `train`, or one of the other sections that the trainer reads."""
    sections = {name: train.pop(name, None) or {} for name in ("rollout", "algorithm", "lora", "teacher", "reference")}
    train = {"optimizer": "sgd", "lr": LR, "max_grad_norm": None} | train
    config = tiny.config(folder, dtype, train=train, **sections)
    backend = open_backend(config, torch.device(device, 0) if device == "cuda" else torch.device(device))
    return backend, Learner(config, backend)


def check_backend(folder, scratch, device, **train):
    mixed = [[1.0, 0.0, 0.25, None, 0.5], [1.0, 1.0, 1.0], [None, None], [0.3], [0.0, 2.0]]

    # The update is the reference's at any micro-batch size, over several steps, with stale tokens and clipping.
    for budget in (1, 70, 4096):
        backend, learner = start(
            folder, device, rollout={"temperature": 0.6}, max_tokens_per_microbatch=budget, max_grad_norm=0.3, **train
        )
        model = reference.load(folder)
        for step, (rewards, noise) in enumerate([(mixed, 0.0), ([[0.0, 1.0]], 0.7)], 1):
            episodes = make_episodes(model, rewards, noise=noise, temperature=0.6)
            result = train_on(learner, episodes, step)
            _, norm = reference.sgd_step(model, episodes, LR, 0.6, clip=0.3)
            assert np.allclose(result.advantages, reference.advantages(episodes), atol=1e-12)
            assert math.isclose(result.metrics["grad_norm"], norm, rel_tol=1e-4)
            assert result.metrics["logprob_error/max"] < 1e-4
            assert (
                (result.metrics["correction/clipped"] > 0)
                == (result.metrics["logprob_error/stale_max"] > 0)
                == bool(noise)
            )
            assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-5

    # Batches with nothing to learn, and one with a gradient that is not finite, leave the weights as they were.
    backend, learner = start(folder, device, algorithm={"mask_truncated": True}, **train)
    model, before = reference.load(folder), weights_of(backend)
    cut_off = [episode | {"ending": "length"} for episode in make_episodes(model, [[0.0, 1.0]], lengths=[1])]
    poisoned = make_episodes(model, [[0.0, 1.0]], noise=math.nan)
    for episodes, skipped in [
        (make_episodes(model, [[1.0, 1.0]]), 0),
        (make_episodes(model, [[None]]), 1),
        (cut_off, 1),
        (poisoned, 1),
    ]:
        metrics = train_on(learner, episodes).metrics
        assert metrics["update/skipped"] == skipped
        assert metrics["tokens/packed"] > 0  # the sampler is checked all the same
        assert episodes is poisoned or all(map(math.isfinite, metrics.values()))
        assert reference.largest_difference(weights_of(backend), before) == 0

    # The KL penalty is to the starting model, and counts for episodes with no advantage too.
    backend, learner = start(
        folder, device, algorithm={"kl_coef": 0.3}, activation_checkpointing=True, max_tokens_per_microbatch=70, **train
    )
    for step in (1, 2):
        episodes = make_episodes(model, mixed, seed=step)
        metrics = train_on(learner, episodes, step).metrics
        reference.sgd_step(model, episodes, LR, kl=0.3, start=reference.load(folder))
    assert metrics["kl"] > 1e-3
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-4

    # AdamW goes on from a checkpoint as if it had never stopped.
    adam = train | {"optimizer": "adamw", "lr": 1e-3, "schedule": "cosine", "steps": 4}
    (backend, learner), (resumed, resumed_learner) = start(folder, device, **adam), start(folder, device, **adam)
    train_on(learner, episodes)
    assert save_tensors(backend.tensors(), scratch, lambda: None) is None
    load_tensors(resumed.tensors(), scratch, lambda: None)
    for each in (learner, resumed_learner):
        train_on(each, make_episodes(model, mixed, seed=7), 2)
    assert reference.largest_difference(weights_of(backend), weights_of(resumed)) < (
        1e-6 if device == "cuda" else 1e-30
    )


def on_ranks(count, function, *arguments, backend="gloo"):
    """Calls `function(*arguments, scratch_folder)` in each of `count` processes of one group, and returns the results."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    (_store, address), results = host_store("127.0.0.1", 120), context.Queue()
    with tempfile.TemporaryDirectory() as scratch:
        job = count, address, backend, results, function, (*arguments, scratch)
        processes = [context.Process(target=_rank, args=(rank, *job)) for rank in range(count)]
        try:
            for process in processes:
                process.start()
            found = {}
            for _ in processes:
                rank, failure, found[rank] = _next_result(results, processes)
                assert failure is None, failure
        finally:
            for process in processes:
                process.kill()
    return [found[rank] for rank in range(count)]


def _next_result(results, processes, seconds=500):
    """A rank that crashes, as in a GPU's kernel or in NCCL, sends none."""
    for _ in range(seconds):
        with suppress(queue.Empty):
            return results.get(timeout=1)
        statuses = [process.exitcode for process in processes]
        assert not any(statuses), f"A rank has crashed. The exit statuses are {statuses}."
    raise TimeoutError(f"No rank has finished in {seconds} s.")


def _rank(rank, count, address, backend, results, function, arguments):
    import os

    try:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.init_process_group(
            backend, store=join_store(address, 120), rank=rank, world_size=count, timeout=timedelta(seconds=120)
        )
        result = function(*arguments)
        dist.barrier()
        results.put((rank, None, result))
    except BaseException:
        results.put((rank, traceback.format_exc(), None))
