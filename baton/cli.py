"""The command line. Nothing heavy is imported until the config has been read."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton.errors import BatonError, ConfigError, printable

_COMMANDS = {
    "train": "train, or resume the run in output_dir",
    "check": "check the config, data, rewards and resources without loading weights",
    "eval": "score model.name, or the run's trained model, on data.eval",
    "serve": "start only the rollout replicas and their OpenAI-compatible endpoints",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 2 bad config or data, 1 any other failure."""
    arguments = _parse(argv)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        (_report if arguments.command == "report" else _run)(arguments)
    except BatonError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="baton", description="Reinforcement learning for language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("config", nargs="?", help="a YAML file; on a job platform, its parameters by default")
        command.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.lr=1e-5")
        if name == "check":
            command.add_argument("--smoke", action="store_true", help="also train, transfer and save at full length")
        if name == "eval":
            command.add_argument("--trained", action="store_true", help="score output_dir/model, not model.name")
    summary = "write one HTML page about a run, finished or not"
    report = commands.add_parser("report", help=summary, description=summary)
    report.add_argument("run", type=Path, help="the run's output_dir")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="RUN/report.html by default")
    report.add_argument("--tokenizer", type=Path, metavar="PATH", help="a tokenizer.json, if the model's is not found")
    arguments, late = parser.parse_known_args(argv)  # argparse loses track of overrides that follow a flag
    if arguments.command == "report":
        return parser.parse_args(argv)
    if flags := [entry for entry in late if entry.startswith("-")]:
        parser.error(f"unrecognized argument {flags[0]}; write overrides as key=value")
    words = [word for word in (arguments.config, *arguments.overrides, *late) if word]
    has_file = words and ("=" not in words[0] or os.path.exists(words[0]))
    arguments.config, arguments.overrides = (words[0], words[1:]) if has_file else (None, words)
    return arguments


def _run(arguments: argparse.Namespace) -> None:
    from baton.commands import run_command
    from baton.config.load import load_config, platform_parameters

    config = load_config(arguments.config, arguments.overrides, platform_parameters())
    flags = {name: value for name, value in vars(arguments).items() if name in ("smoke", "trained")}
    run_command("evaluate" if arguments.command == "eval" else arguments.command, config, **flags)


def _report(arguments: argparse.Namespace) -> None:
    from baton.report.page import write_report

    path, notes = write_report(arguments.run.expanduser(), arguments.output, arguments.tokenizer)
    for note in notes:
        print(f"Warning: {printable(note)}", file=sys.stderr)
    print(f"Report: {path}")


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt
