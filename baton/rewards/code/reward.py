"""The `code` reward: it runs a reply's program against the row's tests, and keeps the two in separate processes."""

import json
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from baton.errors import ConfigError
from baton.models.text.messages import BadRow
from baton.rewards.code import replies
from baton.rewards.code.layouts import COLUMNS, CallTests, StdioTests, read_tests
from baton.rewards.code.unit_tests import UnitTests
from baton.rewards.code.values import encode
from baton.rewards.sandboxed import SandboxedReward
from baton.sandbox import Outcome, SandboxError
from baton.sandbox.background import Background, module_files
from baton.types import Row

Case = TypeVar("Case")
Verdict = tuple[float, str]  # the share of the tests that passed, and what became of the first that did not

PASSED, WRONG, ERROR, OUT_OF_TIME = "passed", "wrong answer", "error", "the reward's timeout"
_SHARED = ("baton.rewards.code.values", "baton.rewards.code.peer")
_SOLUTION, _JUDGE = "baton.rewards.code.solution", "baton.rewards.code.judge"
_NEEDS_ONE_PROCESS = re.compile(r"\b(mock|monkeypatch|tmp_path|tmpdir|tempfile|asyncio)\b")
_IMPORT_SECONDS = 20  # for the libraries that unit tests import, on top of the time limit


@dataclass(kw_only=True)
class Code(SandboxedReward):
    """1 if the program passes every test, or with `scoring: fraction` the share that it passes."""

    timeout: float = 6.0
    scoring: Literal["all", "fraction"] = "all"
    max_tests: int | None = None
    tolerance: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tests is not None and self.max_tests < 1:
            raise ValueError("max_tests: expected at least 1, or null for all of them.")
        if not 0 <= self.tolerance < 1:
            raise ValueError("tolerance: expected at least 0 and less than 1.")

    def __call__(self, completion: str, row: Row, tests: Any = None, entry_point: Any = None) -> dict[str, Any] | None:
        deadline = time.monotonic() + self.seconds_for_a_call
        try:
            found = read_tests(_with_columns(row, tests, entry_point))
        except BadRow:  # the row was named before the run
            return None
        if isinstance(found, StdioTests):
            share, result = self._run_stdio(completion, found, deadline)
        elif isinstance(found, CallTests):
            share, result = self._run_calls(completion, found, deadline)
        else:
            share, result = self._run_unit_tests(completion, found, deadline)
        return {"score": share if self.scoring == "fraction" else float(share == 1), "code_result": result}

    def check_run(self, columns: Collection[str], key: str) -> None:
        known = [name for names in COLUMNS for name in names]
        if not set(known) & set(columns):
            raise ConfigError(
                f"{key}: no column holds tests. It looks for: {', '.join(known)}. "
                "To use another, give the reward `columns: {tests: NAME}`."
            )
        if self.timeout > self.seconds_for_a_call:
            raise ConfigError(f"{key}.timeout: this is for all of a row's tests, so raise it well above args.timeout.")
        self.check(f"{key}.args")

    def remark_on(self, name: str, row: Row, key: str) -> str:
        try:
            found = read_tests(row)
        except BadRow as problem:
            return f"'{name}' gives the row no score, since {str(problem).rstrip('.')}."
        if isinstance(found, UnitTests):
            if used := _NEEDS_ONE_PROCESS.search(found.source):
                return (
                    f"the tests use {used[0]}, so a correct program may fail them: '{name}' runs it in another sandbox "
                    "than the tests, and the two share no files, patches or event loop."
                )
            return f"'{name}' runs the tests {'as a script' if found.style == 'script' else f'with {found.style}'}."
        how = "a program's input and output" if isinstance(found, StdioTests) else "a function's arguments and result"
        return f"'{name}' reads each test as {how}."

    def _run_stdio(self, reply: str, tests: StdioTests, deadline: float) -> Verdict:
        code = replies.program_in(reply, replies.READS_INPUT)

        def run(case: tuple[str, str], seconds: float) -> str:
            outcome = replace(self, timeout=seconds).run(code, case[0])
            if not outcome.ok:
                return _failure(outcome)
            return PASSED if replies.same_output(outcome.stdout, case[1], self.tolerance) else WRONG

        return self._run_each(tests.cases, run, deadline)

    def _run_calls(self, reply: str, tests: CallTests, deadline: float) -> Verdict:
        code = replies.program_in(reply, replies.defines([tests.name]))

        def run(case: tuple[list[Any], list[Any]], seconds: float) -> str:
            job = json.dumps({"code": code, "name": tests.name, "args": [encode(arg, list) for arg in case[0]]})
            source = f"from {_SOLUTION} import call_once; call_once()"
            outcome = replace(self, timeout=seconds).run(source, job, files=module_files(_SOLUTION, *_SHARED))
            if not outcome.ok:
                return _failure(outcome)
            try:
                got = json.loads(outcome.stdout)
            except (ValueError, RecursionError):
                return ERROR
            return PASSED if any(replies.same_value(got, wanted, self.tolerance) for wanted in case[1]) else WRONG

        return self._run_each(tests.cases, run, deadline)

    def _run_each(self, cases: Sequence[Case], run: Callable[[Case, float], str], deadline: float) -> Verdict:
        """Each case has a fresh sandbox. Those that there is no time left for have failed."""
        if self.max_tests and len(cases) > self.max_tests:  # spread out, since the hard ones tend to come last
            cases = [cases[(i + 1) * len(cases) // self.max_tests - 1] for i in range(self.max_tests)]
        passed = 0
        failure = None
        for case in cases:
            seconds = min(self.timeout, deadline - time.monotonic())
            result = run(case, seconds) if seconds > 0 else OUT_OF_TIME
            if result == PASSED:
                passed += 1
                continue
            failure = failure or (OUT_OF_TIME if time.monotonic() > deadline else result)
            if self.scoring == "all":
                break
        return passed / len(cases), failure or PASSED

    def _run_unit_tests(self, reply: str, tests: UnitTests, deadline: float) -> Verdict:
        code = replies.program_in(reply, replies.defines(tests.required or tests.names))
        sandbox = replace(self, timeout=min(self.timeout + _IMPORT_SECONDS, max(deadline - time.monotonic(), 0.1)))
        solution = Background(
            sandbox,
            f"from {_SOLUTION} import serve; serve()",
            json.dumps({"sources": _sources(code, tests), "names": tests.names}),
            module_files(_SOLUTION, *_SHARED),
        )
        try:
            judge = sandbox.run(
                f"from {_JUDGE} import main; main()",
                json.dumps(vars(tests) | {"timeout": self.timeout}),
                files={**module_files(_JUDGE, *_SHARED), "test_solution.py": tests.source},
                channel=solution.channel,
            )
        finally:
            ending = solution.end()
        started, _, verdict = judge.stdout.partition("\n")
        if started != "started":
            raise SandboxError(f"The tests could not be started. {judge.limit or judge.stderr[-1000:]}")
        if not judge.ok:  # as when the solution returns an endless iterator
            return 0.0, _failure(judge)
        passed, total, failure = json.loads(verdict)
        if failure == "Gone" and ending.limit != "time":  # that one is from `end`
            return passed / total, _failure(ending)
        results = {"": PASSED if total else ERROR, "AssertionError": WRONG, "Timeout": "time limit"}
        return passed / max(total, 1), results.get(failure, ERROR)


def _with_columns(row: Row, tests: Any, entry_point: Any) -> Row:
    return row | {name: value for name, value in (("tests", tests), ("entry_point", entry_point)) if value is not None}


def _sources(code: str, tests: UnitTests) -> list[str]:
    """An indented reply continues the prompt's function. Any other replaces it, and keeps the prompt's imports."""
    if not tests.starter:
        return [code]
    first_line = next((line for line in code.split("\n") if line.strip()), "")
    if first_line.startswith((" ", "\t")):
        return [f"{tests.starter}\n{code}"]
    return [tests.starter, *(f"globals().pop({name!r}, None)" for name in tests.required), code]


def _failure(outcome: Outcome) -> str:
    if outcome.limit:
        return f"{outcome.limit} limit"
    return "memory limit" if outcome.stderr.rstrip().endswith("MemoryError") else ERROR
