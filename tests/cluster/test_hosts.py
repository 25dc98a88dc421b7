import json
import os
import shutil
import sys
from contextlib import ExitStack

import pytest
import reference
from harness import baton, is_running, mlflow_server, settings, wait_for
from hosts import ADDRESSES, Job, network

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
ENDLESS = "train.steps=10000", "train.lr=0.01", "episodes.keep=null"


@pytest.fixture(scope="module")
def namespaces():
    with network() as names:
        yield names


@pytest.fixture
def job(namespaces, model_folder, tmp_path):
    with ExitStack() as stack:
        yield Job(namespaces, tmp_path, settings(tmp_path, model_folder()), stack)
        for log in tmp_path.glob("log-*"):
            print(log.name, log.read_text()[-3000:])


@pytest.fixture(scope="module")
def one_host(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    with baton("train", settings(folder, model_folder())) as run:
        assert run.status() == 0
    return folder / "run"


def per_node(node, nodes):
    """As Databricks AI Runtime and MosaicML start a job."""
    return {
        "NODE_RANK": node,
        "NUM_NODES": nodes,
        "WORLD_SIZE": 8 * nodes,
        "MASTER_ADDR": ADDRESSES[0],
        "MASTER_PORT": 29400,
    }


def assert_like_one_host(job, commands, one_host, hosts):
    assert [command.status() for command in commands] == [0] * len(commands)
    output = "".join(command.output for command in commands)
    assert sum(f"  {address}: " in output for address in ADDRESSES) == hosts
    for name in ("000001.jsonl", "000002.jsonl"):
        ours, theirs = (reference.records(run / "episodes" / name) for run in (job.run, one_host))
        assert [e["sequences"][0]["token_ids"] for e in ours] == [e["sequences"][0]["token_ids"] for e in theirs]
    assert (
        reference.largest_difference(*(reference.load(run / "model").state_dict() for run in (job.run, one_host)))
        < 1e-5
    )


def test_databricks_on_three_hosts_with_the_workers_first_continues_the_platforms_mlflow_run(job, one_host, tmp_path):
    uri = f"http://{ADDRESSES[2]}:5000"
    job.stack.enter_context(mlflow_server(tmp_path, ADDRESSES[2], 5000, ["ip", "netns", "exec", job.namespaces[2]]))

    def ask_mlflow(path, body=None):
        code = f"import urllib.request as r; print(r.urlopen(r.Request({uri + '/api/2.0/mlflow/' + path!r}, {body!r}, {{'Content-Type': 'application/json'}})).read().decode())"
        client = job.start(0, {}, program=[sys.executable, "-c", code])
        assert client.status() == 0
        return json.loads(client.output)["run"]

    run_id = ask_mlflow("runs/create", b'{"experiment_id": "0"}')["info"]["run_id"]
    (tmp_path / "parameters.yaml").write_text(f"train: {{replicas: 2}}\nmlflow: {{tracking_uri: '{uri}'}}")
    platform = {"MLFLOW_RUN_ID": run_id, "HYPERPARAMETERS_PATH": tmp_path / "parameters.yaml"}
    commands = [job.start(node, per_node(node, 3) | platform) for node in (2, 1, 0)]
    assert_like_one_host(job, commands, one_host, hosts=3)
    run = ask_mlflow(f"runs/get?run_id={run_id}")
    assert run["info"]["status"] == "FINISHED"
    assert {"loss", "train-1/cpu/memory_gb", "rollout-0/cpu/utilization"} <= {
        metric["key"] for metric in run["data"]["metrics"]
    }


def test_torchrun_with_two_processes_on_each_of_two_hosts(job, one_host):
    def torchrun(node):
        return [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=2",
            f"--node-rank={node}",
            f"--master-addr={ADDRESSES[0]}",
        ]

    commands = [job.start(node, {}, "cluster.interface=eth0", through=torchrun(node)) for node in (0, 1)]
    assert_like_one_host(job, commands, one_host, hosts=2)


def test_composers_variables_on_two_hosts(job, one_host):
    common = {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29400}
    commands = [
        job.start(rank // 2, common | {"RANK": rank, "NODE_RANK": rank // 2, "LOCAL_RANK": rank % 2})
        for rank in range(4)
    ]
    assert_like_one_host(job, commands, one_host, hosts=2)


def test_slurm_heals_a_lost_node_and_resumes_without_its_disk_after_the_head_is_killed(job, model_folder):
    def srun(nodes, *overrides):
        variables = {
            "SLURM_NNODES": nodes,
            "SLURM_LOCALID": 0,
            "SLURM_JOB_ID": 77,
            "SLURM_STEP_NODELIST": f"10.231.0.[1-{nodes}]",
        }
        return [job.start(node, variables | {"SLURM_NODEID": node}, *ENDLESS, *overrides) for node in range(nodes)]

    head, lost, worker = srun(3, "train.replicas=2")
    head.wait_for_steps(5)  # the save of step 4 has waited for that of step 2
    assert lost.children("TrainActor")
    lost.kill()
    head.wait_for("Resuming after step")
    head.wait_for_steps(3)

    code = f"import ray; ray.init('{worker.output.split()[-1].rstrip('.')}')"
    stranger = job.start(
        1, {"RAY_AUTH_TOKEN": "0" * 64, "RAY_AUTH_MODE": "token"}, program=[sys.executable, "-c", code]
    )
    assert stranger.status() != 0
    assert "AuthenticationError" in stranger.output

    left = worker.children() + head.children("Actor")
    head.process.kill()
    assert worker.status(90) == 1
    assert "Node 0 (10.231.0.1) is gone" in worker.output
    wait_for(lambda: not any(map(is_running, left)), 90)

    shutil.rmtree(job.homes[1])
    job.homes[1].mkdir()
    steps = (job.run / "metrics.jsonl").read_text().count("\n") + 1
    assert [command.status() for command in srun(2, f"train.steps={steps}")] == [0, 0]
    reference.check_run(job.run, model_folder(), 0.01)


def test_a_node_that_never_comes_is_named_and_one_with_another_token_is_refused(job):
    head, worker = (job.start(node, per_node(node, 3), "cluster.join_timeout=20") for node in (0, 1))
    stranger = job.start(2, per_node(2, 3) | {"RAY_AUTH_TOKEN": "other"})
    assert (stranger.status(), head.status(), worker.status()) == (2, 1, 1)
    assert "RAY_AUTH_TOKEN differs" in stranger.output
    assert "(20 s), node 2 never came" in head.output


def test_without_a_token_every_node_refuses_at_once(job):
    for node in (0, 1):
        command = job.start(node, per_node(node, 2) | {"RAY_AUTH_TOKEN": ""})
        assert command.status(30) == 2
        assert "openssl rand -hex 32" in command.output


def test_a_checkpoint_folder_that_is_not_shared_is_refused_on_every_node(job):
    head, worker = (job.start(node, per_node(node, 2), "checkpoint.dir=null", "train.replicas=3") for node in (0, 1))
    assert (head.status(), worker.status()) == (2, 2)
    assert f"is not shared with {ADDRESSES[1]}" in head.output


def test_an_existing_cluster_whose_head_has_no_cpus_is_joined_and_left_running(job, one_host):
    """As with Ray on Spark, so the model is exported from another host."""
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--dashboard-agent-listen-port=0"]
    head = job.start(
        0,
        {},
        program=[*ray, "--head", "--num-cpus=0", "--include-dashboard=false", f"--node-ip-address={ADDRESSES[0]}"],
    )
    head.wait_for("Ray runtime started")
    job.start(1, {}, program=[*ray, f"--address={ADDRESSES[0]}:6379"]).wait_for("Ray runtime started")
    assert_like_one_host(job, [job.start(0, {"RAY_ADDRESS": f"{ADDRESSES[0]}:6379"})], one_host, hosts=1)
    assert is_running(head.process)
