"""`baton report`: one HTML page about a run."""

import sys
from pathlib import Path

from baton.errors import printable
from baton.report.page import write_report


def run(folder: Path, output: Path | None = None, tokenizer: Path | None = None) -> None:
    path, notes = write_report(folder, output, tokenizer)
    for note in notes:
        print(f"Warning: {printable(note)}", file=sys.stderr)
    print(f"Report: {path}")
