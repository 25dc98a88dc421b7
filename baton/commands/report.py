"""`baton report`: one HTML page about a run."""

import sys
from pathlib import Path

from baton.errors import printable
from baton.report.choosing import Wanted
from baton.report.page import write_report


def run(
    folder: Path,
    output: Path | None = None,
    tokenizer: Path | None = None,
    other: Path | None = None,
    wanted: Wanted | None = None,
) -> None:
    path, notes = write_report(folder, output, tokenizer, other=other, wanted=wanted)
    for note in notes:
        print(f"Warning: {printable(note)}", file=sys.stderr)
    print(f"Report: {path}")
