import pytest
import tiny

from baton.commands.check import _probe_paths
from baton.controller.cluster.placement import Placement
from baton.controller.preflight.paths import rope_warnings


def placed(engine):
    return Placement(engine, ["a replica"], ["a trainer"], colocated=False)


def test_check_gives_the_path_of_each_model_and_of_the_engine(check, model_folder):
    models = {"model": {"name": model_folder("lfm2")}, "reference": {"name": model_folder("bloom")}}
    _, checked, problems = check(algorithm={"kl_coef": 0.1}, **models)
    assert not problems
    assert _probe_paths(checked, placed("torch")) == {
        "policy": "prefix trees with recurrent state",
        "reference": "one sequence at a time, which is slow, because its attention cannot be replaced",
        "engine": "batches",
    }
    assert _probe_paths(checked, placed("vllm"))["engine"] == "vLLM's Lfm2ForCausalLM"


@pytest.mark.parametrize(
    ("engine", "max_context", "affected"),
    [("torch", None, ["a reply that crosses"]), ("vllm", 513, ["every shorter sequence"]), ("vllm", 512, [])],
)
def test_long_rope_is_warned_of_where_sampler_and_trainer_would_differ(check, tmp_path, engine, max_context, affected):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = tiny.save_model(tmp_path / "phi", "phi3", original_max_position_embeddings=512, rope_parameters=rope)
    config, checked, _ = check(model={"name": folder, "max_context": max_context})
    for warning, words in zip(rope_warnings(config, checked.chat, placed(engine)), affected, strict=True):
        assert words in warning
        assert "model.max_context: 512" in warning
