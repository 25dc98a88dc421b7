"""Runs a row's unit tests in a sandbox of their own, calling the solution in another.

It prints `started` once nothing can fail but by the solution's doing, and then its verdict as JSON.
"""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from baton.rewards.code.peer import TESTS_MODULE, Gone, Peer


class _Judge:
    """Counts the tests that pass. Once the solution has gone or its time is up, none does."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._peer = Peer(guarded=True)
        self._module = sys.modules[TESTS_MODULE] = ModuleType(TESTS_MODULE)
        self._module.__file__ = os.path.abspath(f"{TESTS_MODULE}.py")
        self.passed = 0
        self.total = 0
        self.failure = ""  # what the first test to fail raised
        self.timed_out = False
        exec(job["imports"], vars(self._module))

    def run(self) -> None:
        signal.signal(signal.SIGALRM, self._time_is_up)
        signal.setitimer(signal.ITIMER_REAL, self._job["timeout"], 0.1)  # again and again, past a bare `except`
        runner = {"script": self._script, "unittest": self._unittest, "pytest": self._pytest}[self._job["style"]]
        try:
            self._connect()
            runner()
        except BaseException as error:  # outside any one test, so the tests cannot be counted
            self._count(type(error).__name__)
            self.passed = 0
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _time_is_up(self, *_: object) -> None:
        self.timed_out = self._peer.is_gone = True
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals is not vars(self._module) and frame.f_code.co_name != "receive":
            frame = frame.f_back
        if frame.f_back:  # inside a test, and not in the runner's own work
            raise Gone

    def _connect(self) -> None:
        """The solution supplies only the names that it was asked for, so it cannot replace `abs` or `math`."""
        _, offered = self._peer.receive()
        names = {name: offered[name] for name in self._job["names"] if name in offered}
        if not names or not names.keys() >= set(self._job["required"]):
            raise NameError
        solution = sys.modules["solution"] = ModuleType("solution")
        vars(solution).update(names, __all__=[])
        for name, value in names.items():  # the prompt's helpers stay the tests' own, whatever the reply makes of them
            if name in self._job["required"] or name not in vars(self._module):
                setattr(self._module, name, value)

    def _count(self, failure: str | None) -> None:
        failure = "Gone" if self._peer.is_gone else failure
        self.total += 1
        self.passed += failure is None
        self.failure = self.failure or failure or ""

    def _execute(self, source: str) -> None:
        exec(compile(source, str(self._module.__file__), "exec"), vars(self._module))

    def _script(self) -> None:
        for source, is_test in self._job["steps"]:
            if not is_test:
                if not self._peer.is_gone:
                    self._execute(source)
                continue
            try:
                self._execute(source)
            except BaseException as error:
                self._count(type(error).__name__)
            else:
                self._count(None)

    def _unittest(self) -> None:
        unittest = importlib.import_module("unittest")
        self._script()
        for test in _flattened(unittest.defaultTestLoader.loadTestsFromModule(self._module)):
            result = unittest.TestResult()
            unittest.TestSuite([test]).run(result)
            if not result.wasSuccessful():
                self._count("Exception" if result.errors else "AssertionError")
            elif not result.skipped:
                self._count(None)

    def _pytest(self) -> None:
        """pytest finds the module among those that are imported already, with the solution's names in it."""
        pytest = importlib.import_module("pytest")
        self._script()
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        options = ["--assert=plain", "--tb=no", "--capture=no", "-q", "-p", "no:cacheprovider"]
        if pytest.main([*options, str(self._module.__file__)], [_Reports(self._count)]) not in (0, 1):
            raise RuntimeError


class _Reports:
    """A pytest plugin. A test that the data itself skips is not counted."""

    def __init__(self, count: Callable[[str | None], None]) -> None:
        self._count = count

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._count("AssertionError" if "AssertionError" in report.longreprtext else "Exception")
        elif report.passed and report.when == "call":
            self._count(None)


def _flattened(suite: Any) -> Iterator[Any]:
    for test in suite:
        yield from _flattened(test) if hasattr(test, "addTest") else [test]


def main() -> None:
    job = json.load(sys.stdin)
    with open(os.dup(1), "w") as verdict:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a test may print what the solution returned
        if job["style"] != "script":
            importlib.import_module(job["style"])
        judge = _Judge(job)
        print("started", file=verdict, flush=True)
        judge.run()
        json.dump([judge.passed, judge.total, "Timeout" if judge.timed_out else judge.failure], verdict)
    os._exit(0)
