"""Reserving what a placement needs from Ray, and starting actors in it."""

from __future__ import annotations

import asyncio
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.actors.worker import Setup
from baton.config.schema import Config, RewardConfig
from baton.controller.cluster import env_vars, forking
from baton.controller.cluster.placement import ActorSlot, Bundle, Placement
from baton.controller.cluster.ray_runtime import is_our_own, this_node
from baton.errors import BatonError
from baton.rewards.model import declared_models
from baton.support.processes import TENSOR_ALLOCATOR


class Reservation:
    """A placement group with one bundle per device set. Actors take no GPUs from Ray themselves, and are told which
    of their bundle's to use, because Ray cannot share several GPUs between one actor and others."""

    def __init__(self, config: Config, placement: Placement) -> None:
        self._config = _with_absolute_folders(placement.memory.apply(config))
        self._placement = placement
        self._bundles = placement.bundles
        self._group = placement_group(
            [{"CPU": b.cpus, "GPU": b.gpus, f"node:{b.node.host}": 0.0001} for b in self._bundles],
            bundle_label_selector=[{"ray.io/node-id": bundle.node.id} for bundle in self._bundles],
        )
        remote = any(bundle.node.id != this_node() for bundle in self._bundles)
        self._files = env_vars.user_files(config) if remote else None

    async def wait(self) -> None:
        """Returns once Ray has granted the reservation. This must come before `spawn`."""
        limit = self._config.cluster.join_timeout
        for _ in range(int(limit) + 1):  # in short waits, so that Ctrl-C is heard
            if await asyncio.to_thread(self._group.wait, 1):
                self._gpus = dict(zip(self._bundles, await asyncio.gather(*map(self._gpus_of, self._bundles))))
                return
        free = ray.available_resources()
        gpus = sum(bundle.gpus for bundle in self._bundles)
        cpus = sum(bundle.cpus for bundle in self._bundles)
        raise BatonError(
            f"After cluster.join_timeout ({limit:g} s), Ray still could not reserve {gpus} GPUs and {cpus:g} CPUs. "
            f"{free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free; another job may hold the rest."
        )

    def spawn(self, kind: type, slot: ActorSlot) -> Any:
        """Starts an actor of the class `kind` in its slot, and returns Ray's handle."""
        config = self._config
        placement = self._placement
        node = slot.bundle.node
        setup = Setup(
            name=slot.name,
            config=config,
            engine=placement.engine,
            env=env_vars.worker_variables(config),
            host=node.host,
            gpus=[self._gpus[slot.bundle][place] for place in slot.gpus],
            threads=slot.threads,
            trainers_own_gpus=placement.trainers_own_gpus,
            colocated=placement.colocated,
            directory=Path.cwd(),
            files=None if node.id == this_node() else self._files,
            python_path=sys.path if node.id == this_node() else [],
        )
        options = self._inside(slot.bundle) | {"max_concurrency": 100_000, "runtime_env": self._runtime_env(slot)}
        return ray.remote(kind).options(**options).remote(setup)

    def release(self) -> None:
        remove_placement_group(self._group)

    def _runtime_env(self, slot: ActorSlot) -> dict[str, Any]:
        variables = env_vars.start_variables(self._config)
        if slot.gpus:
            return {"env_vars": variables}
        runtime_env: dict[str, Any] = {"env_vars": TENSOR_ALLOCATOR | variables}
        # A job's own runtime_env may give its workers other packages than this process has.
        may_fork = slot.bundle.node.id == this_node() and is_our_own() and not ray.get_runtime_context().runtime_env
        if may_fork and (command := forking.python_command(self._config)):
            runtime_env["py_executable"] = command
        return runtime_env

    def _inside(self, bundle: Bundle) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._group, self._bundles.index(bundle))
        return {"num_cpus": 0, "scheduling_strategy": strategy}

    async def _gpus_of(self, bundle: Bundle) -> list[str]:
        if not bundle.gpus:
            return []
        return await ray.remote(num_gpus=bundle.gpus, max_calls=0, **self._inside(bundle))(_granted_gpus).remote()


def _with_absolute_folders(config: Config) -> Config:
    """Other nodes have other working directories, so a model's folder must not be named by a relative path."""

    def absolute(name: Any) -> Any:
        return str(Path(name).absolute()) if isinstance(name, str) and Path(name).is_dir() else name

    def absolute_models(rewards: list[RewardConfig]) -> list[RewardConfig]:
        models = {
            index: args | {"model": absolute(str(args["model"]))} for index, args in declared_models(rewards).items()
        }
        return [replace(reward, args=models.get(index, reward.args)) for index, reward in enumerate(rewards)]

    return replace(
        config,
        model=replace(config.model, name=absolute(config.model.name)),
        teacher=replace(config.teacher, name=absolute(config.teacher.name)),
        reference=replace(config.reference, name=absolute(config.reference.name)),
        lora=replace(config.lora, adapter=absolute(config.lora.adapter)),
        rewards=absolute_models(config.rewards),
        tasks={name: replace(task, rewards=absolute_models(task.rewards)) for name, task in config.tasks.items()},
    )


def _granted_gpus() -> list[str]:
    return [str(gpu) for gpu in ray.get_gpu_ids()]
