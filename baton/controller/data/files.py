"""Which files of a folder hold a split."""

import re
from pathlib import Path

from baton.errors import ConfigError

JSON, TABLE, PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
SUFFIXES = (*JSON, *TABLE, *PARQUET)

_SPLIT_WORDS = {
    "train": r"train(ing)?",
    "test": r"test(ing)?",
    "validation": r"val(id(ation)?)?",
    "dev": r"dev",
    "eval": r"eval(uation)?",
    "holdout": r"h[eo]ld ?out",
}
_SPLITS = {split: re.compile(rf"\b(?:{word})(?:sets?|data|split)?\b") for split, word in _SPLIT_WORDS.items()}


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def split_files(folder: Path, split: str) -> tuple[list[Path], list[Path]]:
    """The data files that are named after the split, and the others.

    If none is named after any split, all of them are `train`. Names that could mean either are refused.
    """
    names = {file: file.relative_to(folder) for file in sorted(folder.rglob("*")) if suffix(file) in SUFFIXES}
    names = {file: name for file, name in names.items() if not any(part[0] in "._" for part in name.parts)}
    labels = {file: _splits_named(name) for file, name in names.items()}
    common = next((name for name, pattern in _SPLITS.items() if pattern.fullmatch(split.lower())), None)
    if common is None:  # such as fold1 or train_sft
        wanted = set(re.findall(r"[a-z0-9]+", split.lower()))
        files = [file for file, name in names.items() if wanted <= set(re.findall(r"[a-z0-9]+", str(name).lower()))]
    else:
        files = [file for file in names if common in labels[file]]
        if mixed := [file for file in files if _mixes_train_and_held_out(labels[file])]:
            raise _ambiguous(folder, [names[file] for file in mixed], split)
        if not files and common == "train" and not any(labels.values()):
            files = list(names)
            if doubtful := _perhaps_held_out(list(names.values())):
                raise _ambiguous(folder, doubtful, split)
    if not files:
        held = f" It has: {listed(list(names.values()))}. Name the file itself." if names else ""
        raise ConfigError(f"{folder} has no JSONL, JSON, Parquet or CSV file with '{split}' in its name.{held}")
    chosen = set(files)
    return files, [file for file in names if file not in chosen]


def listed(files: list[Path], most: int = 8) -> str:
    return ", ".join(map(str, files[:most])) + (f" and {len(files) - most:,} more" if len(files) > most else "")


def _words(name: str) -> str:
    """`myTrain2.csv` has the words my, train and csv."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def _splits_named(name: Path) -> set[str]:
    """A folder that names several, such as train_test_split, says nothing about the files in it."""
    *folders, own = ({split for split, word in _SPLITS.items() if word.search(_words(part))} for part in name.parts)
    return own.union(*(splits for splits in folders if len(splits) == 1))


def _mixes_train_and_held_out(splits: set[str]) -> bool:
    return "train" in splits and len(splits) > 1


def _perhaps_held_out(names: list[Path]) -> list[Path]:
    """Of files with no split's name as a word. `latest` and `retrieval` are harmless, unless beside a `mytrain`."""
    beside_train = any("train" in str(name).lower() for name in names)
    pattern = r"test|val|dev" if beside_train else r"\b(test|valid|eval)"
    doubtful = [name for name in names if re.search(pattern, _words(str(name)))]
    return doubtful if len(doubtful) < len(names) else []


def _ambiguous(folder: Path, names: list[Path], split: str) -> ConfigError:
    return ConfigError(
        f"in {folder}, the names do not tell whether {listed(names)} is part of '{split}'. "
        "Name the file itself, or put each split's files in a folder of their own and name that."
    )
