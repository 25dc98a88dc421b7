"""Rows that reasoning-gym generates: `data.train: reasoning-gym:NAME`.

They are made in a child process with a fixed hash seed, since several generators iterate over sets of strings.
"""

import dataclasses
import hashlib
import itertools
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from baton.errors import ConfigError, nearest, one_line
from baton.support.extras import require

PREFIX = "reasoning-gym:"
INSTRUCTION = "Give your final answer between <answer> and </answer>."
_TRAIN_ROWS, _HELD_OUT_ROWS, _MAX_ROWS = 2000, 200, 10_000_000
_HELD_OUT_SHARE = 5  # one question in this many can only be held out, and the others can only be trained on
_MAX_MISSES = 200  # questions in a row that belong to the other split
_CHUNK = 500  # some generators make all their items in advance, or refuse a large size
_REFUSED = 3  # the child's exit status when its stderr ends with a message for the user


def generate(source: str, split: str, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """`options` holds `size`, `seed` and the generator's own. Any split but `train` is held out."""
    require("reasoning_gym", "reasoning-gym", source)
    held_out = split != "train"
    options = dict(options)
    size = options.pop("size", _HELD_OUT_ROWS if held_out else _TRAIN_ROWS)
    seed = options.pop("seed", 0)
    if type(size) is not int or not 1 <= size <= _MAX_ROWS:
        raise ConfigError(f"the option 'size' must be a whole number from 1 to {_MAX_ROWS:,}.")
    if type(seed) is not int:
        raise ConfigError("the option 'seed' must be a whole number.")
    job = {"name": source.removeprefix(PREFIX), "held_out": held_out, "size": size, "seed": seed, "options": options}
    with tempfile.TemporaryFile() as rows:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, json.dumps(job)],
            stdin=subprocess.DEVNULL,
            stdout=rows,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
            check=False,
        )
        if child.returncode:
            cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ConfigError(cause if child.returncode == _REFUSED else f"{source} could not be generated. {cause}")
        rows.seek(0)
        for _ in range(size):
            yield pickle.load(rows)


def rows_of(name: str, held_out: bool, size: int, seed: int, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A question's text alone decides its split, so the two never meet, whatever their sizes, seeds and options."""
    import numpy as np

    # Item i is made from seed + i, so neighbouring seeds would give almost the same rows.
    first_seed = random.Random(f"{seed} {held_out}").randrange(2**30)
    random.seed(first_seed)  # a few generators draw from the global generators
    np.random.seed(first_seed)
    chunks = (_dataset(name, first_seed + start, options) for start in itertools.count(0, _CHUNK))
    entries = itertools.chain.from_iterable(chunks)
    misses = made = 0
    while made < size:
        entry = next(entries)
        question = entry["question"]
        digest = int.from_bytes(hashlib.sha256(question.encode()).digest())
        if (digest % _HELD_OUT_SHARE == 0) != held_out:
            misses += 1
            if misses == _MAX_MISSES:
                raise ConfigError(f"with these options, {name} has too few distinct questions to split. Widen them.")
            continue
        misses = 0
        made += 1
        yield {
            "prompt": f"{question.rstrip()}\n\n{INSTRUCTION}",
            "question": question,
            "answer": _plain(entry["answer"]),
            "metadata": _plain(entry["metadata"]) | {"source_dataset": name},
            "options": options,
        }


def _dataset(name: str, seed: int, options: dict[str, Any]) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    if name == "composite":
        raise ConfigError("to mix reasoning-gym's data sets, make each one of the config's `tasks`.")
    if name not in DATASETS:
        raise ConfigError(f"reasoning-gym has no data set '{name}'.{nearest(name, DATASETS)}")
    known = [field.name for field in dataclasses.fields(DATASETS[name][1])]
    for option in options:
        if option not in known:
            raise ConfigError(f"{name} has no option '{option}'.{nearest(option, known)} It has: {', '.join(known)}.")
    try:
        return create_dataset(name, seed=seed, size=_CHUNK, **options)
    except Exception as error:  # each generator checks its options in its own way
        raise ConfigError(f"{name} refuses these options. {one_line(error)}") from None


def _plain(value: Any) -> Any:
    """Only Python's own types, so that reading a row imports nothing. Tuples stay tuples, which scorers tell apart."""
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, dict):
        keeps_keys = all(type(key) is int for key in value)
        return {key if keeps_keys else str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


if __name__ == "__main__":
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # some generators print
        try:
            for row in rows_of(**json.loads(sys.argv[1])):
                pickle.dump(row, output)
        except ConfigError as problem:
            sys.stdout.flush()
            print(f"\n{problem}", file=sys.stderr)
            sys.exit(_REFUSED)
