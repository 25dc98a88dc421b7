"""Real vLLM: the engines' shared suites, and whole runs that are recomputed with plain transformers."""

import asyncio
import json
import os
import sys
from typing import get_args

import pytest
import reference
import torch
from endpoint_suite import EndpointSuite
from engine_suite import PROMPT, VLLM_VARIABLES, EngineSuite, Rig
from harness import LR, TASKS, Command, baton, is_running, settings, wait_for
from truncation_suite import TruncationSuite

from baton.actors.rollout.engines.interface import Request
from baton.actors.rollout.engines.vllm.arguments import set_variables
from baton.actors.rollout.engines.vllm.engine import VllmEngine
from baton.actors.rollout.engines.vllm.lora import SLOT_RANKS, VllmLora
from baton.actors.rollout.engines.vllm.model import update_restores_everything
from baton.config.load import load_config
from baton.config.schema import LoraConfig, ModelConfig, RolloutConfig
from baton.controller.preflight.model_checks import check_vllm
from baton.errors import ConfigError
from baton.models.stored.model import StoredModel

# Each vLLM worker that receives weights writes down what it sees of two variables.
WITNESS = """
import json, os, sys
def note(event, arguments):
    if event == "import" and arguments[0] == "baton.actors.weights.link" and "baton.actors.rollout.engines.vllm.worker" in sys.modules:
        with open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.json"), "w") as file:
            json.dump([os.environ.get(name) for name in ("FROM_CONFIG", "HF_FROM_DRIVER")], file)
sys.addaudithook(note)
"""

# Uses nothing of Baton, and the sampling settings that come with the model.
PLAIN_VLLM = """
import json, sys, vllm
model = vllm.LLM(sys.argv[1], dtype="float32", max_model_len=512, enforce_eager=True, kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.1)
sampling = model.get_default_sampling_params()
sampling.max_tokens, sampling.logprobs = 400, 0
results = model.chat([[{"role": "user", "content": "What is number 3?"}]] * 16, sampling)
replies = [(o.token_ids, [at[t].logprob for t, at in zip(o.token_ids, o.logprobs)]) for r in results for o in r.outputs]
with open(sys.argv[1] + "/../replies.json", "w") as file:
    json.dump([results[0].prompt_token_ids, replies], file)
"""


@pytest.fixture(scope="class")
def rig(model_folder):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VLLM_VARIABLES.items():
            patch.setenv(name, value)
        folder, device = model_folder(), "cuda" if torch.cuda.is_available() else "cpu"
        rollout = RolloutConfig(max_concurrent_episodes=200, engine_args={"max_model_len": 512})
        rig = Rig(
            lambda: VllmEngine(ModelConfig(name=folder, dtype="float32"), rollout, torch.device(device), 1024, True),
            folder,
            1e-3,
            device,
            file_layout=True,
        )
        rig.run(rig.engine.sleep())  # the order of a start on a shared GPU
        rig.run(rig.send(rig.weights()))
        yield rig
        rig.close()


class TestConformance(EngineSuite, EndpointSuite, TruncationSuite):
    def test_tokens_come_in_runs_except_to_a_streaming_client(self, rig, monkeypatch):
        generate, lengths = rig.engine.llm.generate, []

        async def watched(*arguments, **options):
            async for output in generate(*arguments, **options):
                lengths.append(len(output.outputs[0].token_ids))
                yield output

        monkeypatch.setattr(rig.engine.llm, "generate", watched)
        (in_runs,) = rig.sample(Request(PROMPT, 100, 1.0, (0,)))
        assert len(lengths) <= 8
        lengths.clear()
        (streamed,) = rig.sample(Request(PROMPT, 100, 1.0, (0,), streamed=True))
        assert len(lengths) > 8
        assert [token.id for token in streamed] == [token.id for token in in_runs]

    def test_an_update_keeps_the_tokens_of_an_unfinished_run(self, rig, monkeypatch):
        monkeypatch.setattr("baton.actors.rollout.engines.vllm.engine._RUN_TOKENS", 1000)
        request, old = Request(PROMPT, 200, 1.0, (0,)), rig.model
        rig.change_weights()
        weights = rig.weights()

        async def scenario():
            sampling = asyncio.create_task(rig.collect(request))
            states = rig.engine.llm.output_processor.request_states
            async with asyncio.timeout(60):
                while (held := sum(state.detokenizer.num_output_tokens() for state in states.values())) < 20:
                    await asyncio.sleep(0.001)
            await rig.send(weights)
            return held, await sampling

        held, tokens = rig.run(scenario())
        is_old = torch.tensor([token.version != rig.version for token in tokens])
        assert held <= is_old.sum() < len(tokens) == 200
        assert rig.gap(request, tokens, old)[is_old].max() < rig.tolerance
        assert rig.gap(request, tokens)[~is_old].max() < rig.tolerance

    def test_its_limits_follow_the_run_and_a_dense_model_is_discarded_in_sleep(self, rig, monkeypatch):
        assert rig.engine.llm.vllm_config.scheduler_config.max_num_seqs == 200  # vLLM would have taken 128
        assert rig.engine.llm.model_config.max_model_len == 512
        sleep, levels = rig.engine.llm.sleep, []
        monkeypatch.setattr(rig.engine.llm, "sleep", lambda level: levels.append(level) or sleep(level))
        rig.run(rig.engine.sleep())
        rig.run(rig.send(rig.weights()))
        assert levels == [2]


def test_two_tensor_ranks_of_a_mixture_of_experts_get_the_weights_and_the_variables(model_folder, tmp_path):
    (tmp_path / "hooks").mkdir()
    (tmp_path / "hooks/sitecustomize.py").write_text(WITNESS)
    rollout = {"engine": "vllm", "tensor_parallel": 2, "temperature": 0.6, "engine_args": {"max_num_seqs": 8}}
    env = {"FROM_CONFIG": "a", "PYTHONPATH": str(tmp_path / "hooks")}
    config = settings(
        tmp_path, model_folder("qwen3_moe"), rollout=rollout, env=env, train={"steps": 3}, cluster={"colocate": True}
    )
    with baton("train", config, env={"HF_FROM_DRIVER": "b"}) as run:
        run.wait_for("step 1/3")
        everyone = run.children()
        assert run.status() == 0
        wait_for(lambda: not any(map(is_running, everyone)), 20)
    reference.check_run(tmp_path / "run", model_folder("qwen3_moe"), LR, 0.6, tolerance=1e-3)
    seen = [json.loads(path.read_text()) for path in (tmp_path / "hooks").glob("*.json")]
    assert len(seen) >= 2
    assert all(variables == ["a", "b"] for variables in seen)


def test_two_pipeline_stages_with_a_tied_head_train_a_multi_turn_environment(model_folder, tmp_path):
    rollout = {"engine": "vllm", "pipeline_parallel": 2, "environment": f"{TASKS}:Maze", "max_turns": 3}
    rollout |= {"top_p": 0.9, "top_k": 50}
    with baton("train", settings(tmp_path, model_folder(), rollout=rollout, train={"steps": 3})) as run:
        assert run.status() == 0
    reference.check_run(tmp_path / "run", model_folder(), LR, tolerance=1e-3)
    sizes = reference.kept_sizes(reference.records(tmp_path / "run/episodes/000003.jsonl"))
    assert 0 < min(sizes) <= max(sizes) < 50


def test_a_replica_whose_engine_dies_is_replaced_in_an_asynchronous_run(model_folder, tmp_path):
    train = {"steps": 40, "lr": 0.02}
    config = settings(
        tmp_path, model_folder("qwen3"), rollout={"engine": "vllm"}, algorithm={"max_staleness": 2}, train=train
    )
    with baton("train", config) as run:
        run.wait_for_steps(2)
        run.children("EngineCore")[0].kill()
        assert run.status() == 0
        assert "Replacing it (restart 1" in run.output
    reference.check_run(tmp_path / "run", model_folder("qwen3"), 0.02, tolerance=1e-3, on_policy=False)
    assert max(line["staleness/max"] for line in reference.records(tmp_path / "run/metrics.jsonl")) == 2


def test_lora_arrives_as_an_adapter_on_two_tensor_ranks_and_its_export_runs_in_plain_vllm(model_folder, tmp_path):
    rollout = {"engine": "vllm", "tensor_parallel": 2}
    config = settings(tmp_path, model_folder(), rollout=rollout, lora={"rank": 4}, train={"lr": 0.1})
    with baton("train", config) as run:
        assert run.status() == 0
        assert ("cannot be float32" if torch.cuda.is_available() else "LlamaForCausalLM; LoRA unmerged") in run.output
    assert reference.records(tmp_path / "run/metrics.jsonl")[1]["logprob_error/max"] < 1e-3
    second = reference.records(tmp_path / "run/episodes/000002.jsonl")
    assert reference.sgd_step(reference.load(model_folder()), second, 0)[0] > 0.05  # not the base model's log-probs

    variables = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with Command(
        [sys.executable, "-c", PLAIN_VLLM, tmp_path / "run/model"], tmp_path / "plain.log", variables
    ) as plain:
        assert plain.status() == 0
    prompt, replies = json.loads((tmp_path / "run/replies.json").read_text())
    assert prompt == second[0]["sequences"][0]["token_ids"][: len(prompt)]
    exported, stops = reference.load(tmp_path / "run/model"), {0, *range(150, 174)}
    for ids, logprobs in replies:
        assert [token in stops for token in ids] == [False] * (len(ids) - 1) + [True]
        assert reference.logprobs(exported, prompt + ids)[-len(ids) :].tolist() == pytest.approx(logprobs, abs=1e-3)
    assert len({ids[0] for ids, _ in replies}) > 2  # the base model's top_k of 2 played no part in training


@pytest.mark.parametrize(
    ("family", "rank", "float32_on_gpu", "engine_args", "obstacle"),
    [
        ("llama", 512, False, {}, None),
        ("llama", 513, False, {}, "a rank of at most 512"),
        ("llama", 16, False, {"max_lora_rank": 8}, "a rank of at most 8"),
        ("llama", 4, True, {}, "cannot be float32"),
        ("llama", 4, False, {"enable_lora": False}, "enable_lora is false"),
        ("llama", 4, False, {"load_format": "dummy"}, "without the base model"),
        ("qwen3_moe", 4, False, {}, "for Qwen3MoeForCausalLM"),
        ("gpt2", 4, False, {}, "for GPT2LMHeadModel"),
    ],
)
def test_an_adapter_that_vllm_cannot_serve_is_known_before_it_starts(
    model_folder, family, rank, float32_on_gpu, engine_args, obstacle
):
    stored = StoredModel(ModelConfig(name=model_folder(family)))
    found = VllmLora(stored, LoraConfig(rank=rank), float32_on_gpu, engine_args).obstacle
    assert obstacle in found if obstacle else found is None


def test_the_ranks_of_adapter_slots_are_vllms_own():
    from vllm.config.lora import MaxLoRARanks

    assert get_args(MaxLoRARanks) == SLOT_RANKS


def test_weights_are_kept_in_sleep_if_an_update_would_not_restore_them_all(model_folder):
    llama, mixture = (StoredModel(ModelConfig(name=model_folder(name))) for name in ("llama", "qwen3_moe"))
    assert update_restores_everything(llama, {})
    assert not update_restores_everything(mixture, {})
    for extra in ({"enable_lora": True}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}, {"spec_model": "draft"}):
        assert not update_restores_everything(llama, extra)


def test_expandable_segments_are_turned_off_for_tensor_ranks_with_a_word(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:64")
    assert set_variables(True, RolloutConfig()) == []
    assert "expandable_segments off" in set_variables(True, RolloutConfig(tensor_parallel=2))[0]
    assert os.environ["PYTORCH_ALLOC_CONF"] == "expandable_segments:False,max_split_size_mb:64"


def test_engine_arguments_are_checked_before_a_worker_starts(model_folder, tmp_path):
    rollout = {"engine": "vllm", "engine_args": {"max_num_seq": 1, "logprobs_mode": "raw_logprobs"}}
    with pytest.raises(ConfigError, match=r"(?s)logprobs_mode: Baton sets this.*Did you mean 'max_num_seqs'"):
        check_vllm(load_config(settings(tmp_path, model_folder(), rollout=rollout)))
