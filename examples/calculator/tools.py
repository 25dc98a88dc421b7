"""A tool. The model sees its signature and docstring, and gets any exception back as text."""

import operator
from typing import Literal

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> str:
    """Work out one arithmetic operation.

    Args:
        a: The left operand.
        operation: What to do with the two.
        b: The right operand.
    """
    return f"{_OPERATIONS[operation](a, b):.15g}"
