"""The commands, on Ray. Each recorded property is a figure of `make test-gpu`."""

import json
import shutil
import time
from importlib.util import find_spec

import pytest
import reference
from harness import settings

from baton.cli import main

MISSING = [name for name in ("ray", "pydantic", "mlflow") if find_spec(name) is None]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")]


@pytest.fixture(
    params=["torch", pytest.param("vllm", marks=pytest.mark.skipif(not find_spec("vllm"), reason="needs vllm"))]
)
def command(request, ray_cluster, workload, tmp_path, capsys, record_property):
    """command(name) runs it on the workload with the planned memory settings, and returns what it printed."""
    config = settings(
        tmp_path,
        workload.folder,
        model={"dtype": workload.dtype},
        rollout={"engine": request.param, "generations_per_prompt": workload.generations},
        train={"steps": workload.steps, "prompts_per_step": workload.prompts, "optimizer": "adamw", "lr": 1e-5},
        checkpoint={"every": None},
        cluster={"device": workload.device, "max_restarts": 0},
    )
    config["rollout"]["max_new_tokens"] = workload.new_tokens
    rows = [{"prompt": f"What is number {number}? " * (1 + number % 9)} for number in range(80)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "config.yaml").write_text(json.dumps(config))

    def run(name):
        started = time.perf_counter()
        status = main([name, str(tmp_path / "config.yaml")])
        output, errors = capsys.readouterr()
        record_property(f"baton {name}, {time.perf_counter() - started:.0f} s", output + errors)
        assert status == 0, output + errors
        return output

    yield run
    shutil.rmtree(tmp_path / "run/model", ignore_errors=True)  # pytest keeps its folders, and this one is large


def test_a_run_takes_its_steps_and_the_sides_agree(command, workload, tmp_path, record_property):
    command("train")
    steps = reference.records(tmp_path / "run/metrics.jsonl")
    for step in steps:
        times = ", ".join(f"{name[5:]} {value:.2f} s" for name, value in step.items() if name.startswith("time/"))
        record_property(f"step {step['step']}", f"{times}, log-prob gap {step['logprob_error/mean']:.1e}")
    assert len(steps) == workload.steps
    assert max(step["logprob_error/mean"] for step in steps) < workload.gap
    assert min(step["grad_norm"] for step in steps) > 0


def test_baton_verify_passes(command):
    assert "checks passed" in command("verify")
