"""Putting a model in a folder of the user's choice."""

import asyncio

import pytest
import tiny

from baton.controller.export import export_model
from baton.errors import BatonError, ConfigError
from baton.models.chat import ChatFormat


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def export(model_folder, tmp_path):
    def run(target, weights="new", run_name="run", files=("model.safetensors", "config.json")):
        config = tiny.config(model_folder(), checkpoint={"export_dir": str(tmp_path / "copies")})
        config.output_dir = str(tmp_path / run_name)

        async def write(folder):
            for name in files:
                (folder / name).write_text(weights)
            if weights == "cut short":
                raise OSError("No space left on device")

        asyncio.run(export_model(config, ChatFormat(config.model), write, target, 3))

    return run


def test_a_run_replaces_its_own_export_and_nothing_else(export, model_folder, tmp_path):
    target = tmp_path / "deep/best"
    export(target, "old", files=("model-00001.safetensors", "config.json"))
    (target / "own.py").write_text("mine")
    export(target)
    assert [file.read_text() for file in target.glob("*.safetensors")] == ["new"]
    (tmp_path / "code").mkdir()
    (tmp_path / "code/own.py").write_text("mine")
    before = contents(tmp_path)
    assert before["deep/best/own.py"] == b"mine"
    with pytest.raises(ConfigError, match="which this run did not export"):
        export(target, "other", run_name="other")
    with pytest.raises(ConfigError, match=r"holds own\.py"):
        export(tmp_path / "code", files=("own.py", "config.json"))
    with pytest.raises(ConfigError, match="it is a file"):
        export(target / "own.py")
    with pytest.raises(ConfigError, match="loads a model from there"):
        export(tmp_path / model_folder())
    with pytest.raises(BatonError, match="No space left"):
        export(target, "cut short")
    assert contents(tmp_path) == before


def test_only_the_runs_own_model_is_copied_to_the_export_dir(export, tmp_path):
    export(tmp_path / "elsewhere")
    assert not (tmp_path / "copies").exists()
    export(tmp_path / "run/model")
    assert contents(tmp_path / "copies/model-000003") == contents(tmp_path / "run/model") != {}
