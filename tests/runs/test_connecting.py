"""Opening and closing the controller's side of the cluster, as sessions do, in a real Jupyter kernel."""

import os

import nbclient
import nbformat
from harness import ROOT, settings

SETUP = """
import asyncio, gc, os, signal, sys
from contextlib import ExitStack
import psutil
from baton.config.load import load_config
from baton.controller.cluster.launch import on_first_node

def open_session(**env):
    stack = ExitStack()
    connect = stack.enter_context(on_first_node(load_config(SETTINGS | {"env": env})))
    stack.enter_context(connect())
    return stack

def state():
    return dict(os.environ), gc.get_threshold(), signal.getsignal(signal.SIGTERM), psutil.Process().children(True)

def run_task():
    import ray
    return psutil.Process(ray.get(ray.remote(lambda: os.getpid()).remote()))

asyncio.get_running_loop()
os.environ["SHARED"] = "user"
before = state()
"""
OVERLAPPING = """
first = open_session(SHARED="first", FIRST="1")
second = open_session(SHARED="second")
assert [child.name() for child in psutil.Process().children()].count("raylet") == 1
first.close()
assert (os.environ["SHARED"], os.environ.get("FIRST")) == ("second", None)
open_session(SHARED="third").close()
assert os.environ["SHARED"] == "second"
everyone = [run_task(), *psutil.Process().children(True)]
"""
CLOSING = """
second.close()
assert state() == before
assert [p for p in everyone if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
"""
AGAIN = """
with open_session():
    assert run_task() not in everyone
assert state() == before
"""


def test_sessions_share_one_ray_close_in_any_order_and_leave_nothing_behind(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("RAY_", "MLFLOW_", "GRPC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    cells = [f"SETTINGS = {settings(tmp_path, 'unused')!r}", SETUP, OVERLAPPING, CLOSING, AGAIN]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=300)  # raises if a cell does


def test_a_ray_that_the_caller_started_is_left_running(ray_cluster, tmp_path):
    import ray

    from baton.config.load import load_config
    from baton.controller.cluster.launch import on_first_node

    with on_first_node(load_config(settings(tmp_path, "unused"))) as connect, connect():
        reference = ray.put("kept")
    assert ray.get(reference) == "kept"
