"""Built-in rewards that compare a reply with the row's answer."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from baton.models.text.thinking import final_text, mentions_mark
from baton.rewards.shape import compiled

# A minus counts only where it cannot be a subtraction or a range. A comma counts only between groups of three digits.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)%])-[$€£]?)?(?P<digits>{_DIGITS})(?:/(?P<divisor>[1-9]\d*))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_POWER = re.compile(r"(?<=[a-z}])\^\{?\d\}?")  # of a unit
_EXPONENT = re.compile(r"[-+]?\d{1,30}(\.\d{1,30})?[eE][-+]?\d{1,3}", re.ASCII)
_GROUPED = re.compile(r"[-$€£]*[0-9]{1,3}([^\S\n]|['\u2019])[0-9]{3}(\1[0-9]{3})*(\.[0-9]+)?")
_DIGIT_RUN = re.compile(r"[0-9]+(?:(?:[,.:/-]|[^\S\n])[0-9]+)*")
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


def _answer_text(answer: Any) -> str:
    """Nothing for an empty cell. pandas makes floats of a column of integers that has one, so 7.0 is 7."""
    if answer is None or answer != answer:
        return ""
    return str(int(answer) if isinstance(answer, float) and answer.is_integer() and abs(answer) < 2**53 else answer)


def _as_typed_plainly(answer: Any) -> str:
    """An answer, or what follows a solution's `####`, with a spreadsheet's `1 000` and `1.23E+11` written out."""
    text = _answer_text(answer).rpartition("####")[2].strip()
    if _EXPONENT.fullmatch(text):
        return f"{Decimal(text):f}"
    return re.sub(r"[\s'\u2019]", "", text) if _GROUPED.fullmatch(text) else text


def gsm8k(completion: str, answer: Any) -> float | None:
    """1 if the completion's final number is the answer's. The answer may be a whole solution that ends in `#### 72`."""
    text = _as_typed_plainly(answer)
    expected = None if _is_ambiguous(text) else last_number(text)
    return None if expected is None else float(last_number(final_text(completion)) == expected)


def _is_ambiguous(answer: str) -> bool:
    """Whether it ends in digits that are not one number: `3,5`, `1.234,5`, `1 1/2` or a date."""
    runs = _DIGIT_RUN.findall(answer)
    return bool(runs) and "\\boxed" not in answer and not re.fullmatch(rf"(?:{_DIGITS})(?:/[1-9]\d*)?", runs[-1])


def math_answer(answer: Any) -> str | None:
    """The answer as LaTeX for math-verify, if there is one."""
    if not (text := _as_typed_plainly(answer)):
        return None
    delimited = re.search(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*\$", text, re.DOTALL)
    return text if delimited else f"${text.lstrip('$')}$"


def math(completion: str, answer: Any) -> float | None:
    """1 if math-verify finds the two equal. The answer may be bare LaTeX, or a solution with a box or `#### 72`."""
    from math_verify import parse, verify

    expected = (latex := math_answer(answer)) and parse(latex)
    return float(verify(expected, parse(final_text(completion)))) if expected else None


@dataclass
class MultipleChoice:
    """1 if the reply chooses the answer, which is one of `letters` or a place among them, counted from 0."""

    letters: str = "ABCDEFGHIJ"

    def __post_init__(self) -> None:
        self.letters = self.letters.upper()
        if not self.letters.isalnum() or len(set(self.letters)) < max(2, len(self.letters)):
            raise ValueError("letters: expected two or more different letters or digits, such as ABCD.")
        one = f"[{self.letters}]"
        wrap = r"(?:[\s*_$(\[{\"']|\\text\w*|(?i:option|choice))*"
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
        expected = _answer_text(answer).strip(" ().\n").upper()
        if expected.isdecimal() and expected not in list(self.letters):
            expected = self.letters[int(expected) : int(expected) + 1]
        return float(self._chosen(completion) == expected) if expected in list(self.letters) else None

    def _chosen(self, completion: str) -> str | None:
        reply = final_text(completion)
        named = set(re.findall(rf"(?m)^[ *(]*([{self.letters}])[.):]", reply))
        opening = self._opening.match(reply) if len(named) < 2 else None  # a list of the options chooses none
        # The last match counts, and one that says `answer` outranks one that says `option` or `choice`.
        stated = sorted(self._stated.finditer(reply), key=lambda match: not match["weak"])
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
        answers = [one for one in (answer if isinstance(answer, list) else [answer]) if _answer_text(one).strip()]
        accepted = [self._plain(spelling) for one in answers for spelling in (one, _answer_text(one))]
        reply = completion if mentions_mark(self.pattern or "") else final_text(completion)
        found = self._pattern.findall(reply) if self._pattern else [reply]
        return float(bool(found) and self._plain(found[-1]) in accepted) if accepted else None

    def _plain(self, value: Any) -> str:
        text = " ".join(str(value).split())
        return text.casefold() if self.ignore_case else text
