"""Placing a run on a Ray cluster that may have yet to grow."""

import math
import time

import ray

from baton.config.schema import Config
from baton.config.tasks import reward_models
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import Node, Placement, plan
from baton.controller.outputs.console import Console
from baton.errors import ConfigError

_POLL_SECONDS = 1.0


def plan_when_ready(config: Config, with_trainers: bool = True) -> Placement:
    """If a cluster that Baton did not start is too small, asks it for more and waits for `cluster.join_timeout`.

    Ray has no public way to tell whether a cluster can grow, so one that cannot is waited for too.
    """
    try:
        return _plan_now(config, with_trainers)
    except ConfigError as error:
        if ray_runtime.is_our_own() or not _could_ever_fit(config, with_trainers):
            raise
        shortage = error
    limit = config.cluster.join_timeout
    from ray.autoscaler.sdk import request_resources

    Console().say(f"{shortage}\nWaiting up to cluster.join_timeout ({limit:g} s) for the cluster to add nodes.")
    request_resources(bundles=_bundles(config, with_trainers))
    try:
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            try:
                return _plan_now(config, with_trainers)
            except ConfigError as error:
                shortage = error
    finally:
        request_resources()  # the run's placement group holds the nodes from here on
    raise ConfigError(f"After cluster.join_timeout ({limit:g} s), the cluster is still too small. {shortage}")


def _plan_now(config: Config, with_trainers: bool) -> Placement:
    nodes = ray_runtime.nodes()
    if not ray_runtime.is_our_own() and not any(node.cpus or node.gpus for node in nodes):  # as Ray on Spark's head is
        raise ConfigError("The Ray cluster has no node that offers CPUs or GPUs.")
    return plan(config, nodes, with_trainers)


def _bundles(config: Config, with_trainers: bool) -> list[dict[str, int]]:
    rollout = config.rollout
    trainers = config.train.replicas if with_trainers else 0
    declared = reward_models(config) if rollout.replicas else {}
    models = [args for args in declared.values() if args.get("device") != "cpu"]
    has_gpus = "GPU" in ray.cluster_resources()
    if config.cluster.device == "cpu" or (config.cluster.device == "auto" and not has_gpus):
        return [{"CPU": math.ceil(config.cluster.cpus_per_actor or 1)}] * (trainers + rollout.replicas + len(models))
    size = rollout.tensor_parallel * rollout.pipeline_parallel
    singles = max(0, trainers - size * rollout.replicas) if config.cluster.colocate else trainers + len(models)
    return [{"GPU": size}] * rollout.replicas + [{"GPU": 1}] * singles


def _could_ever_fit(config: Config, with_trainers: bool) -> bool:
    """False for a mistake that no number of nodes would mend."""
    try:
        plan(config, [Node("any", "any", cpus=1 << 20, gpus=1 << 20)], with_trainers)
    except ConfigError:
        return False
    return True
