"""What the benchmarks share: running a command while watching its memory, and reading a run's records."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Measured:
    seconds: float
    memory: list[tuple[float, float]]  # when, and the GiB of the whole process tree, with shared pages counted once
    line_times: list[tuple[float, str]]  # when each line of output appeared

    def peak_gib(self, until: float = math.inf) -> float:
        return max(gib for at, gib in self.memory if at <= until)

    def first(self, start: str) -> float:
        return next(at for at, line in self.line_times if line.startswith(start))


def measure(
    command: list[str], env: dict[str, str] | None = None, until: Callable[[str], bool] = lambda _: False
) -> Measured:
    """Runs the command to its end, or interrupts it at the first line of output that satisfies `until`."""
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "w") as output:
        started = time.perf_counter()
        process = psutil.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT, env=os.environ | (env or {}))
        lines, memory, resident, polls, enough = [], [(0.0, 0.0)], 0, 0, False
        while True:
            ended, new = process.poll() is not None, log.readlines()
            lines += [(time.perf_counter() - started, line) for line in new]
            if ended:
                break
            if not enough and (enough := any(map(until, new))):
                process.terminate()
            if (polls := polls + 1) % 20 == 0 and (now := _tree_memory(process, exact=False)) > 1.01 * resident:
                memory.append((time.perf_counter() - started, _tree_memory(process, exact=True) / 2**30))
                resident = now
            time.sleep(0.1)
    if process.returncode and not enough:
        raise RuntimeError("".join(line for _, line in lines[-40:]))
    return Measured(time.perf_counter() - started, memory, lines)


def train(config: str, folder: Path, *overrides: str, core: int | None = None) -> tuple[Measured, list[dict[str, Any]]]:
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    measured = measure([*pinned, sys.executable, "-u", "train.py", config, f"output_dir={folder}", *overrides])
    return measured, records(folder / "metrics.jsonl")


def records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _tree_memory(root: psutil.Process, exact: bool) -> int:
    """The resident size is cheap to read. The proportional one takes a tenth of a core, so it is read only at peaks."""
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = process.memory_full_info() if exact else process.memory_info()
                total += getattr(memory, "pss", memory.rss)
    return total
