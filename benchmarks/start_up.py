"""The time from the command to the end of a tiny run's first step, against a plain program that loads the same model.

python benchmarks/start_up.py [--rounds 5] [key=value ...]

The two take turns, so that both meet the same load. CPU time is that of the whole process tree.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import ROOT
from tiny_task import write_task

PLAIN = """
import sys, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print("loaded", flush=True)
"""


def time_until(command: list[str], marker: str) -> tuple[float, float]:
    """Wall and CPU seconds until a line of output starts with `marker`. The command then runs to its end."""
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    started = time.perf_counter()
    process = psutil.Popen(
        command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    output = []
    times = None
    for line in process.stdout:
        output.append(line)
        if times is None and line.startswith(marker):
            times = time.perf_counter() - started, cpu_seconds(process)
    if process.wait() or times is None:
        raise RuntimeError("".join(output[-40:]))
    return times


def cpu_seconds(root: psutil.Process) -> float:
    total = 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    # As pip does when it installs a package.
    subprocess.run([sys.executable, "-m", "compileall", "-q", ROOT / "baton"], check=True)
    results: dict[str, list[tuple[float, float]]] = {"plain": [], "new MLflow store": [], "existing MLflow store": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = write_task(folder, {}, {}, train={"steps": 1}, rollout={"max_new_tokens": 8})
        for round_ in range(arguments.rounds):
            results["plain"].append(time_until([sys.executable, "-c", PLAIN, str(folder / "model")], "loaded"))
            for run, case in enumerate(list(results)[1:]):  # the store is beside the run folder
                command = [sys.executable, "-m", "baton", "train", config, f"output_dir={folder}/{round_}/{run}"]
                results[case].append(time_until([*command, *arguments.overrides], "step 1/"))
    print("| | Wall seconds | CPU seconds | Wall time against plain |\n|---|---|---|---|")
    for case, times in results.items():
        walls, cpus = zip(*times)
        ratios = [wall / plain for wall, (plain, _) in zip(walls, results["plain"])]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {case} | {statistics.median(walls):.1f} | {statistics.median(cpus):.1f} | {spread} |")


if __name__ == "__main__":
    main()
