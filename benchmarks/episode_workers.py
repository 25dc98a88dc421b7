"""What worker processes cost against threads: python benchmarks/episode_workers.py

A replica's own parts play rounds of 64 episodes with a tiny model, and with code that does no work of its own, so the
ratios are near their worst. The two sides take turns, and CPU time includes the worker's.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import tiny_task
import torch
from common import ROOT

from baton.actors.rollout.engines.torch_engine import TorchEngine
from baton.actors.rollout.server.endpoint import Endpoint
from baton.types import GroupRequest

sys.path.append(str(ROOT / "tests"))
import scripted
import tiny

ROUNDS = 5  # after one that warms up
DRIVERS = {"environment": f"{tiny_task.__file__}:SlowWorld", "agent": f"{ROOT}/tests/episode_code.py:agent"}
ROW = {"turns": 4, "delay": 0, "number": 1}


def clocks() -> tuple[float, float]:
    """Wall time and CPU time."""
    workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return time.perf_counter(), time.process_time() + workers


async def play_round(runner: Any, seed: int) -> list[float]:
    request = GroupRequest(1, 0, 0, ROW, "Go.", range(64), (seed,), 1.0)
    before = clocks()
    async for finished in runner.run_group(request):
        assert not any(episode.error for episode, _ in finished), finished
    return [now - then for now, then in zip(clocks(), before)]


async def compare(model: str, driver: str) -> None:
    rollout = {driver: DRIVERS[driver], "max_turns": 4, "max_new_tokens": 16}
    config, _, prompter = scripted.parts(model, [], **rollout)
    engine = TorchEngine(config.model, torch.device("cpu"))
    endpoint = Endpoint(config.rollout, model, engine, prompter)
    await endpoint.start("127.0.0.1")
    threads = scripted.runner_for(config, engine, prompter)
    processes = scripted.runner_for(tiny.config(model, rollout=rollout | {"run_in": "processes"}), engine, prompter)
    threads.endpoint = processes.endpoint = endpoint
    rounds = [(await play_round(processes, seed), await play_round(threads, seed)) for seed in range(1 + ROUNDS)][1:]
    for clock, name in enumerate(["wall", "CPU"]):
        ratios = [ours[clock] / theirs[clock] for ours, theirs in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{driver}: processes take {statistics.median(ratios):.2f} x the {name} time of threads ({spread})")
    print(f"{driver}: the worker holds {max(c.memory_info().rss for c in psutil.Process().children()) >> 20} MiB")
    for part in (processes, threads, endpoint, engine):
        await part.close()


with tempfile.TemporaryDirectory() as scratch:
    model = tiny.save_model(Path(scratch))
    for driver in DRIVERS:
        asyncio.run(compare(model, driver))
