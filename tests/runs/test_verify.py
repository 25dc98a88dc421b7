"""`baton verify` on real workers: it passes good set-ups, and names each fault that is put into a trainer."""

import json
import os
import re

import pytest
from harness import ROOT, settings

from baton.cli import main
from baton.config.load import load_config
from baton.controller.verify.scratch import scratch_config

CHECKS = ["isolation", "trainer log-probs", "sampler log-probs", "gradient direction", "gradient scale"]
CHECKS += ["weight sync", "checkpoint reload"]

LEAKING_MASK = """
from baton.actors.train.policy import Policy
forward = Policy.forward
Policy.forward = lambda self, pack: forward(self, dataclasses.replace(pack, ends=pack.ends * 0 + len(pack.ends)))
"""
# The checksums agree, because the engine does hold what it was sent.
STALE_ENGINE = """
from baton.actors.train.backends.interface import Backend
weights, first = Backend.weights, []
def stale(*args, **kwargs):
    first[:] = first or [(names, tensor.clone()) for names, tensor in weights(*args, **kwargs)]
    return iter(first)
Backend.weights = stale
"""
WRONG_LOSS_SCALE = """
from baton.actors.train.objective import Objective
loss = Objective.loss
Objective.loss = lambda *args: loss(*args) / 2
"""
OUT_OF_MEMORY_IN_STEP_2 = """
from baton.actors.train.backends.torch_backend import TorchBackend
update, failures = TorchBackend.update, [MemoryError()] * 3
def failing(self, microbatches, step, *args):
    if step == 2 and failures:
        raise failures.pop()
    return update(self, microbatches, step, *args)
TorchBackend.update = failing
"""


def planted(fault, folder):
    """The `algorithm` section that makes each worker run this code."""
    code = f"import dataclasses, os\nfrom baton.algorithms.losses import k3\nif os.getpid() != {os.getpid()}:"
    (folder / "fault.py").write_text(code + fault.replace("\n", "\n    "))
    return {"kl_estimator": f"{folder}/fault.py:k3"}


@pytest.fixture
def verify(ray_cluster, tmp_path, capsys):
    """verify(model, **changes) gives the exit status, each check's verdict, and the errors."""

    def run(model, /, **changes):
        (tmp_path / "config.yaml").write_text(json.dumps(settings(tmp_path, model, **changes)))
        before = set(tmp_path.rglob("*"))
        status = main(["verify", str(tmp_path / "config.yaml")])
        assert {path for path in tmp_path.rglob("*") if "__pycache__" not in path.parts} == before
        output, errors = capsys.readouterr()
        print(output, errors)
        assert "Warning" not in output
        assert re.search(r"train: [\d,]+ tokens/s, and at most \d+\.\d GiB", output)
        return status, dict(re.findall(r"^  (\S.*?) +\S+e\S+ +\S+e\S+  (ok|FAILED)$", output, re.M)), errors

    return run


def test_two_ranks_in_bfloat16_pass(verify, model_folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "a-job's-own-run")
    algorithm = {"kl_coef": 0.1, "minibatches": 2, "normalizer": "episodes", "entropy_coef": 0.1}
    changes = {"train": {"replicas": 2}, "rollout": {"temperature": 0.7, "top_p": 0.8}, "algorithm": algorithm}
    model = model_folder()
    status, verdicts, _ = verify(model, **changes, model={"dtype": "bfloat16"})
    assert (status, verdicts) == (0, dict.fromkeys(CHECKS, "ok"))


def test_smaller_micro_batches_after_the_save_do_not_fail_the_reload(verify, model_folder, tmp_path):
    algorithm = planted(OUT_OF_MEMORY_IN_STEP_2, tmp_path)
    status, verdicts, _ = verify(model_folder(), algorithm=algorithm, model={"dtype": "bfloat16"})
    assert (status, verdicts) == (0, dict.fromkeys(CHECKS, "ok"))


def test_lora_with_no_sampler_passes(verify, model_folder):
    changes = {"lora": {"rank": 2}, "rollout": {"replicas": 0}, "train": {"step": "tests/tasks.py:varied"}}
    status, verdicts, _ = verify(model_folder("qwen3_moe"), **changes)
    assert (status, verdicts) == (0, dict.fromkeys(set(CHECKS) - {"sampler log-probs", "weight sync"}, "ok"))


@pytest.mark.parametrize(("overrides", "replicas"), [([], 0), (["rewards=[gsm8k]"], 1), (["rollout.http=true"], 1)])
def test_a_supervised_trial_has_only_the_replicas_that_its_run_has(tmp_path, overrides, replicas):
    with scratch_config(load_config(ROOT / "yamls/sft.yaml", [f"output_dir={tmp_path}", *overrides])) as trial:
        assert trial.rollout.replicas == replicas


def test_a_checkpoint_dir_that_cannot_be_used_is_refused_and_nothing_is_left(model_folder, tmp_path, capsys):
    config = settings(tmp_path, model_folder(), checkpoint={"dir": "nosuch://bucket/run"})
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert main(["verify", str(tmp_path / "config.yaml")]) == 2
    assert "checkpoint.dir: cannot be read" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "rows.jsonl"]


@pytest.mark.parametrize(
    ("fault", "failed", "message"),
    [
        (LEAKING_MASK, set(CHECKS) - {"sampler log-probs", "checkpoint reload"}, "check of isolation failed"),
        (STALE_ENGINE, {"weight sync"}, "the sampler does not have the new weights"),
        (WRONG_LOSS_SCALE, {"gradient scale"}, "The gradient is 0.5 times what it should be"),
    ],
    ids=["leaking mask", "stale engine", "wrong loss scale"],
)
def test_a_fault_fails_its_own_line(verify, model_folder, tmp_path, fault, failed, message):
    status, verdicts, errors = verify(model_folder(), algorithm=planted(fault, tmp_path))
    assert status == 1
    assert {name for name, verdict in verdicts.items() if verdict == "FAILED"} == failed
    assert message in errors
