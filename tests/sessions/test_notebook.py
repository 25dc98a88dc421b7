"""The tutorial in a real Jupyter kernel, whose own event loop is running, with a tiny model in place of SmolLM2."""

import json

import nbformat
import reference
from harness import ROOT
from nbclient import NotebookClient

BEFORE = """
import asyncio, os, signal, sys, psutil
asyncio.get_running_loop()
def surroundings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, os.getcwd(), psutil.Process().children(recursive=True)
at_first = surroundings()
"""
AFTER = """
now = surroundings()
assert now == at_first, (set(now[0].items()) ^ set(at_first[0].items()), now[1:], [p.cmdline() for p in now[3]])
assert after.sum() > before.sum()
"""


def test_the_tutorial_runs_and_leaves_no_variable_handler_or_process_behind(model_folder, tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder())
    notebook.cells = [nbformat.v4.new_code_cell(BEFORE), *notebook.cells, nbformat.v4.new_code_cell(AFTER)]
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    run = tmp_path / "runs/tutorial"
    metrics = reference.records(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5]
    assert ["best_value" in line for line in metrics] == [False] * 4 + [True]
    assert json.loads((run / "checkpoints/step-000005/commit.json").read_text())["state"] == {"phase": "done"}
    assert (run / "report.html").exists()
    assert len(reference.records(tmp_path / "runs/tutorial-step/metrics.jsonl")) == 2
