"""A whole run that starts from an earlier run's checkpoint."""

import shutil

import pytest
import reference
from harness import LR, settings
from saved_runs import contents, save_run

import baton
from baton.commands import export

pytestmark = [pytest.mark.usefixtures("ray_cluster"), pytest.mark.filterwarnings("ignore:torch.distributed is")]


def test_it_trains_on_that_step_resumes_without_the_earlier_run_and_exports_alike(model_folder, tmp_path):
    earlier = save_run(tmp_path / "earlier", model_folder())
    config = settings(tmp_path, f"{earlier}/checkpoints/step-000001")
    baton.train(config, ["train.steps=1"])
    shutil.rmtree(earlier)
    result = baton.train(config)
    reference.check_run(tmp_path / "run", str(tmp_path / "earlier/expected-1"), LR)

    trained = contents(result.model_path)
    shutil.rmtree(result.model_path)
    export.run((tmp_path / "run").rename(tmp_path / "moved"), tmp_path / "out")
    assert contents(tmp_path / "out").items() >= trained.items()
