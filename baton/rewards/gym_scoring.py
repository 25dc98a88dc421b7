"""Calls reasoning-gym's scorers, in a reward's process or as a server inside a sandbox. It imports none of Baton."""

import ast
import functools
import json
import os
import pickle
import re
import signal
import socket
import sys
from typing import Any

# A reply that these scorers evaluate would run beside the expected answer, and could read it or forge its score.
_EVAL_A_LIST = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
_PARSE_A_FORMULA = (
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
)
_FUNCTIONS = r"a?(sin|cos|tan|cot|sec|csc)h?|arc(sin|cos|tan)|exp|log|ln|sqrt|[Aa]bs|pi"
_FORMULA_PART = re.compile(rf"[0-9]+\.?[0-9]*|\.[0-9]+|\b({_FUNCTIONS}|[A-Za-z])\b|[-+*/^()\s]", re.ASCII)


@functools.cache
def _scorer(name: str, options: str) -> Any:
    """Some scorers read the data set's options, so it is made with them."""
    from reasoning_gym import create_dataset

    return create_dataset(name, **json.loads(options) | {"seed": 0, "size": 10}).score_answer


def score(name: str, options: str, entry: dict[str, Any], answer: str) -> float:
    """Some scorers raise at an answer that they cannot parse. That is a 0, unless the row's own answer fails too."""
    scorer = _scorer(name, options)
    try:
        return float(scorer(answer, entry))
    except Exception:
        scorer(entry["answer"], entry)
        return 0.0


def _guarded_score(name: str, options: str, entry: dict[str, Any], answer: str) -> float:
    """A list must be a literal, and a formula may hold only numbers, letters, operators and common functions."""
    if name in _EVAL_A_LIST:
        vars(sys.modules[_scorer(name, options).__module__])["eval"] = ast.literal_eval
    if name in _PARSE_A_FORMULA and _FORMULA_PART.sub("", answer):
        answer = "?"  # which scores as any other text that does not parse
    return score(name, options, entry, answer)


def serve() -> None:
    """Scores each answer in a fork of its own. One that takes too long, as 9**9**9**9 does, scores 0."""
    import reasoning_gym  # noqa: F401

    with socket.socket(fileno=int(os.environ["CHANNEL_FD"])) as channel, channel.makefile("rb") as jobs:
        channel.sendall(b"ready\n")
        while jobs.peek(1):
            result = _score_in_fork(*pickle.load(jobs)) or "[0, null]"
            channel.sendall(f"{result}\n".encode())


def _score_in_fork(job: dict[str, Any], seconds: float) -> str:
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                result: list[Any] = [_guarded_score(**job), None]
            except Exception as error:
                result = [None, repr(error)[:500]]
            os.write(writing, json.dumps(result).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return text
