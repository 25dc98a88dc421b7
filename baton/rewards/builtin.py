"""Rewards that a config can name without a file."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

# A minus counts only where it cannot be a subtraction or a range. A comma counts only between groups of three digits.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)%])-[$€£]?)?(?P<digits>{_DIGITS})(?:/(?P<divisor>[1-9]\d*))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MAX_DIGITS = 200


def last_number(text: str) -> Fraction | None:
    """The last number in `text`, exactly: 1,000, $1000.00 and 2000/2 are all 1000."""
    for written, plain in (("\N{MINUS SIGN}", "-"), ("{,}", ","), (",\\!", ","), ("\\,", ","), ("\\$", "$")):
        text = text.replace(written, plain)
    matches = list(_NUMBER.finditer(_LATEX_FRACTION.sub(r"\1/\2", text)))
    if not matches or len(matches[-1][0]) > _MAX_DIGITS:
        return None
    value = Fraction(matches[-1]["digits"].replace(",", "")) / int(matches[-1]["divisor"] or 1)
    return -value if matches[-1]["minus"] else value


def gsm8k(completion: str, answer: Any) -> float | None:
    """1 if the completion's final number is the answer's. The answer may be a whole solution that ends in `#### 72`."""
    expected = Fraction(str(answer)) if type(answer) in (int, float) else last_number(str(answer))
    return None if expected is None else float(last_number(completion) == expected)


BUILT_IN: dict[str, Callable[..., Any]] = {"gsm8k": gsm8k}
