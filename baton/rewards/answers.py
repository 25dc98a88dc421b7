"""Built-in rewards that compare a reply with the row's answer."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from baton.rewards.shape import compiled

# A minus counts only where it cannot be a subtraction or a range. A comma counts only between groups of three digits.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)%])-[$€£]?)?(?P<digits>{_DIGITS})(?:/(?P<divisor>[1-9]\d*))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_POWER = re.compile(r"(?<=[a-z}])\^\{?\d\}?")  # of a unit
_MAX_DIGITS = 200


def last_number(text: str) -> Fraction | None:
    """The last number in `text`, or in its last box, exactly: 1,000, $1000.00 and 2000/2 are all 1000."""
    text = _POWER.sub("", [text, *_BOX.findall(text)][-1])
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


def math(completion: str, answer: Any) -> float | None:
    """1 if math-verify finds the two equal. The answer may be bare LaTeX, or a solution with a box or `#### 72`."""
    from math_verify import parse, verify

    text = "" if answer is None else str(answer).rpartition("####")[2].strip()
    if isinstance(answer, float):
        text = re.sub(r"e([+-]\d+)", lambda power: rf" \times 10^{{{int(power[1])}}}", text)
    delimited = re.search(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*\$", text, re.DOTALL)
    expected = text and parse(text if delimited else f"${text.lstrip('$')}$")
    return float(verify(expected, parse(completion))) if expected else None


@dataclass
class MultipleChoice:
    """1 if the reply chooses the answer, which is one of `letters` or a place among them, counted from 0."""

    letters: str = "ABCDEFGHIJ"

    def __post_init__(self) -> None:
        self.letters = self.letters.upper()
        if not self.letters.isalnum() or len(set(self.letters)) < max(2, len(self.letters)):
            raise ValueError("letters: expected two or more different letters or digits, such as ABCD.")
        one, wrap = f"[{self.letters}]", r"(?:[\s*_$(\[{\"']|\\text\w*|(?i:option|choice))*"
        lead = r"(?:\\boxed|<answer>|####|(?i:\b(?:answer|(?P<weak>option|choice))[*\s]*(?:is[*\s]*:?|:)))"
        hedge = rf"[)*]*\s*(?:or|and|/|,(?!\s*{one} (?:is|was)\b))\s*[(*]*(?!I[ ']){one}\b"
        # A small letter, like the word `I`, counts only where no word follows it.
        letter = rf"(?P<letter>(?!I(?: [a-z]|')){one}|(?i:{one})(?! *\w))\b(?P<hedge>{hedge})?"
        self._stated = re.compile(lead + wrap + letter)
        self._opening = re.compile(
            rf"[\s*(\[]*(?P<letter>(?i:{one}))(?:(?P<hedge>{hedge})|[*\]]*(?:[):]|\.(?!\w)|\n|\s*\Z))"
        )
        self._bracketed = re.compile(rf"\(({one})\)")

    def __call__(self, completion: str, answer: Any) -> float | None:
        expected = str(answer).strip(" ().\n").upper()
        if expected.isdecimal() and expected not in list(self.letters):
            expected = self.letters[int(expected) : int(expected) + 1]
        return float(self._chosen(completion) == expected) if expected in list(self.letters) else None

    def _chosen(self, completion: str) -> str | None:
        reply = completion.rpartition("</think>")[2]
        named = set(re.findall(rf"(?m)^[ *(]*([{self.letters}])[.):]", reply))
        opening = self._opening.match(reply) if len(named) < 2 else None  # a list of the options chooses none
        stated = sorted(
            self._stated.finditer(reply), key=lambda match: not match["weak"]
        )  # an `answer` outranks the rest
        if found := [opening, *stated][-1]:
            return None if found["hedge"] else found["letter"].upper()
        mentioned = set(self._bracketed.findall(reply))
        return mentioned.pop() if len(mentioned) == 1 else None


@dataclass
class ExactMatch:
    """1 if the reply, or the last match of `pattern` in it, is the answer or one of a list of answers."""

    pattern: str | None = None
    ignore_case: bool = False

    def __post_init__(self) -> None:
        self._pattern = None if self.pattern is None else compiled(self.pattern)
        if self._pattern and self._pattern.groups > 1:
            raise ValueError("pattern: at most one group can be the answer. Write the others as (?:...).")

    def __call__(self, completion: str, answer: Any) -> float | None:
        accepted = [self._plain(one) for one in (answer if isinstance(answer, list) else [answer]) if one is not None]
        found = self._pattern.findall(completion) if self._pattern else [completion]
        return float(bool(found) and self._plain(found[-1]) in accepted) if accepted else None

    def _plain(self, value: Any) -> str:
        text = " ".join(str(value).split())
        return text.casefold() if self.ignore_case else text
