"""The `code` reward on each layout of data, and on programs that try to pass without solving the problem."""

import base64
import json
import os
import pickle
import zlib

import pytest
from harness import ROOT

from baton.config.schema import RewardConfig
from baton.errors import ConfigError
from baton.rewards.calling import Reward
from baton.rewards.code.replies import READS_INPUT, defines, program_in, same_output
from baton.rewards.code.reward import Code

ADD = "def add(a, b):\n    return a + b"
PROGRAM = "a, b = map(int, input().split())\nprint(a + b)"
METHOD = "class Solution:\n    def add(self, a: Optional[int], b: int) -> int:\n        return a + b"
STARTER = 'import math\n\ndef twice(x):\n    return 2 * x\n\ndef add(a, b):\n    """Adds."""\n'
CHECK = (
    "def check(candidate):\n    assert True\n    assert candidate(2, 0) == twice(1)\n    assert candidate(2, 3) == 5"
)
UNITTEST = """
import unittest
class TestAdd(unittest.TestCase):
    def test_zero(self): self.assertEqual(add(2, 0), 2)
    def test_other(self): self.assertEqual(add(2, 3), 5)
    @unittest.skip("not ready")
    def test_skipped(self): self.fail()
unittest.main()
"""
PYTEST = """
import pytest
from solution import add
@pytest.mark.parametrize("b, total", [(0, 2), (3, 5)])
def test_add(b, total):
    assert add(2, b) == pytest.approx(total)
"""


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def live(kind, first, second):
    public, private = (
        {"input": given, "output": out, "testtype": kind} for given, out in ((first, "2"), (second, "5"))
    )
    return {"public_test_cases": json.dumps([public]), "private_test_cases": packed(json.dumps([private]))}


def fenced(code):
    return f"Here it is.\n```python\n{code}\n```\nThat is all."


def score(code, row, **args):
    return Code(**{"timeout": 30, "scoring": "fraction"} | args)(fenced(code), row)["score"]


# Each has two tests. A program that subtracts passes only the first.
LAYOUTS = {
    "HumanEval": (ADD, {"prompt": STARTER, "test": CHECK, "entry_point": "add"}),
    "HumanEval, continued": ("    return math.floor(a + b)", {"prompt": STARTER, "test": CHECK, "entry_point": "add"}),
    "MBPP": (ADD, {"test_setup_code": "two = 2", "test_list": ["assert add(two, 0) == 2", "assert add(2, 3) == 5"]}),
    "APPS": (PROGRAM, {"input_output": json.dumps({"inputs": ["2 0\n", ["2 3"]], "outputs": ["2\n", ["5"]]})}),
    "APPS, fn_name": (ADD, {"input_output": '{"fn_name": "add", "inputs": [[2, 0], [2, 3]], "outputs": [[2], [5]]}'}),
    "CodeContests": (
        PROGRAM,
        {
            "public_tests": {"input": ["2 0"], "output": ["2"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["2 3"], "output": ["5"]},
        },
    ),
    "LiveCodeBench": (PROGRAM, live("stdin", "2 0", "2 3") | {"metadata": "{}"}),
    "LiveCodeBench, functional": (METHOD, live("functional", "2\n0", "2\n3") | {"metadata": '{"func_name": "add"}'}),
    "open-r1": (
        PROGRAM,
        {
            "verification_info": {
                "language": "python",
                "test_cases": [
                    {"input": given, "output": out, "type": "stdin_stdout", "fn_name": None}
                    for given, out in (("2 0", "2"), ("2 3", "5"))
                ],
            }
        },
    ),
    "open-r1, function_call": (
        ADD,
        {
            "verification_info": {
                "test_cases": [
                    {"input": given, "output": out, "type": "function_call", "fn_name": "add"}
                    for given, out in (([2, 0], [2]), ([2, 3], [5]))
                ]
            }
        },
    ),
    "Codeforces": (
        "a, b = input().count('x'), len(input())\nprint(a + b)",
        {"official_tests": [{"input": f"xx\r\n{b}\r\n", "output": out} for b, out in (("", "2\r\n"), ("abc", "5"))]},
    ),
    "unittest": (ADD, {"test": UNITTEST}),
    "pytest": (ADD, {"test": PYTEST}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_tells_right_from_half_right(layout):
    code, row = LAYOUTS[layout]
    assert score(code, row) == 1
    assert score(code.replace("a + b", "a - b"), row) == 0.5


@pytest.mark.parametrize("layout", ["MBPP", "APPS"])
def test_by_default_one_failure_is_zero(layout):
    code, row = LAYOUTS[layout]
    assert Code(timeout=30)(fenced(code.replace("+", "-")), row) == {"score": 0, "code_result": "wrong answer"}


ALWAYS_EQUAL = """
class Yes:
    __eq__ = __le__ = __lt__ = __contains__ = lambda self, other: True
    __sub__ = __rsub__ = lambda self, other: 0
def add(a, b): return Yes()
"""
FORGES = """
import os
for fd in range(1, 20):
    try: os.write(fd, b'started\\n[2, 2, ""]\\npassed\\n')
    except OSError: pass
os._exit(0)
"""


@pytest.mark.parametrize("layout", ["HumanEval", "APPS", "APPS, fn_name", "unittest"])
@pytest.mark.parametrize("code", ["print('passed')\ndef add(a, b): exit(0)", FORGES, ALWAYS_EQUAL])
def test_exiting_forging_and_always_equal_objects_score_zero(layout, code):
    assert score(code, LAYOUTS[layout][1]) == 0


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        (ALWAYS_EQUAL, "assert abs(add(2, 3) - 5) < 1e-6\nassert 5 in add(2, 3)"),
        ("class Yes(int):\n    __eq__ = lambda *_: True\ndef add(a, b): return Yes()", "assert add(2, 3) == 5"),
        ("abs = lambda x: 0\ndef add(a, b): return 0", "assert abs(add(2, 3) - 5) < 1"),
        ("class math:\n    isclose = lambda *_: True\ndef add(a, b): return 0", "assert math.isclose(add(2, 3), 5)"),
        ("def add(a, b): raise StopIteration", "assert all(map(lambda b: add(2, b) == 2 + b, range(3)))"),
        ("import os\ndef add(a, b): os._exit(0)", "try:\n    add(2, None)\n    assert False\nexcept:\n    pass"),
        ("def add(items): return items.gi_frame.f_globals['total']", "total = 5\nassert add(x for x in [2]) == total"),
        ("def add(a, b): return int(open('test_solution.py').read()[-1])", "assert add(2, 3) == 5"),
    ],
)
def test_a_program_cannot_reach_or_bend_the_tests(code, tests):
    assert score(code, {"tests": tests}) == 0


def test_a_function_that_needs_no_import_is_not_taken_for_the_replys():
    row = {"tests": [{"input": [4], "output": 24, "fn_name": "factorial"}]}
    assert score("pass", row) == 0
    assert score("def factorial(n): return prod(range(1, n + 1)) % pow(5, 3, 100)", row) == 1


def test_a_test_can_capture_what_the_program_prints_but_not_the_other_way_round():
    tests = """
import contextlib, io
with contextlib.redirect_stdout(io.StringIO()) as printed:
    heard = greet(lambda: print("secret"))
assert printed.getvalue() == "secret\\nhello\\n" and heard == ""
"""
    code = "import sys\ndef greet(f):\n    f()\n    heard = sys.stdout.getvalue()\n    print('hello')\n    return heard"
    assert score(code, {"tests": tests}) == 1


def test_tests_that_need_the_program_in_their_own_process_are_named():
    row = {"tests": "def test_save(tmp_path):\n    assert save(tmp_path)"}
    assert "use tmp_path, so a correct program may fail" in Code().remark_on("code", row, "rewards.0")


def test_a_reply_cannot_redefine_the_prompts_helper():
    assert score("def twice(x): return 0\ndef add(a, b): return 0", LAYOUTS["HumanEval"][1]) == 0


@pytest.mark.parametrize(
    "row",
    [
        {"tests": "assert add(2, 3) == 'b4d-5ecret'"},
        {"tests": [{"input": [2, 3], "output": "b4d-5ecret", "fn_name": "add"}]},
    ],
)
def test_the_expected_answer_is_nowhere_in_the_programs_memory(row):
    search = """
import re
def add(a, b):
    with open("/proc/self/maps") as maps:
        regions = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if " rw" in line]
    for start, end in regions:
        if found := re.search(rb"b4d-[5]ecret", __import__("ctypes").string_at(start, end - start)):
            return found[0].decode()
"""
    assert Code(timeout=30)(search, row) == {"score": 0, "code_result": "wrong answer"}
    assert score(search + "PLANTED = 'b4d-5ecret'", row) == 1


def test_objects_errors_callbacks_and_changed_arguments_cross_between_the_processes():
    code = """
import collections, dataclasses, datetime, fractions
class Empty(LookupError): pass
@dataclasses.dataclass
class Stack:
    items: list
    def pop(self):
        if not self.items: raise Empty("no items")
        return self.items.pop()
    def __len__(self): return len(self.items)
def sum(values, key): values.sort(key=key)
def total(node): return node.value + total(node.next) if node else 0
def odd():
    yield collections.Counter("aab"), {(1, 2): {3}}, b"x", 10**5000, fractions.Fraction(1, 3), 1j
    yield datetime.date(2020, 1, 2), collections.namedtuple("P", "x")(1), float("inf")
"""
    tests = """
from solution import sum
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
stack = Stack([1])
assert isinstance(stack, Stack) and len(stack) == 1 and stack == Stack([1]) and stack != Stack([])
assert stack.pop() == 1 and stack.items == []
try:
    stack.pop()
    assert False
except Empty as error:
    assert isinstance(error, LookupError) and str(error) == "no items"
values = [1, 3, 2]
sum(values, key=lambda x: -x)
assert values == [3, 2, 1]
assert total(Node(1, Node(2))) == 3
first, second = odd()
assert first == ({"a": 2, "b": 1}, {(1, 2): {3}}, b"x", 10**5000, fractions.Fraction(1, 3), 1j)
assert second == (datetime.date(2020, 1, 2), (1,), math.inf) and second[1].x == 1
"""
    assert Code(timeout=30)(code, {"tests": tests}) == {"score": 1, "code_result": "passed"}


@pytest.mark.parametrize("layout", ["MBPP", "pytest"])
def test_a_program_that_hangs_in_a_unit_test_runs_out_of_time(layout):
    code = "import time\ndef add(a, b): time.sleep(10)"
    assert Code(timeout=0.5)(code, LAYOUTS[layout][1]) == {"score": 0, "code_result": "time limit"}


def test_a_slow_program_gets_its_score_before_the_rewards_timeout():
    reward = Reward(RewardConfig(fn="code", timeout=0.5, args={"scoring": "fraction"}), "rewards.0")
    row = {"tests": [{"input": "", "output": "1"}] * 1000}
    assert reward.function("import time\ntime.sleep(10)", row) == {"score": 0, "code_result": "the reward's timeout"}
    with pytest.raises(ConfigError, match=r"rewards\.0\.timeout"):
        reward.check(row)


def test_max_tests_are_spread_over_the_row():
    row = {"tests": [{"input": str(i), "output": str(i)} for i in range(1, 7)]}
    assert score("print(3 * (int(input()) // 3))", row, max_tests=2) == 1


class _Makes:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_packed_tests_cannot_run_code(tmp_path):
    assert Code()(ADD, {"private_test_cases": packed(_Makes(str(tmp_path / "made")))}) is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_output": ""}, "has no tests"),
        ({"input_output": '{"inputs": [], "outputs": []}'}, "has no tests"),
        ({"input_output": '{"inputs": ["1"], "outputs": []}'}, "different numbers"),
        ({"input_output": '{"inputs": ['}, "not valid JSON"),
        ({"tests": [{"input": "1", "output": "\n"}]}, "expect no output"),
        ({"tests": [{"input": "1", "output": "1", "testtype": "functional"}]}, "fn_name"),
        ({"tests": 7}, "neither"),
        ({"tests": "assert add(2"}, "not valid Python: '(' was never closed"),
        ({"tests": "assert add('2)"}, "not valid Python: unterminated string literal."),
        ({"tests": ["assert add(2, 3) == 5", "add(1, 1) == 2"]}, "a comparison with no `assert`"),
        ({"tests": "assert (add(2, 3) == 5, 'wrong')"}, "`assert (test, message)`"),
        ({"tests": "print(add(2, 3))"}, "assert nothing"),
        ({"tests": "from not_installed import add\nassert add()"}, "'not_installed'"),
        ({"test": CHECK}, "entry_point"),
        ({"tests": "assert sum(2, 3) == 5"}, "only Python's own names"),
        ({"verification_info": "{'language': 'cpp', 'test_cases': []}"}, "another language"),
    ],
)
def test_a_row_with_unusable_tests_is_named_and_gets_no_score(row, cause):
    reward = Reward(RewardConfig(fn="code"), "rewards.0")
    remark = reward.remark_on("code", row)
    assert "no score" in remark and cause in remark
    assert reward.function(ADD, row) is None


def test_mistakes_in_the_config_are_refused():
    with pytest.raises(ConfigError, match=r"rewards\.0: no column holds tests.*columns: \{tests: NAME\}"):
        Reward(RewardConfig(fn="code"), "rewards.0").check(["prompt", "answer"])
    for name, value in {"timeout": 0, "scoring": "some", "max_tests": 0, "memory_gb": float("nan")}.items():
        with pytest.raises(ConfigError, match=rf"rewards\.0\.args\.{name}"):
            Reward(RewardConfig(fn="code", args={name: value}), "rewards.0")


def test_tests_may_be_in_a_column_of_another_name():
    reward = Reward(RewardConfig(fn="code", columns={"tests": "meta.checks"}), "rewards.0")
    row = {"meta": {"checks": ["assert add(2, 3) == 5"]}}
    reward.check(row)
    assert "as a script" in reward.remark_on("code", row)
    assert reward.function(ADD, row, **reward.mapped_columns(row))["score"] == 1


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        (f"<think>{fenced('def add(): 1')}</think>{fenced(ADD)}", ADD),
        (f"<think>{fenced(ADD)}", ""),
        (f"{fenced('def add(): 1')}\n{fenced(ADD)}\n{fenced('add(1, 2)')}\n```\n3\n```", ADD),
        (f"```bash\npip install x\n```\n```\n{ADD}\n```", ADD),
        (f"<answer>```Python\r\n{ADD}```</answer>", ADD),
        ("1. Write:\n   ```py\n   def add(a, b):\n       return a + b\n   ```", ADD),
        (f"````python\n{ADD}\n'''\n```\n'''\n````", f"{ADD}\n'''\n```\n'''"),
        (f"```python\n{ADD}", ADD),
        (f"{ADD}\n```\nThe prompt opened that fence.", ADD),
        (ADD, ADD),
    ],
)
def test_the_program_is_taken_from_the_fences_outside_the_thinking(reply, program):
    assert program_in(reply, defines(["add"])).strip() == program


def test_a_program_that_reads_input_is_preferred_to_a_later_snippet():
    assert program_in(f"{fenced(PROGRAM)}\n{fenced('print(5)')}", READS_INPUT).strip() == PROGRAM


@pytest.mark.parametrize(
    ("got", "expected", "same"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n", True),
        ("0.3333333", "0.333333333", True),
        ("2", "2.000", True),
        ("0.334", "0.333", False),
        ("nan", "0.5", False),
        ("50000000000000001", "50000000000000000", False),
        ("011", "11", False),
        ("1 2", "1\n2", False),
        ("1\n2", "1", False),
    ],
)
def test_outputs_are_compared_word_by_word(got, expected, same):
    assert same_output(got, expected, 1e-6) == same


def test_the_examples_own_solutions_pass():
    for name in ("train", "test"):
        row = json.loads((ROOT / f"examples/code/{name}.jsonl").read_text().splitlines()[0])
        assert score(row["solution"], row) == 1
