"""The demo's reward."""

import re


def right_and_done(completion: str, answer: int, finish_reason: str) -> float:
    """1 if the last number is the sum and the model stopped by itself."""
    numbers = re.findall(r"\d+", completion)
    return float(finish_reason == "stop" and bool(numbers) and int(numbers[-1]) == answer)
