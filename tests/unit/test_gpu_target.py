"""`make test-gpu` itself, as far as it goes without a GPU."""

import os
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from backend_suite import on_ranks
from harness import ROOT

target = SimpleNamespace(**runpy.run_path(str(ROOT / "tests/gpu/run.py")))

CASES = """
import pytest
def test_fast(record_property):
    record_property("speed", "3 tokens/s")
    print("peak 2 GiB")
def test_broken():
    assert 1 == 2
@pytest.mark.skip(reason="needs two GPUs")
def test_far():
    pass
"""
# What a plain image with torch and transformers lacks. None in sys.modules makes an import fail, and find_spec say None.
BARE_PYTEST = """
import sys, pytest
sys.modules.update(dict.fromkeys("ray pydantic pydantic_core mlflow vllm composer datasets trl openai boto3".split()))
sys.exit(pytest.main(sys.argv[1:]))
"""


def crash(scratch):
    os._exit(1)


def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    command = ["make", "test-gpu", f"FIGURES={tmp_path}/figures.md"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode
    assert "needs a CUDA GPU" in done.stderr
    assert not (tmp_path / "figures.md").exists()


def test_an_unknown_stage_is_refused_with_the_names_of_the_others():
    done = subprocess.run(["make", "test-gpu", "STAGES=layouts real"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode
    assert re.search("invalid choice: 'real'.*real_size.*tiny_models", done.stderr)


@pytest.mark.slow
def test_a_rank_that_crashes_fails_its_case_at_once():
    with pytest.raises(AssertionError, match=r"crashed.*\[1\]"):
        on_ranks(1, crash)


def test_the_file_has_the_figures_and_names_what_failed_or_was_skipped(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    stages = [target.Stage("Cases", [str(tmp_path)]), target.Stage("Other", ["tests/other"], ("no_such_module",))]
    assert target.run_all(stages, ["- Cards: one"], tmp_path / "figures.md") == 1
    text = (tmp_path / "figures.md").read_text()
    for expected in ["1 of 3 cases passed", "- speed: 3 tokens/s", "- printed: peak 2 GiB", "Failed: Cases."]:
        assert expected in text
    assert re.search("FAILED .*::test_broken`: assert 1 == 2", text)
    assert re.search("SKIPPED .*::test_far`: needs two GPUs", text)
    assert "SKIPPED `tests/other`: needs no_such_module" in text


@pytest.mark.slow
def test_its_cases_load_with_torch_and_transformers_alone():
    paths = [word for stage in target.stages() if not stage.needs for word in stage.arguments if "tests/" in word]
    command = [sys.executable, "-c", BARE_PYTEST, "--collect-only", "-q", *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    assert "test_baton_verify_passes[cuda-torch]" in done.stdout
