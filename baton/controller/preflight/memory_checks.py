"""Giving a placement its memory plan, and saying what would fit when the run does not."""

from __future__ import annotations

from dataclasses import replace

import torch

from baton.config.rules import broken_rules
from baton.config.schema import Config
from baton.controller.cluster.memory.advice import what_would_fit
from baton.controller.cluster.memory.hardware import Hardware
from baton.controller.cluster.memory.lengths import Lengths
from baton.controller.cluster.memory.planning import describe_state, plan_memory
from baton.controller.cluster.memory.settings import MemoryPlan, as_overrides, gib
from baton.controller.cluster.memory.sizes import measure
from baton.controller.cluster.memory.survey import survey
from baton.controller.cluster.memory.trainer import TrainerMemory
from baton.controller.cluster.placement import Placement
from baton.controller.preflight import mesh_checks, model_checks
from baton.errors import ConfigError
from baton.models.loading import compute_dtype

_SURVEY_SECONDS = 120


def with_memory_plan(
    config: Config, placement: Placement, lengths: Lengths, hardware: Hardware | None = None, refuses: bool = False
) -> Placement:
    """`hardware` is the cluster's own, unless it is given. A placement on CPUs comes back as it is.

    A run that does not fit gets a warning, since the plan is an estimate. With `refuses` it is a ConfigError.
    """
    if not any(slot.gpus for slot in placement.slots):
        return placement
    hardware = hardware or survey(placement, _SURVEY_SECONDS)
    if hardware is None:
        unknown = "Warning: the nodes did not say how much memory their GPUs have, so no memory setting is planned."
        return replace(placement, memory=MemoryPlan(lines=[unknown]))
    plan = plan_memory(config, placement, hardware, lengths)
    chosen = [f"Planned: {as_overrides(plan.settings)}"] if plan.settings else []
    plan.lines = [f"Memory, on GPUs of {gib(hardware.card)}:", *(f"  {line}" for line in chosen + plan.lines)]
    if plan.problems:
        chat = model_checks.open_model(config)

        def is_valid(changed: Config) -> bool:
            try:
                mesh_checks.check_models(changed)
            except ConfigError:
                return False
            return not any([*broken_rules(changed), *model_checks.misfits(changed, chat, needs_weights=False)])

        advice = what_would_fit(config, placement, hardware, lengths, is_valid)
        message = "\n".join([" ".join(plan.problems), advice])
        if refuses:
            raise ConfigError(f"The run does not fit in memory. {message}")
        plan.lines += f"Warning: the run is unlikely to fit in memory. {message}".splitlines()
    return replace(placement, memory=plan)


def estimate_on_cpus(config: Config, placement: Placement) -> list[str]:
    """Nothing is planned for CPUs, but `baton check` says what the config's own settings take."""
    dtype = compute_dtype(config.model.dtype, torch.device("cpu"))
    trainer = TrainerMemory(config, dtype, on_gpu=False)
    tokens = config.train.microbatch_tokens
    peak = f"a peak of {gib(trainer.peak(tokens))} in a pass of {tokens:,} tokens"
    lines = [f"Each train rank: {describe_state(trainer)}, and {peak}."]
    if placement.rollout:
        devices = config.rollout.tensor_parallel * config.rollout.pipeline_parallel
        weights = measure(config.model, dtype).parameters * dtype.itemsize / devices
        lines.append(f"Each rollout device: {gib(weights)} of weights, and its cache.")
    return lines
