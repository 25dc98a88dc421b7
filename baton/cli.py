"""The command line. Each command imports what it needs only once its arguments have been read, so help is quick."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.errors import BatonError, ConfigError, printable
from baton.support.run_state import read_run_state

_OVERVIEW = """\
to begin:
  baton init my-task && cd my-task
  baton train config.yaml

`baton COMMAND --help` has each command's options and examples.
The exit status is 0 when done, 2 for a bad config or bad data, and 1 for any other failure."""


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 when done, 2 for a bad config or bad data, and 1 for any other failure."""
    arguments = _parse(argv)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        arguments.handler(arguments)
    except BatonError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt as interrupt:
        print(" ".join(["Stopped.", *getattr(interrupt, "__notes__", [])]), file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="baton",
        description="Post-training for language models: reinforcement learning, SFT and distillation.",
        epilog=_OVERVIEW,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show Baton's version and exit")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")

    def add(
        name: str, handler: Callable[[argparse.Namespace], None], summary: str, details: str, *examples: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {details}", 78),
            epilog="\n  ".join(["examples:", *(f"baton {name} {example}" for example in examples)]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(handler=handler)
        if handler is _run_with_config:
            command.add_argument("config", nargs="?", help="a YAML file; on a job platform, its parameters by default")
            command.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.lr=1e-5")
        return command

    init = add(
        "init",
        _init,
        "write a small task that runs, to start from",
        "It is a config, a reward function and two data files. No file is ever overwritten.",
        "my-task",
    )
    init.add_argument("folder", type=_path, metavar="DIR", help="the folder to write in, which is made if needed")

    check = add(
        "check",
        _run_with_config,
        "check the config, data, rewards and resources",
        "It reports every problem that it finds, shows the first prompt as the model will see it, and plans the "
        "run's memory.",
        "config.yaml",
        "config.yaml --smoke train.replicas=8",
        "config.yaml --device-memory 80GB",
    )
    check.add_argument("--smoke", action="store_true", help="also train, transfer and save once, at full length")
    check.add_argument("--device-memory", metavar="SIZE", help="plan for GPUs of this size, with no cluster")

    add(
        "verify",
        _run_with_config,
        "prove this model, layout and hardware against plain transformers",
        "It samples a few groups, trains, syncs, saves and reloads, and prints each figure against its limit. It "
        "writes no run folder.",
        "config.yaml",
        "config.yaml train.replicas=8 train.context_parallel=2",
    )

    add(
        "train",
        _run_with_config,
        "train, or resume the run in output_dir",
        "Ctrl-C or SIGTERM saves a checkpoint, and the same command goes on from it. The final model is written to "
        "output_dir/model.",
        "config.yaml",
        "config.yaml train.lr=1e-5 output_dir=runs/slower",
        "config.yaml model.name=runs/sft/checkpoints/step-000050",
    )

    evaluate = add(
        "eval",
        _run_with_config,
        "score a model on data.eval",
        "The figures and episodes go in a new folder under output_dir/evals.",
        "config.yaml --trained",
        "config.yaml model.name=runs/sums/checkpoints/step-000012 eval.generations=8",
    )
    evaluate.add_argument("--trained", action="store_true", help="score output_dir/model instead of model.name")

    export = add(
        "export",
        _export,
        "write a checkpoint as a Hugging Face model or a PEFT adapter",
        "It needs no GPU or cluster, and only reads the run, which may be finished, stopped or still training.",
        "runs/sums -o sums-model",
        "runs/sums --step 50 --dtype bfloat16 -o sums-50",
        "runs/lora --adapter -o my-adapter",
    )
    export.add_argument("run", type=_path, metavar="RUN", help="the run's output_dir")
    export.add_argument("-o", "--output", type=_path, metavar="DIR", required=True, help="the folder to write")
    which = export.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, metavar="N", help="a kept step; the newest by default")
    which.add_argument(
        "--best",
        dest="step",
        action="store_const",
        const="best",
        help="the best step, by checkpoint.keep_highest or checkpoint.keep_lowest",
    )
    export.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="float32 by default; bfloat16 is half the size, but rounds away small updates",
    )
    export.add_argument("--adapter", action="store_true", help="write only a LoRA run's adapter, unmerged")
    export.add_argument("--base-model", metavar="PATH", help="the model that the run began with, if it has moved")

    report = add(
        "report",
        _report,
        "write one HTML page about a run",
        "It shows the curves, events and sample episodes of a run, finished or not, and can compare it with another.",
        "runs/sums",
        "runs/sums runs/slower -o sums.html",
        "runs/mixture --task sums --ending length --max-reward 0",
    )
    report.add_argument("run", type=_path, metavar="RUN", help="the run's output_dir")
    report.add_argument("other", type=_path, nargs="?", metavar="OTHER", help="a second run, to compare it with")
    report.add_argument(
        "-o", "--output", type=_path, metavar="FILE", help="by default RUN/report.html, or RUN/compare.html for two"
    )
    report.add_argument("--tokenizer", type=_path, metavar="PATH", help="a tokenizer.json, if the model's is not found")
    filters = report.add_argument_group("search the episode files, and show only episodes with")
    filters.add_argument("--task", metavar="NAME", help="this task of a mixture")
    filters.add_argument("--ending", help="this ending, such as stop or length")
    filters.add_argument("--min-reward", type=float, metavar="X", help="this reward or more")
    filters.add_argument("--max-reward", type=float, metavar="X", help="this reward or less")

    add(
        "serve",
        _run_with_config,
        "serve the model on OpenAI-compatible endpoints",
        "It starts only the rollout replicas, prints their URLs, and runs until it is stopped.",
        "config.yaml",
        "config.yaml model.name=runs/sums/model rollout.replicas=2",
    )
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, leftover = parser.parse_known_args(argv)  # argparse loses track of overrides that follow a flag
    if arguments.handler is not _run_with_config:
        return parser.parse_args(argv)
    if flags := [entry for entry in leftover if entry.startswith("-")]:
        parser.error(f"unrecognized argument {flags[0]}; write overrides as key=value")
    words = [word for word in (arguments.config, *arguments.overrides, *leftover) if word]
    has_file = words and ("=" not in words[0] or os.path.exists(words[0]))
    arguments.config = words.pop(0) if has_file else None
    arguments.overrides = words
    return arguments


class _ShowVersion(argparse.Action):
    """Looks the version up only when it is asked for, since that is slow in a large environment."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata

        try:
            print(f"baton {metadata.version('baton-rl')}")
        except metadata.PackageNotFoundError:
            print("baton (not installed, so it has no version)")
        parser.exit()


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _run_with_config(arguments: argparse.Namespace) -> None:
    from baton.commands import run_command
    from baton.config.load import load_config, platform_parameters

    config = load_config(arguments.config, arguments.overrides, platform_parameters())
    flags = {name: value for name, value in vars(arguments).items() if name in ("smoke", "trained", "device_memory")}
    try:
        run_command("evaluate" if arguments.command == "eval" else arguments.command, config, **flags)
    except KeyboardInterrupt as interrupt:
        if arguments.command == "train" and (advice := _how_to_export(config.output_dir)):
            interrupt.add_note(advice)
        raise


def _how_to_export(run: str) -> str | None:
    """For a run that was stopped, if it has a checkpoint."""
    with suppress(OSError, ConfigError):
        if step := (read_run_state(Path(run)) or {}).get("saved"):
            command = shlex.join(["baton", "export", run, "-o", f"{Path(run).resolve().name}-step-{step}"])
            return printable(f"To get the model of step {step}, run: {command}")
    return None


def _init(arguments: argparse.Namespace) -> None:
    from baton.commands import init

    init.run(arguments.folder)


def _export(arguments: argparse.Namespace) -> None:
    from baton.controller.cluster import env_vars

    with env_vars.with_defaults():  # the libraries read these variables as they are imported
        from baton.commands import export

        export.run(
            arguments.run, arguments.output, arguments.step, arguments.dtype, arguments.adapter, arguments.base_model
        )


def _report(arguments: argparse.Namespace) -> None:
    from baton.commands import report
    from baton.report.choosing import Wanted

    wanted = Wanted(arguments.task, arguments.ending, arguments.min_reward, arguments.max_reward)
    report.run(arguments.run, arguments.output, arguments.tokenizer, arguments.other, wanted)


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt
