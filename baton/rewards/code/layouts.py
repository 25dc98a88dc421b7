"""Finding a row's tests in the columns where the common data sets keep them."""

import base64
import io
import json
import pickle
import re
import zlib
from dataclasses import dataclass
from typing import Any, NoReturn

from baton.models.text.messages import BadRow, parse_cell
from baton.rewards.code.unit_tests import UnitTests, read_unit_tests
from baton.types import Row

# Tests are read from the first group of which the row fills a column, and from all of that group's columns.
COLUMNS = (
    ("tests",),
    ("verification_info",),  # open-r1's verifiable-coding-problems
    ("official_tests",),  # open-r1's codeforces
    ("input_output",),  # APPS and TACO
    ("public_test_cases", "private_test_cases"),  # LiveCodeBench
    ("public_tests", "private_tests", "generated_tests"),  # CodeContests
    ("test_list", "challenge_test_list"),  # MBPP
    ("test",),  # HumanEval
    ("test_cases",),
)
_MAX_UNPACKED_BYTES = 256 << 20
_PACKED = re.compile(r"eJ[A-Za-z0-9+/]{16,}={0,2}")  # zlib's header in base64


@dataclass
class StdioTests:
    cases: list[tuple[str, str]]  # what the program reads, and what it should print


@dataclass
class CallTests:
    name: str
    cases: list[tuple[list[Any], list[Any]]]  # the arguments, and the results that are accepted


Tests = StdioTests | CallTests | UnitTests


def read_tests(row: Row) -> Tests:
    """Raises BadRow, with the rest of a sentence about the row, if its tests cannot judge a program."""
    columns = next((names for names in COLUMNS if any(_is_filled(row.get(name)) for name in names)), None)
    if columns is None:
        raise BadRow("it has no tests")
    items = [item for name in columns if _is_filled(row.get(name)) for item in _items(row[name], name)]
    if not items:
        raise BadRow("it has no tests")
    if all(isinstance(item, str) for item in items):
        return _unit_tests(items, row)
    if not all(isinstance(item, dict) and "input" in item and "output" in item for item in items):
        raise BadRow(f"its '{columns[0]}' holds neither Python tests nor pairs of 'input' and 'output'")
    name = items[0].get("fn_name") or _function_name(row)
    kinds = {str(item.get("testtype") or item.get("type") or "") for item in items}
    if name and not any(kind.startswith("stdin") for kind in kinds):
        return _call_tests(str(name), items)
    if any(kind.startswith("function") for kind in kinds):
        raise BadRow("its tests call a function, and no 'fn_name' says which")
    cases = [(_as_text(item["input"]), _as_text(item["output"])) for item in items]
    if not any(expected.strip() for _, expected in cases):
        raise BadRow("its tests expect no output, so an empty program would pass")
    return StdioTests(cases)


def _is_filled(cell: Any) -> bool:
    return cell is not None and cell == cell and cell != ""


def _items(cell: Any, column: str) -> list[Any]:
    """One column's tests: pieces of Python, or pairs."""
    if isinstance(cell, str):
        text = cell.strip()
        if _PACKED.fullmatch(text):
            text = _unpacked(text)
        if not text.startswith(("[", "{")):
            return [cell] if text else []
        try:
            cell = parse_cell(text, column)
        except BadRow:
            raise BadRow(f"its '{column}' is not valid JSON, or holds a number of over 4,300 digits") from None
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, dict):
        return [cell]
    if not str(cell.get("language") or "python").lower().startswith("py"):
        raise BadRow("its tests are for another language than Python")
    if "test_cases" in cell:
        return _items(cell["test_cases"] or [], column)
    inputs, outputs = cell.get("inputs", cell.get("input")), cell.get("outputs", cell.get("output"))
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        return [cell] if cell else []
    if len(inputs) != len(outputs):
        raise BadRow(f"its '{column}' has different numbers of inputs and outputs")
    shared = {"fn_name": cell.get("fn_name"), "is_apps": "inputs" in cell}
    return [{"input": given, "output": expected, **shared} for given, expected in zip(inputs, outputs)]


class _TextUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("Only text is expected, and anything else could run code.")


def _unpacked(text: str) -> str:
    """LiveCodeBench's private tests are JSON text, pickled, compressed and in base64."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES)
        return str.strip(_TextUnpickler(io.BytesIO(data)).load())
    except Exception:  # a damaged pickle raises almost anything
        raise BadRow(f"its packed tests are not text of at most {_MAX_UNPACKED_BYTES >> 20} MiB") from None


def _function_name(row: Row) -> Any:
    metadata = row.get("metadata")
    if isinstance(metadata, str) and "func_name" in metadata:
        metadata = parse_cell(metadata, "its 'metadata'")
    in_metadata = metadata.get("func_name") if isinstance(metadata, dict) else None
    return next(filter(_is_filled, (row.get("fn_name"), row.get("entry_point"), in_metadata)), None)


def _unit_tests(pieces: list[str], row: Row) -> UnitTests:
    def text(column: str) -> str:
        return row[column] if isinstance(row.get(column), str) else ""

    imports = _items(row["test_imports"], "test_imports") if _is_filled(row.get("test_imports")) else []
    source = "\n".join([*map(str, imports), text("test_setup_code"), *pieces])
    return read_unit_tests(source, text("entry_point").strip() or None, text("prompt"), text("code"))


def _as_text(value: Any) -> str:
    """APPS has some as lists of lines. Codeforces has Windows line ends, which `input` would keep."""
    if value is None or isinstance(value, dict):
        raise BadRow("one of its tests has no text for its input or output")
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    return text.replace("\r\n", "\n")


def _call_tests(name: str, items: list[dict[str, Any]]) -> CallTests:
    if not name.isidentifier():
        raise BadRow("its function's name is not a Python name")
    cases = []
    is_apps = all(item.get("is_apps") or item.get("type") == "function_call" for item in items)  # open-r1's copy of it
    # APPS wraps the results of some problems in a list.
    may_be_wrapped = is_apps and all(isinstance(item["output"], list) and len(item["output"]) == 1 for item in items)
    for item in items:
        args, expected = item["input"], item["output"]
        try:
            if isinstance(args, str):  # LiveCodeBench has one argument on each line, and all is JSON text
                args = [json.loads(line) for line in args.split("\n") if line.strip()]
                expected = json.loads(expected) if isinstance(expected, str) else expected
            args, expected = json.loads(json.dumps([args, expected]))
        except (ValueError, TypeError, RecursionError):
            raise BadRow("one of its tests has arguments or a result that are not JSON") from None
        if not isinstance(args, list):
            raise BadRow("one of its tests does not give its arguments as a list")
        if is_apps:
            args = list(map(_with_integer_keys, args))
        cases.append((args, [expected, expected[0]] if may_be_wrapped else [expected]))
    return CallTests(name, cases)


def _with_integer_keys(value: Any) -> Any:
    """JSON has made text of them."""
    if isinstance(value, dict) and all(re.fullmatch(r"-?[0-9]{1,18}", key) for key in value):
        return {int(key): item for key, item in value.items()}
    return value
