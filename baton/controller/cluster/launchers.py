"""Recognising the launcher that started this process, from the variables that it sets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from baton.errors import ConfigError


@dataclass(frozen=True)
class Launch:
    """This process's place in a job. The defaults describe a command that was started by hand."""

    node: int = 0
    nodes: int = 1
    local_rank: int = 0  # among this node's processes
    first_host: str = ""
    port: int = 0  # the launcher's own, on the first node


def detect(env: Mapping[str, str]) -> Launch:
    """WORLD_SIZE counts devices, so it gives the nodes only when divided by LOCAL_WORLD_SIZE."""

    def number(name: str, default: int | None = None) -> int:
        if name not in env and default is not None:
            return default
        if not env.get(name, "").strip().isdecimal():
            raise ConfigError(f"This looks like a multi-node launch, but {name} is {env.get(name)!r}, not a number.")
        return int(env[name])

    host = env.get("MASTER_ADDR", "")
    port = 29500
    rank_variable = "LOCAL_RANK"
    if "GROUP_RANK" in env:  # torchrun
        node, nodes = number("GROUP_RANK"), number("GROUP_WORLD_SIZE")
    elif "NODE_RANK" in env and "NUM_NODES" in env:  # Databricks AI Runtime, MosaicML
        node, nodes = number("NODE_RANK"), number("NUM_NODES")
    elif "NODE_RANK" in env and "WORLD_SIZE" in env:  # composer
        node, nodes = number("NODE_RANK"), number("WORLD_SIZE") // max(number("LOCAL_WORLD_SIZE"), 1)
    elif "SLURM_STEP_NODELIST" in env:  # srun; a batch script by itself is one process
        node, nodes = number("SLURM_NODEID"), number("SLURM_STEP_NUM_NODES", 0) or number("SLURM_NNODES")
        host = host or first_slurm_host(env["SLURM_STEP_NODELIST"])
        rank_variable = "SLURM_LOCALID"
        port = 20000 + 2 * (number("SLURM_JOB_ID", 0) % 5000)  # jobs that share a node must not share a port
    else:
        return Launch()
    if node >= nodes:
        raise ConfigError(f"The launcher calls this node {node}, but says that there are only {nodes}, counted from 0.")
    if nodes > 1 and not host:
        raise ConfigError(
            f"MASTER_ADDR is not set, so the {nodes} nodes cannot find each other. Set it to node 0's address."
        )
    return Launch(node, nodes, number(rank_variable, 0), host, number("MASTER_PORT", port))


def first_slurm_host(nodelist: str) -> str:
    """`gpu-[07-09,12],other` begins with `gpu-07`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).split(",")[0]
