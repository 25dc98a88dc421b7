"""Whole runs of families that ask the most of loading, packing and export, recomputed with plain transformers."""

import peft
import pytest
import reference
import torch
import transformers
from backend_suite import start
from harness import settings

import baton
from baton.actors.train import export

pytestmark = pytest.mark.usefixtures("ray_cluster")

LR = 0.03


def check_sharing(folder):
    for line in reference.records(folder / "metrics.jsonl"):
        assert line["tokens/packed"] < 0.6 * line["tokens/unpacked"]


def test_a_hybrid_with_a_vision_tower_trains_on_two_ranks_and_is_exported_whole(model_folder, tmp_path):
    folder = model_folder("qwen3_5", stored="bfloat16")
    result = baton.train(settings(tmp_path, folder, train={"lr": LR, "replicas": 2, "activation_checkpointing": True}))
    reference.check_run(tmp_path / "run", folder, LR)
    check_sharing(tmp_path / "run")
    kind = transformers.AutoModelForImageTextToText
    towers = [reference.load(each, kind).model.visual.state_dict() for each in (folder, result.model_path)]
    assert reference.largest_difference(*towers) == 0


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_a_mixture_trains_with_lora_and_is_exported_in_both_forms(model_folder, tmp_path):
    """It has enough layers for peft to shorten their names to suffixes, which the experts have too."""
    folder, lora = model_folder("glm4_moe", stored="bfloat16", num_hidden_layers=4), {"rank": 4}
    result = baton.train(settings(tmp_path, folder, lora=lora, train={"lr": LR}))
    check_sharing(tmp_path / "run")

    (tmp_path / "start").mkdir()  # the seed decides the adapters that a run starts from
    for name, data in export.adapter_files(start(folder, lora=lora)[0], True, torch.float32):
        (tmp_path / "start" / name).write_bytes(data)
    model = peft.PeftModel.from_pretrained(reference.load(folder), tmp_path / "start", is_trainable=True).eval()
    reference.check_steps(tmp_path / "run", model, LR)
    expected = model.merge_and_unload().state_dict()
    assert reference.largest_difference(expected, reference.load(folder).state_dict()) > 1e-3

    adapted = peft.PeftModel.from_pretrained(reference.load(folder), result.model_path / "adapter")
    for found in (reference.load(result.model_path), adapted.merge_and_unload()):
        assert reference.largest_difference(found.state_dict(), expected) < 1e-5
