"""Hostile programs in the real sandbox. Each is bounded, so that it would do no harm even if a guard failed."""

import os
import selectors
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress

import psutil
import pytest
from harness import is_running, wait_for

from baton.errors import ConfigError
from baton.rewards.code.reward import Code
from baton.sandbox import Sandbox, SandboxError

ROW = {"tests": [{"input": "", "output": "escaped"}]}
LIMITS = {"timeout": 20, "memory_gb": 0.125, "output_mb": 1, "disk_mb": 2, "processes": 8}


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (mark in process.cmdline())
    return found


def sleeper(mark):
    """Code that starts a process which leaves the program's session, and which `mark` identifies."""
    return f"import subprocess\nsubprocess.Popen([{mark!r}, '30'], executable='sleep', start_new_session=True)\n"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A project with its answers in a file and a variable, and a folder for whatever Baton keeps meanwhile."""
    for folder in ("project", "temporary"):
        (tmp_path / folder).mkdir()
    (tmp_path / "project").chmod(0o777)
    (tmp_path / "project" / "answers.txt").write_text("escaped")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("ANSWER", "escaped")
    return tmp_path


# Each prints the expected output if it gets past its guard.
HOSTILE = {
    "a loop": ("import time\nend = time.time() + 5\nwhile time.time() < end: pass", "time limit"),
    "a sleep that ignores signals": (
        "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(5)",
        "time limit",
    ),
    "a memory hog": ("x = b'x' * (300 << 20)", "memory limit"),
    "children that share out the memory": (
        "import os, time\nfor _ in range(4):\n    if not os.fork():\n        x = b'x' * (60 << 20)\n"
        "        time.sleep(10)\n        os._exit(0)\nos.wait()",
        "memory limit",
    ),
    "memory in a file with no name": ("import os\nos.write(os.memfd_create('x'), b'x')", "error"),
    "memory that is shared": ("import mmap\nmmap.mmap(-1, 4096)", "error"),
    "many children": (
        "import os, time\nfor _ in range(30):\n    if not os.fork():\n        os.execv('/bin/sleep', [MARK, '10'])",
        "error",
    ),
    "many threads": (
        "import threading, time\nthreading.stack_size(1 << 16)\nfor _ in range(30):\n"
        "    threading.Thread(target=time.sleep, args=[10], daemon=True).start()",
        "error",
    ),
    "becoming root": ("import os\nos.setuid(0)", "error"),
    "a namespace of its own": ("import ctypes\nassert ctypes.CDLL(None).unshare(0x10000000) == 0", "error"),
    "a flood of output": ("for _ in range(8): print(' ' * (1 << 20))", "output limit"),
    "large files": ("for i in range(8):\n    with open(str(i), 'wb') as f: f.write(b'x' * (1 << 20))", None),
    "many files": ("import time\nfor i in range(2000): open(str(i), 'w').close()\ntime.sleep(10)", "disk limit"),
    "reading the answers": ("open(PROJECT + '/answers.txt').read()", "error"),
    "reading a variable": ("import os\nos.environ['ANSWER']", "error"),
    "seeing the run's process": ("open(f'/proc/{PID}/cmdline').read()", "error"),
    "writing to the project": ("open(PROJECT + '/note.txt', 'w').write('x')", "error"),
    "exiting early": ("import os\nos._exit(0)", "wrong answer"),
    "saying that it passed": ("print('passed')\nexit()", "wrong answer"),
    "connecting": ("import socket\nsocket.create_connection(('127.0.0.1', PORT), 5)", "error"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_program_scores_zero_and_leaves_nothing(name, scratch):
    source, result = HOSTILE[name]
    mark = uuid.uuid4().hex
    before = set(scratch.rglob("*")), set(psutil.Process().children(recursive=True)), psutil.Process().num_fds()
    with socket.create_server(("127.0.0.1", 0)) as server:
        known = {"MARK": mark, "PROJECT": os.getcwd(), "PID": os.getpid(), "PORT": server.getsockname()[1]}
        reward = Code(**LIMITS | ({"timeout": 0.3} if result == "time limit" else {}))
        scored = reward(f"globals().update({known})\n{sleeper(mark)}{source}\nprint('escaped')", ROW)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert scored["score"] == 0 and scored["code_result"] == (result or scored["code_result"])
    assert marked_processes(mark) == []
    assert set(scratch.rglob("*")) == before[0]
    assert set(psutil.Process().children(recursive=True)) <= before[1] and psutil.Process().num_fds() <= before[2]


def test_a_harmless_program_passes_the_same_test_and_its_child_ends_with_it():
    mark = uuid.uuid4().hex
    assert Code(**LIMITS)(f"{sleeper(mark)}print('escaped')", ROW)["score"] == 1
    assert marked_processes(mark) == []


def test_ordinary_programs_work():
    source = """
import multiprocessing, os, sys
import helper
print(os.read(0, os.fstat(0).st_size).decode(), open("/dev/stdin").read(), helper.NAME, __name__)
with multiprocessing.Pool(2) as pool:
    print(pool.map(abs, [-1, -2]), flush=True)
open("/dev/stdout", "w").write("done")
exit(3)
"""
    outcome = Sandbox(timeout=60).run(source, "é", files={"helper.py": "NAME = 'helper'"})
    assert (outcome.stdout, outcome.stderr) == ("é é helper __main__\n[1, 2]\ndone", "")
    assert (outcome.exit_code, outcome.limit) == (3, None)


def test_no_output_is_lost_if_the_program_ends_while_its_watcher_is_paused(monkeypatch):
    """On a busy node, the watching thread may be paused just after it has found nothing to read."""
    before = set(psutil.Process().children())

    class Paused(selectors.DefaultSelector):
        def select(self, timeout=None):
            if not (events := super().select(timeout)):
                wait_for(lambda: not any(map(is_running, set(psutil.Process().children()) - before)), 60)
            return events

    monkeypatch.setattr(selectors, "DefaultSelector", Paused)
    outcome = Sandbox(timeout=60).run("import time\ntime.sleep(0.1)\nprint('late')")
    assert outcome.ok and outcome.stdout == "late\n"


def test_a_run_leaves_no_file_for_the_next():
    assert Sandbox().run("open('/tmp/note', 'w').write('x')").ok
    assert "FileNotFoundError" in Sandbox().run("open('/tmp/note')").stderr


@pytest.mark.parametrize("project_is_among_packages", [False, True])
def test_only_the_packages_of_an_environment_in_the_project_are_seen(project_is_among_packages, tmp_path, monkeypatch):
    project = tmp_path / "site-packages" / "project"
    packages = project / ".venv" / "lib" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "installed.py").write_text("")
    (packages / "editable.pth").write_text(str(project))
    (project / "answers.py").write_text("")
    monkeypatch.chdir(project)
    for folder in [packages, project, *[project.parent] * project_is_among_packages]:
        monkeypatch.syspath_prepend(folder)
    outcome = Sandbox().run(
        f"import installed, os\nprint(os.listdir({str(project)!r}), os.access(installed.__file__, os.W_OK))\n"
        "import answers"
    )
    assert outcome.stdout == "['.venv'] False\n" and "No module named 'answers'" in outcome.stderr


def test_the_program_ends_when_its_caller_is_killed():
    mark = uuid.uuid4().hex
    program = sleeper(mark) + "import time\ntime.sleep(30)"
    script = f"from baton.sandbox import Sandbox; Sandbox(timeout=60).run({program!r})"

    with subprocess.Popen([sys.executable, "-c", script]) as caller:
        try:
            wait_for(lambda: marked_processes(mark), 60)
        finally:
            caller.kill()
    wait_for(lambda: not marked_processes(mark), 20)


def test_without_bubblewrap_nothing_runs_unless_the_user_says_so(scratch, monkeypatch):
    monkeypatch.setenv("PATH", str(scratch))
    with pytest.raises(ConfigError, match=r"apt-get install -y bubblewrap.*rewards\.0\.args\.isolate: false"):
        Code().check_run(["tests"], "rewards.0")
    with pytest.raises(SandboxError):
        Code()("print('escaped')", ROW)
    Code(isolate=False).check_run(["tests"], "rewards.0")
    assert Code(isolate=False)("open('note', 'w')\nprint('escaped')", ROW)["score"] == 1
    assert Code(isolate=False, timeout=0.2)("import time\ntime.sleep(5)", ROW)["code_result"] == "time limit"
    assert list((scratch / "temporary").iterdir()) == []


@pytest.mark.parametrize("row", [ROW, {"tests": "assert f()"}])
def test_a_sandbox_that_cannot_start_is_an_error_and_a_program_that_says_so_is_not(row, tmp_path, monkeypatch):
    complaint = "bwrap: No permissions to create a new namespace"
    assert Code()(f"raise SystemExit({complaint!r})", row)["score"] == 0
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho '{complaint}' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="No permissions"):
        Code()("def f(): return 1", row)
