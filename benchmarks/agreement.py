"""What the votes against out-of-memory errors cost: python benchmarks/agreement.py [--ranks 2]

Ranks on gloo train a random model of 8 layers. Steps with and without votes take turns, so both meet the same load.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import reference
import tiny
import torch.distributed as dist
from backend_suite import make_episodes, on_ranks, start, train_on

from baton.actors.train.parallel import agreement

ROUNDS = 5
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8}


def measure(folder: str, scratch: str) -> str:
    _, learner = start(folder, lr=1e-4, max_tokens_per_microbatch=1024)
    episodes = make_episodes(reference.load(folder), [[0.0, 1.0, 0.5, 0.2]] * dist.get_world_size(), lengths=[200])
    vote = agreement._any_rank
    with mock.patch.object(agreement, "_any_rank", side_effect=vote) as counted:
        microbatches = train_on(learner, episodes).metrics["microbatches"]

    def step_seconds(any_rank: object) -> float:
        with mock.patch.object(agreement, "_any_rank", any_rank):
            dist.barrier()
            started = time.perf_counter()
            train_on(learner, episodes)
            return time.perf_counter() - started

    ratio = statistics.median(step_seconds(vote) / step_seconds(lambda failed: failed) for _ in range(ROUNDS))
    times = []
    for _ in range(500):
        started = time.perf_counter()
        vote(False)
        times.append(time.perf_counter() - started)
    return (
        f"{counted.call_count} votes in a step of {microbatches} micro-batches, {statistics.median(times) * 1e6:.0f} "
        f"microseconds each. With them a step takes {ratio:.3f} times as long."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    with tempfile.TemporaryDirectory() as folder:
        print(on_ranks(parser.parse_args().ranks, measure, tiny.save_model(folder, **SIZES))[0])


if __name__ == "__main__":
    main()
