"""`baton check`: every check that comes before a run, and what the run would do."""

from __future__ import annotations

import textwrap
from contextlib import closing
from dataclasses import replace

from baton.actors.rollout.engines.decoding.choosing import proved_decoder
from baton.actors.rollout.engines.vllm.lora import VllmLora
from baton.actors.rollout.engines.vllm.model import architecture
from baton.commands.smoke import smoke_test
from baton.config.schema import Config
from baton.controller.cluster.launch import Connect
from baton.controller.cluster.memory.hardware import Hardware, described
from baton.controller.cluster.placement import Placement, on_enough_nodes
from baton.controller.data import conversations
from baton.controller.data.prompts import with_task
from baton.controller.data.sets import CheckedRows
from baton.controller.outputs.console import Console
from baton.controller.outputs.loggers import choosing
from baton.controller.preflight import model_checks, paths
from baton.controller.preflight.inputs import Checked
from baton.controller.preflight.memory_checks import estimate_on_cpus, with_memory_plan
from baton.controller.preflight.problems import Problems
from baton.controller.preflight.readiness import check_task, place, ready
from baton.controller.signals import run_stoppable
from baton.errors import ConfigError
from baton.models.probe import find_path
from baton.models.stored.model import StoredModel


def run(config: Config, connect: Connect, smoke: bool = False, device_memory: str | None = None) -> None:
    console = Console()
    if device_memory is not None:
        if smoke:
            raise ConfigError("--smoke runs on the real devices, and --device-memory plans for others. Give only one.")
        _plan_for_other_gpus(config, described(device_memory), console)
        return
    with ready(config, connect, console, only_checking=True) as checked:
        config = checked.config
        # A smoke test settles the matter, so the estimate does not stand in its way.
        placement = with_memory_plan(config, place(config), checked.lengths, refuses=not smoke)
        _show_run(checked, placement, console)
        console.say(choosing.describe(config))
        if smoke:
            run_stoppable(lambda stop: smoke_test(config, checked, placement, console, stop))
    console.say("No problems found.")


def _plan_for_other_gpus(config: Config, hardware: Hardware, console: Console) -> None:
    """It needs no Ray, vLLM or weights, and leaves out the checks of folders, which may be on the cluster."""
    if config.cluster.device == "cpu":
        raise ConfigError("--device-memory plans for GPUs, but cluster.device is cpu. Set cluster.device=auto.")
    problems = Problems()
    checked = check_task(config, problems, needs_weights=False)
    problems.raise_any()
    assert checked is not None
    with closing(checked.start):
        config = checked.config
        if config.rollout.engine == "auto":
            engine = "torch" if "cache_gb" in config.rollout.engine_args else "vllm"
            config = replace(config, rollout=replace(config.rollout, engine=engine))  # type: ignore[arg-type]
        placement = with_memory_plan(config, on_enough_nodes(config), checked.lengths, hardware, refuses=True)
        for note in checked.notes:
            console.say(note)
        _show_run(checked, placement, console)
    console.say("No problems found. The cluster, the weights, the folders and MLflow were not checked.")


def _show_run(checked: Checked, placement: Placement, console: Console) -> None:
    for rows in checked.train_sets:
        _show_first_row(checked, rows, console)
    if placement.rollout:
        console.say(f"Engine: {placement.engine}.")
    on_cpus = [] if placement.slots[0].gpus else estimate_on_cpus(checked.config, placement)
    console.say("\n".join([*placement.describe(), *on_cpus]))
    console.say(paths.describe(_probe_paths(checked, placement)))


def _probe_paths(checked: Checked, placement: Placement) -> dict[str, str]:
    """The probes that the actors will make, which need no weights."""
    policy = model_checks.skeleton(checked.config.model)
    frozen = model_checks.frozen_models(checked.config)
    models = {"policy": policy} | {name: model_checks.skeleton(model) for name, model in frozen.items()}
    found = {name: str(find_path(model)) for name, model in models.items()}
    if placement.rollout:
        on_vllm = placement.engine == "vllm"
        found["engine"] = f"vLLM's {architecture(policy.stored)}" if on_vllm else str(proved_decoder(policy))
        if checked.config.lora.rank:
            found["engine"] += f"; {_describe_lora(checked.config, policy.stored, placement)}"
    return found


def _describe_lora(config: Config, stored: StoredModel, placement: Placement) -> str:
    if placement.engine != "vllm":
        return "LoRA unmerged"
    float32_on_gpu = bool(placement.rollout[0].gpus) and config.model.dtype == "float32"
    return str(VllmLora(stored, config.lora, float32_on_gpu, config.rollout.engine_args))


def _show_first_row(checked: Checked, rows: CheckedRows, console: Console) -> None:
    view = rows.view(checked.config)
    rollout = view.rollout
    if not rows.first_prompt:
        return
    is_added_to = rows.has_prompts and (rollout.environment or rollout.agent)
    later = ", before the environment or agent adds to it" if is_added_to else ""
    of_task = f" of {rows.task}" if rows.task else ""
    console.say(f"Row {rows.usable[0]}{of_task} as the model will see it{later}:")
    console.say(textwrap.indent(rows.first_prompt, "  | ", lambda _: True))
    if rows.has_replies:
        conversation = conversations.of_row(with_task(rows.rows[int(rows.usable[0])], rows.task), view.data)
        _, transcript = conversations.given_episode(checked.chat, conversation, step=0, row=None)
        trained = [sequence.token_ids[sequence.loss_mask.astype(bool)].tolist() for sequence in transcript.sequences]
        console.say("The loss is on:")
        console.say(textwrap.indent("".join(map(checked.chat.decode, trained)), "  | ", lambda _: True))
