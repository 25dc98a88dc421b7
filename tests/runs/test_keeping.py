"""A good run with its checkpoints on S3 is extended in ways that go wrong, and loses nothing."""

import fsspec
import pytest
import reference
from harness import LR, settings

import baton


@pytest.fixture(scope="module")
def good_run(ray_cluster, s3_bucket, model_folder, tmp_path_factory):
    checkpoint = {"every": 1, "keep": 1, "dir": f"{s3_bucket}/good/checkpoints", "export_dir": f"{s3_bucket}/good"}
    config = settings(tmp_path_factory.mktemp("good"), model_folder(), checkpoint=checkpoint)
    baton.train(config)
    return config


def stored(url):
    fs, path = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    return {name.removeprefix(f"{path}/"): data for name, data in fs.cat(fs.find(path)).items()}


def everything(config):
    return stored(f"{config['output_dir']}/model"), stored(config["checkpoint"]["export_dir"])


def test_s3_has_the_last_checkpoint_and_a_copy_of_the_model(good_run):
    model, on_s3 = everything(good_run)
    checkpoint = {f"checkpoints/step-000002/{name}" for name in ("commit.json", "rank-0.bin", "tensors.json")}
    assert on_s3.keys() == checkpoint | {f"model-000002/{name}" for name in model}
    assert all(on_s3[f"model-000002/{name}"] == data for name, data in model.items())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lr=1e30", "train.weight_decay=1e30"], "Step 3 made weights that are not finite"),
        (["train.lr=1e6"], "diverged.* goes on from the checkpoint of step 2"),
    ],
    ids=["not finite", "finite but ruined"],
)
def test_a_run_that_diverges_fails_and_leaves_the_model_and_the_good_checkpoint(good_run, overrides, message):
    before = everything(good_run)
    with pytest.raises(baton.BatonError, match=message):
        baton.train(good_run, ["train.steps=12", *overrides])
    assert everything(good_run) == before


def test_the_run_then_goes_on_as_if_nothing_had_happened(good_run, model_folder):
    baton.train(good_run, ["train.steps=3"])
    reference.check_run(good_run["output_dir"], model_folder(), LR)
    assert {name.split("/")[0] for name in stored(good_run["checkpoint"]["dir"])} == {"step-000003"}
