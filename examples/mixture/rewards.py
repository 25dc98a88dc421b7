"""The rewards of the two tasks. Each also asks that the model stopped by itself."""

import re


def ends_on_number(completion: str, answer: int, finish_reason: str) -> float:
    return float(finish_reason == "stop" and re.findall(r"\d+", completion)[-1:] == [str(answer)])


def ends_on_word(completion: str, answer: str, finish_reason: str) -> float:
    return float(finish_reason == "stop" and re.findall(r"[a-z]+", completion.lower())[-1:] == [answer])
