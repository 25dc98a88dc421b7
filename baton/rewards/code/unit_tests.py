"""Reading a row's unit tests without running them: what counts as one test, and which names the solution supplies."""

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Literal

from baton.models.text.messages import BadRow
from baton.sandbox.bubblewrap import package_folders

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LIBRARIES = {name: name for name in (*sys.stdlib_module_names, "pytest", "numpy")} | {"np": "numpy"}


@dataclass
class UnitTests:
    style: Literal["script", "unittest", "pytest"]
    source: str
    steps: list[tuple[str, bool]]  # each statement, and whether it is a test
    imports: str  # trusted code that runs before the solution is connected
    names: list[str]  # what the solution may supply
    required: list[str]  # what it must supply
    starter: str = ""  # the prompt's own code, which a reply may continue


def read_unit_tests(source: str, entry_point: str | None, starter: str = "", reference: str = "") -> UnitTests:
    """`starter` and `reference` count only if they are Python. Raises BadRow if the tests could not judge a program."""
    tree = _checked_tree(source)
    if not _defined(starter):
        starter = ""
    style = _style(tree)
    body = list(_statements(tree.body, style == "script"))
    if style == "script":
        body = _with_check_called(body, entry_point)
        tree = ast.Module(body, [])
    checkers = _checkers(body)
    steps = [(ast.unparse(node), style == "script" and _is_test(node, checkers)) for node in body]
    if style == "script" and not any(is_test for _, is_test in steps):
        raise BadRow("nothing calls its tests. A `check(candidate)` needs the column 'entry_point'")

    required = [entry_point.partition("(")[0]] if entry_point else []  # LeetCode's is `Solution().method`
    solutions_own = {*required, *_imported_from_solution(tree), *_defined(reference)}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - solutions_own
    libraries = {name: _LIBRARIES[name] for name in used & _owners(tree) & _LIBRARIES.keys() - _assigned(tree)}
    _check_installed([*libraries.values(), *_imported_modules(tree), *([style] if style != "script" else [])])
    imports = "".join(f"import {module} as {name}\n" for name, module in libraries.items())
    imports += "".join(f"{ast.unparse(node)}\n" for node in body if _is_library_import(node))
    supplied = used - {*vars(builtins), *libraries, "solution"}
    if not supplied and not solutions_own:
        raise BadRow("its tests use only Python's own names. The column 'entry_point' can name the model's function")
    return UnitTests(style, source, steps, f"{starter}\n{imports}", sorted(supplied | solutions_own), required, starter)


def _checked_tree(source: str) -> ast.Module:
    tree = _parse(source)
    if not any(map(_asserts, ast.walk(tree))):
        raise BadRow("its tests assert nothing")
    for node in tree.body:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
            raise BadRow("one of its tests is a comparison with no `assert`, which a wrong answer would pass")
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple):
            raise BadRow("one of its tests is `assert (test, message)`, which a wrong answer would pass")
    return tree


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
        try:
            return ast.parse(source)
        except SyntaxError as error:  # without its line, so that rows with the same mistake are named together
            raise BadRow(
                f"its tests are not valid Python: {re.split(r' [(]detected| on line', error.msg)[0]}"
            ) from None
        except (ValueError, RecursionError, MemoryError):
            raise BadRow("its tests are not valid Python") from None


def _parsed(source: str) -> ast.Module | None:
    try:
        return _parse(source)
    except BadRow:
        return None


def _defined(source: str) -> set[str]:
    tree = _parsed(source)
    return {node.name for node in tree.body if isinstance(node, _DEFINITIONS)} if tree else set()


def _style(tree: ast.Module) -> Literal["script", "unittest", "pytest"]:
    """Test functions that the file calls by itself make it a script."""
    called = {_called_name(node) for node in ast.walk(tree)}
    style: Literal["script", "unittest", "pytest"] = "script"
    for node in tree.body:
        prefix = "Test" if isinstance(node, ast.ClassDef) else "test"
        if isinstance(node, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in node.bases):
            style = "unittest"
        elif isinstance(node, _DEFINITIONS) and node.name.startswith(prefix) and node.name not in called:
            return "pytest"
    return style


def _statements(body: list[ast.stmt], is_script: bool) -> Iterator[ast.stmt]:
    """Without the calls that start a test runner, and without assertions such as HumanEval's `assert True`."""
    for node in body:
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
            yield from _statements(node.body, is_script) if is_script else ()
        elif isinstance(node, ast.Assert) and isinstance(node.test, ast.Constant) and node.test.value:
            continue
        elif not (isinstance(node, ast.Expr) and ast.unparse(node).startswith(("unittest.main(", "pytest.main("))):
            yield node


def _with_check_called(body: list[ast.stmt], entry_point: str | None) -> list[ast.stmt]:
    """HumanEval defines `check(candidate)`. Its body is laid out as a script, so that each assertion is one test."""
    check = next((node for node in body if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    is_called = any(_called_name(node) == "check" for statement in body for node in ast.walk(statement))
    if check is None or is_called or not entry_point or len(check.args.args) != 1:
        return body
    if _parsed(f"candidate = {entry_point}") is None:
        raise BadRow("its entry_point is not a Python name")
    outer = [
        node for statement in check.body if not isinstance(statement, _DEFINITIONS) for node in ast.walk(statement)
    ]
    if any(isinstance(node, ast.Return | ast.Nonlocal) for node in [*outer, *_nonlocals(check)]):
        return body + ast.parse(f"check({entry_point})").body
    binding = ast.parse(f"{check.args.args[0].arg} = {entry_point}").body
    return [*(node for node in body if node is not check), *binding, *_statements(check.body, True)]


def _nonlocals(tree: ast.AST) -> list[ast.AST]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Nonlocal)]


def _checkers(body: list[ast.stmt]) -> set[str]:
    """The tests' own functions that assert, by themselves or through one another."""
    found: set[str] = set()
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    while more := {node.name for node in functions if node.name not in found and _checks(node, found)}:
        found |= more
    return found


def _is_test(statement: ast.stmt, checkers: set[str]) -> bool:
    """Any other statement is set-up, without which no test counts."""
    return not isinstance(statement, _DEFINITIONS) and _checks(statement, checkers)


def _checks(statement: ast.stmt, checkers: set[str]) -> bool:
    return any(_asserts(node) or _called_name(node) in checkers for node in ast.walk(statement))


def _asserts(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert | ast.Raise) or _called_name(node).startswith(("assert", "raises", "fail"))


def _called_name(node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    return str(getattr(node.func, "id", None) or getattr(node.func, "attr", ""))


def _owners(tree: ast.Module) -> set[str]:
    """The names that have an attribute taken, as `math` has in `math.isclose`."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return {node.value.id for node in attributes if isinstance(node.value, ast.Name)}


def _assigned(tree: ast.Module) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _imported_from_solution(tree: ast.Module) -> Iterator[str]:
    aliases = {"solution"} | {
        node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.name == "solution"
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            yield from (alias.name for alias in node.names if alias.name != "*")
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in aliases:
            yield node.attr


def _imported_modules(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]


def _is_library_import(node: ast.stmt) -> bool:
    is_import = isinstance(node, ast.Import | ast.ImportFrom)
    return is_import and not {"solution", "__future__"} & set(_imported_modules(node))


def _check_installed(modules: Collection[str]) -> None:
    for module in sorted(set(modules) - sys.stdlib_module_names - {"solution"}):
        if not module or PathFinder.find_spec(module, package_folders()) is None:
            raise BadRow(f"its tests need '{module:.40}', which is not installed. The model's code is named `solution`")
