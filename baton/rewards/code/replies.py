"""Taking the program from a reply, and comparing what it gave with what was expected."""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from baton.models.text.thinking import final_text

_FENCE = re.compile(r"(?P<before>[^`]*)(?P<ticks>`{3,})[ \t]*(?P<language>[\w+#-]*)[^`]*")
_PYTHON = ("python", "python3", "py", "py3")
_DECIMAL = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")
READS_INPUT = r"\binput\b|\bstdin\b|\b(open|read)\(0"


def defines(names: list[str]) -> str:
    return rf"(?m)^[ \t]*(def|class)[ \t]+({'|'.join(map(re.escape, names))})\b"


def program_in(reply: str, sign: str) -> str:
    """The last Python block that matches the pattern `sign`, since an example of its use often follows a solution.

    With no such block it is the last one, and with no fence at all it is the whole reply.
    """
    text = final_text(reply)
    blocks = list(_blocks(text))
    if not blocks:
        return text
    if text.count("```") == 1 and not blocks[0][0] and re.search(sign, before := text.partition("```")[0]):
        return before  # the prompt opened the fence
    labelled = [code for language, code in blocks if language in _PYTHON]
    candidates = labelled or [code for language, code in blocks if not language] or [""]
    return next((code for code in reversed(candidates) if re.search(sign, code)), candidates[-1])


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each fenced block's language and code. One that is never closed runs to the end."""
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        opening = "```" in line and len(line) < 1000 and _FENCE.fullmatch(line)
        if not opening:
            continue
        code = []
        for inner in lines:
            closing = inner.rstrip().removesuffix("</answer>")
            if closing.endswith(opening["ticks"]):
                code.append(closing.rstrip("`"))
                break
            code.append(inner)
        is_in_list = opening["before"].isspace()
        yield opening["language"].lower(), textwrap.dedent("\n".join(code)) if is_in_list else "\n".join(code)


def same_output(got: str, expected: str, tolerance: float) -> bool:
    """Line by line and word by word. Blank lines and the amount of white space do not count."""
    lines, expected_lines = ([line.split() for line in text.splitlines() if line.strip()] for text in (got, expected))
    return len(lines) == len(expected_lines) and all(
        words == wanted
        or (len(words) == len(wanted) and all(_same_word(*pair, tolerance) for pair in zip(words, wanted)))
        for words, wanted in zip(lines, expected_lines)
    )


def _same_word(got: str, expected: str, tolerance: float) -> bool:
    if got == expected or not _DECIMAL.fullmatch(expected):
        return got == expected
    try:
        return same_value(float(got), float(expected), tolerance)
    except ValueError:
        return False


def same_value(got: Any, expected: Any, tolerance: float) -> bool:
    """For JSON values. Only an expected float is compared within the tolerance."""
    if isinstance(expected, float) and isinstance(got, int | float) and abs(got) < 1e308:
        return math.isclose(got, expected, rel_tol=tolerance, abs_tol=tolerance)
    if isinstance(expected, list) and isinstance(got, list):
        return len(got) == len(expected) and all(same_value(*pair, tolerance) for pair in zip(got, expected))
    if isinstance(expected, dict) and isinstance(got, dict):
        return got.keys() == expected.keys() and all(same_value(got[key], expected[key], tolerance) for key in got)
    return bool(got == expected)
