"""Real vLLM's record of its experts. One family is run unless ALL_FAMILIES=1 is set."""

import os

import families
import pytest
import tiny
import torch
from engine_suite import VLLM_VARIABLES, Rig
from replay_suite import MIXTURES, RecordingSuite

from baton.actors.rollout.engines.vllm.engine import VllmEngine
from baton.config.schema import ModelConfig, RolloutConfig
from baton.controller.cluster.placement import ActorSlot, Bundle, Node, Placement
from baton.controller.preflight.replay_checks import check_engine
from baton.errors import ConfigError

# vLLM records only in its V2 model runner, whose bookkeeping kernels are Triton's. Triton's interpreter runs them on a
# CPU, once vLLM has been told that there is a backend for it.
INTERPRETED_TRITON = """
import os, types
os.environ["TRITON_INTERPRET"] = "1"
import triton.backends
triton.backends.backends["cpu"] = types.SimpleNamespace(driver=types.SimpleNamespace(is_active=lambda: False))
"""
UNCACHED_ON_CPUS = ("deepseek_v3", "qwen3_next")  # and vLLM records only with its prefix cache
RUN = MIXTURES if os.environ.get("ALL_FAMILIES") else ["glm4_moe"]


@pytest.fixture(scope="class", params=RUN)
def rig(request, model_folder, tmp_path_factory):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and request.param in UNCACHED_ON_CPUS:
        pytest.skip("needs a GPU")
    sizes = families.WIDE_LATENT if request.param == "deepseek_v3" else {}
    folder = model_folder(request.param, **MIXTURES[request.param], **sizes)
    variables = dict(VLLM_VARIABLES)
    if device.type == "cpu":
        hooks = tmp_path_factory.mktemp("hooks")
        (hooks / "sitecustomize.py").write_text(INTERPRETED_TRITON)
        path = os.pathsep.join([str(hooks), os.environ.get("PYTHONPATH", "")])
        variables |= {"VLLM_USE_V2_MODEL_RUNNER": "1", "PYTHONPATH": path}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setattr("vllm.config.vllm.HAS_TRITON", True)  # this process only checks the config
        model, rollout = ModelConfig(name=folder, dtype="float32"), RolloutConfig(engine_args={"max_num_seqs": 8})
        rig = Rig(
            lambda: VllmEngine(model, rollout, device, 512, False, record_experts=True), folder, 1e-3, device, True
        )
        rig.run(rig.connect())
        yield rig
        rig.close()


class TestRecording(RecordingSuite):
    pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs vLLM's CPU build")
@pytest.mark.parametrize("family", MIXTURES)
def test_replay_is_refused_on_cpus_that_have_no_triton_backend_or_no_cache_for_the_model(model_folder, family):
    placement = Placement("vllm", [ActorSlot("rollout-0", Bundle(Node("a", "127.0.0.1", 1, 0)))], [], colocated=False)
    with pytest.raises(ConfigError, match="on CPUs without Triton's CPU backend") as refusal:
        check_engine(
            tiny.config(model_folder(family, **MIXTURES[family]), algorithm={"replay_routing": True}), placement
        )
    assert ("no prefix cache there" in str(refusal.value)) == (family in UNCACHED_ON_CPUS)
