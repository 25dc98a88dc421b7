"""Runs beside the model's code, in its sandbox. It is trusted with nothing, and is never sent an expected value."""

import builtins
import json
import os
import sys
from contextlib import suppress
from typing import Any

from baton.rewards.code.peer import Gone, Peer
from baton.rewards.code.values import decode

# Solutions to LeetCode's problems use these without importing them.
_CUSTOMARY = """
from bisect import *; from collections import *; from functools import *; from heapq import *
from itertools import *; from math import *; from typing import *
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
"""


def serve() -> None:
    """Offers the tests whichever of their names the code defines, and then answers their calls."""
    job = json.load(sys.stdin)
    names = _load(job["sources"], {})
    peer = Peer(guarded=False)
    with suppress(Gone):
        peer.offer({name: names[name] for name in job["names"] if name in names})
        peer.receive()


def call_once() -> None:
    """Prints what the function returns, as JSON. What the code itself prints goes to stderr."""
    job = json.load(sys.stdin)
    with open(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        customary: dict[str, Any] = {}
        exec(_CUSTOMARY, customary)
        names = _load([job["code"]], customary)
        name = job["name"]
        function = getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]
        args = [decode(arg, list) for arg in job["args"]]
        answer.write(json.dumps(function(*args), default=_listed))


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _load(sources: list[str], customary: dict[str, Any]) -> dict[str, Any]:
    """The `customary` names are built-ins to the code, or a reply with no `factorial` would pass with math's."""
    sys.setrecursionlimit(20_000)
    module = sys.modules["solution"] = type(sys)("solution")
    vars(module)["__builtins__"] = customary | vars(builtins)
    for source in sources:
        exec(compile(source, "solution.py", "exec"), vars(module))
    return vars(module)
