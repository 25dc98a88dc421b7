from collections import Counter
from contextlib import nullcontext

import pytest
import ray
import transformers
from harness import ROOT

from baton.config.load import load_config
from baton.controller.cluster import env_vars, ray_runtime
from baton.controller.cluster.launchers import Launch, detect
from baton.controller.cluster.placement import Node, plan
from baton.controller.preflight.memory_checks import estimate_on_cpus
from baton.errors import BatonError, ConfigError

NO_SAMPLING = "rollout.replicas=0", "train.step=loop.py:step"


def place(gpus, *overrides, cpus=8):
    config = load_config(ROOT / "yamls/demo.yaml", overrides)
    return plan(config, [Node(str(i), f"host{i}", cpus, count) for i, count in enumerate(gpus)])


def devices(slots):
    return [(slot.bundle, gpu) for slot in slots for gpu in slot.gpus]


def test_on_cpus_the_side_that_works_has_all_the_cores_unless_both_work_at_once():
    turns, together = place([0], "rollout.replicas=2"), place([0], "algorithm.max_staleness=1")
    assert [slot.threads for slot in turns.train + turns.rollout] == [8, 4, 4]
    assert [slot.threads for slot in together.train + together.rollout] == [4, 4]


def test_everything_shares_a_single_gpu():
    placement = place([1], "rollout.replicas=2", "train.replicas=3")
    assert len(set(devices(placement.train + placement.rollout))) == 1
    assert placement.colocated and not placement.trainers_own_gpus


def test_train_ranks_fill_nodes_and_each_replica_has_its_own_devices_on_one_node():
    placement = place(
        [4, 4, 4], "rollout.engine=vllm", "rollout.tensor_parallel=2", "rollout.replicas=3", "train.replicas=5"
    )
    assert [slot.bundle.node.id for slot in placement.train + placement.rollout] == list("00001" + "122")
    assert set(Counter(devices(placement.train + placement.rollout)).values()) == {1}


def test_colocated_sides_share_each_device():
    placement = place(
        [4],
        "cluster.colocate=true",
        "rollout.engine=vllm",
        "rollout.tensor_parallel=2",
        "rollout.replicas=2",
        "train.replicas=4",
    )
    assert devices(placement.train) == devices(placement.rollout)


@pytest.mark.parametrize(
    ("gpus", "overrides", "line"),
    [
        ([0], ["algorithm.max_staleness=1"], "host0: train 0, 1 (4 CPU threads each)"),
        ([1], [], "host0: train 0, 1 (1 GPU each)"),
        ([2], ["rollout.engine=vllm", "rollout.tensor_parallel=4"], "host0: train 0, 1 (1 GPU each)"),
        ([2], ["cluster.colocate=true"], "host0: train 0, 1 (1 GPU each)"),
    ],
)
def test_without_rollout_replicas_the_trainers_get_everything(gpus, overrides, line):
    placement = place(gpus, *NO_SAMPLING, "train.replicas=2", *overrides)
    assert placement.slots == placement.train
    assert placement.describe() == [line]
    assert sum(bundle.gpus for bundle in placement.bundles) == gpus[0]
    assert not placement.colocated


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        ([2], [*NO_SAMPLING, "train.replicas=3"], "needs 3 GPUs, but the nodes have 2"),
        ([2], ["train.replicas=2"], "cluster.colocate: true"),
        ([2], ["train.replicas=3"], "train.replicas"),
        ([2, 2, 2], ["rollout.engine=vllm", "rollout.tensor_parallel=4"], "stays on one node"),
        ([1], ["rollout.engine=vllm", "rollout.replicas=2"], "Lower rollout.replicas"),
        ([1], ["rollout.engine=vllm", "algorithm.max_staleness=1"], "vLLM sleeps"),
        ([0], ["rollout.engine=auto", "rollout.pipeline_parallel=2"], "needs vLLM's async engine"),
        ([0], ["cluster.device=cuda"], "no GPU"),
    ],
)
def test_what_the_cluster_cannot_take_is_refused(gpus, overrides, message):
    with pytest.raises(ConfigError, match=message):
        place(gpus, *overrides)


@pytest.mark.parametrize(("installed", "gpus", "engine"), [(True, 2, "vllm"), (True, 0, "torch"), (False, 2, "torch")])
def test_auto_picks_vllm_on_gpus_when_it_is_installed(monkeypatch, installed, gpus, engine):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: installed or None)
    assert place([gpus], "rollout.engine=auto").engine == engine


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", Launch()),
        ("WORLD_SIZE=8", Launch()),
        ("SLURM_NNODES=4 SLURM_NODEID=0", Launch()),
        (
            "NODE_RANK=1 NUM_NODES=2 WORLD_SIZE=16 LOCAL_WORLD_SIZE=0 MASTER_ADDR=a MASTER_PORT=7",
            Launch(1, 2, 0, "a", 7),
        ),
        (
            "NODE_RANK=1 LOCAL_RANK=3 WORLD_SIZE=24 LOCAL_WORLD_SIZE=8 MASTER_ADDR=a MASTER_PORT=7",
            Launch(1, 3, 3, "a", 7),
        ),
        (
            "GROUP_RANK=2 GROUP_WORLD_SIZE=3 LOCAL_RANK=1 NODE_RANK=0 MASTER_ADDR=a MASTER_PORT=7",
            Launch(2, 3, 1, "a", 7),
        ),
        (
            "SLURM_NODEID=1 SLURM_NNODES=3 SLURM_LOCALID=0 SLURM_JOB_ID=5003 SLURM_STEP_NODELIST=gpu-[07-08,11],x",
            Launch(1, 3, 0, "gpu-07", 20006),
        ),
    ],
)
def test_launchers_are_recognised(variables, expected):
    assert detect(dict(pair.split("=") for pair in variables.split())) == expected


def test_variables_that_belong_to_one_node_are_not_forwarded(monkeypatch):
    shared, own = (
        ["HF_TOKEN", "NCCL_DEBUG", "VLLM_ATTENTION_BACKEND"],
        ["VLLM_HOST_IP", "NCCL_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES", "RANK", "PATH"],
    )
    for name in shared + own:
        monkeypatch.setenv(name, "1")
    forwarded = env_vars.worker_variables(load_config(ROOT / "yamls/demo.yaml", ["env.MINE=2"]))
    assert forwarded.keys() & {*shared, *own, "MINE"} == {*shared, "MINE"}


@pytest.mark.parametrize("failures", [2, 3])
def test_ray_is_started_again_when_it_was_too_slow_and_its_logs_are_named(monkeypatch, failures):
    tries = []

    def init(*_, **__):
        tries.append(1)
        if len(tries) <= failures:
            raise Exception("The current node timed out during startup.")

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "unused")
    with pytest.raises(BatonError, match="ray/session_latest/logs") if failures == 3 else nullcontext():
        ray_runtime.start("127.0.0.1")
    assert len(tries) == 3


def test_a_reward_model_takes_a_free_gpu_or_shares_one_or_is_refused():
    declared = "rewards=[gsm8k, {fn: reward_model, args: {model: m}}]"
    roomy, single = place([2, 1], declared), place([1], declared)
    assert len(set(devices(roomy.slots))) == 3 and roomy.describe()[1] == "host1: reward 1 (1 GPU)"
    assert len(devices(single.slots)) == 3 and len(set(devices(single.slots))) == 1
    assert place([2], declared, "rewards.1.args.device=cpu").reward[1].gpus == []
    assert [slot.threads for slot in place([0], declared).slots] == [8, 4, 4]
    with pytest.raises(ConfigError, match=r"rewards\.1: the reward model needs a GPU"):
        place([2], declared)


def test_the_memory_estimate_counts_the_reference_adapters_and_the_value_model(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)

    def gib(*overrides):
        config = load_config(ROOT / "yamls/demo.yaml", [f"model.name={tmp_path}", *overrides])
        line = estimate_on_cpus(config, place([0]))[0]
        return pytest.approx(float(line.split()[3]) * 2**30, abs=2**30 / 20)

    count, adapters = 6_738_415_616, 32 * 64 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    assert gib() == 16 * count
    # A frozen reference, and a value model, which has its gradient only after the policy's is gone.
    assert gib("algorithm.kl_stop=1", "algorithm.name=ppo") == (16 + 4 + 12) * count
    assert gib("lora.rank=64", "algorithm.kl_coef=0.1") == 4 * count + 16 * adapters
    assert gib("lora.rank=64", "model.dtype=bfloat16") == 2 * count + 16 * adapters
    assert gib("algorithm.kl_coef=0.1", "model.dtype=bfloat16") == (16 + 2) * count
