"""`make test-gpu`: runs every case that needs a GPU, and writes the figures. It installs and downloads nothing.

A test adds a figure with pytest's `record_property`, or by printing it.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ["torch", "triton", "transformers", "peft", "ray", "vllm", "composer"]


class Stage(NamedTuple):
    name: str
    arguments: list[str]
    needs: tuple[str, ...] = ()  # modules without which its files cannot be imported
    threads: int | None = None  # for torch in each process, which would otherwise take every core


def stages():
    """The small cases share the card, several at a time. Those that measure time or memory have it to themselves.

    Each file here is a stage of its own, because pytest gives its failures and figures only as it ends.
    """
    own = sorted(ROOT.glob("tests/gpu/test_*.py"), key=lambda path: (path.stem != "test_real_size", path))
    files = sorted(ROOT.glob("tests/core/test_*.py"))
    core = [str(path) for path in files if re.search("DEVICES|needs_gpu", path.read_text())]  # others may need pydantic
    workers = [f"--numprocesses={min(8, os.cpu_count())}"] if find_spec("xdist") else []
    return [
        *(Stage(path.stem.removeprefix("test_"), [str(path), "-k", "not [cpu"]) for path in own),
        Stage("tiny_models", [*core, "-k", "cuda or ipc or nccl or on_a_gpu", *workers], threads=1),
        Stage("vllm", ["tests/with_vllm/test_vllm.py::TestConformance"], ("vllm", "ray", "pydantic")),
        Stage("composer", ["tests/with_composer/test_composer.py", "-k", "cuda"], ("composer", "ray", "pydantic")),
    ]


def describe_machine():
    if find_spec("torch") is None:
        sys.exit(f"make test-gpu needs torch, which {sys.executable} lacks. Run `make install`, or set PYTHON.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"make test-gpu needs a CUDA GPU, and torch {torch.__version__} in {sys.executable} sees none.")
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    versions = [f"{name} {version}" for name in PACKAGES if (version := version_of(name))]
    return [
        "- Cards: " + ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards),
        f"- Versions: Python {platform.python_version()}, CUDA {torch.version.cuda}, {', '.join(versions)}",
        f"- Cores: {os.cpu_count()}",
    ]


def version_of(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def run_stage(stage):
    """Whether it passed, and its part of the report."""
    if missing := [name for name in stage.needs if find_spec(name) is None]:
        return True, [f"- SKIPPED `{stage.arguments[0]}`: needs {', '.join(missing)}"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
    variables |= {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}  # or each process would compile its imports
    variables |= {"OMP_NUM_THREADS": str(stage.threads)} if stage.threads else {}
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        options = [f"--junitxml={results}", "-o", "junit_family=legacy", "-o", "junit_logging=system-out"]
        command = [sys.executable, "-m", "pytest", "-q", "--timeout=300", f"--basetemp={scratch}/tests", *options]
        status = subprocess.call([*command, *stage.arguments], cwd=ROOT, env=variables)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    passed = [case for case in cases if outcome(case) is None]
    lines = [f"{len(passed)} of {len(cases)} cases passed in {time.perf_counter() - started:.0f} s.", ""]
    lines += [f"- FAILED: pytest ended with status {status}"] if status else []
    lines += filter(None, map(outcome, cases))
    return status == 0, lines + [line for case in cases for line in figures(case)]


def outcome(case):
    """A line for a case that did not pass."""
    for tag, word in {"failure": "FAILED", "error": "FAILED", "skipped": "SKIPPED"}.items():
        if (found := case.find(tag)) is not None:
            reason = textwrap.shorten(f"{found.get('message')} {found.text if not case.get('classname') else ''}", 300)
            return f"- {word} `{case.get('classname')}::{case.get('name')}`: {reason}"
    return None


def figures(case):
    found = [(each.get("name"), each.get("value")) for each in case.iter("property")]
    printed = [line for line in (case.findtext("system-out") or "").splitlines() if line and "- Captured" not in line]
    found += [("printed", "\n".join(printed))] if printed else []
    lines = ["", f"### {case.get('name')} ({float(case.get('time')):.0f} s)", ""] if found else []
    for name, value in found:
        lines += [f"- {name}:", "", textwrap.indent(value, " " * 6), ""] if "\n" in value else [f"- {name}: {value}"]
    return lines


def run_all(chosen, machine, path):
    """The file is written again after each stage, so a run that is cut short leaves what it had."""
    lines = ["# Figures of `make test-gpu`", "", *machine]
    path.parent.mkdir(parents=True, exist_ok=True)
    started, failed = time.perf_counter(), []
    for stage in chosen:
        has_passed, part = run_stage(stage)
        failed += [] if has_passed else [stage.name]
        lines += ["", f"## {stage.name}", "", *part]
        path.write_text("\n".join(lines) + "\n")
    verdict = f"Failed: {', '.join(failed)}." if failed else "Nothing failed."
    verdict += f" It took {time.perf_counter() - started:.0f} s."
    path.write_text("\n".join([*lines, "", verdict, ""]))
    print(*(line for line in lines if line.startswith(("- SKIPPED", "- FAILED"))), sep="\n")
    print(f"{verdict} The figures are in {path}.")
    return 1 if failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the Markdown file to write")
    by_name = {stage.name: stage for stage in stages()}
    parser.add_argument("--stages", nargs="*", choices=by_name, help="those to run, in this order; by default all")
    given = parser.parse_args()
    sys.exit(run_all([by_name[name] for name in given.stages or by_name], describe_machine(), given.figures))
