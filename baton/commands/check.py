"""`baton check`: every check that comes before a run, and what the run would do."""

from __future__ import annotations

import textwrap

from baton.actors.rollout.engines.decoding.choosing import proved_decoder
from baton.actors.rollout.engines.vllm.model import architecture
from baton.commands.smoke import smoke_test
from baton.config.schema import Config
from baton.config.secrets import without_passwords
from baton.controller.cluster.launch import Connect
from baton.controller.cluster.placement import Placement
from baton.controller.data import conversations
from baton.controller.outputs import tracking
from baton.controller.outputs.console import Console
from baton.controller.preflight import model_checks, paths
from baton.controller.preflight.inputs import Checked
from baton.controller.preflight.readiness import place, ready
from baton.controller.signals import run_stoppable
from baton.models.probe import find_path


def run(config: Config, connect: Connect, smoke: bool = False) -> None:
    console = Console()
    with ready(config, connect, console, only_checking=True) as checked:
        config = checked.config
        placement = place(config)
        _show_first_row(checked, console)
        if placement.rollout:
            console.say(f"Engine: {placement.engine}.")
        console.say("\n".join([*placement.describe(), *model_checks.memory_estimate(config, placement)]))
        console.say(paths.describe(_probe_paths(checked, placement)))
        console.say(f"MLflow: {without_passwords(tracking.tracking_uri(config))}")
        if smoke:
            run_stoppable(lambda stop: smoke_test(config, checked, placement, console, stop))
    console.say("No problems found.")


def _probe_paths(checked: Checked, placement: Placement) -> dict[str, str]:
    """The probes that the actors will make, which need no weights."""
    policy = model_checks.skeleton(checked.config.model)
    frozen = model_checks.frozen_models(checked.config)
    models = {"policy": policy} | {name: model_checks.skeleton(model) for name, model in frozen.items()}
    found = {name: str(find_path(model)) for name, model in models.items()}
    if placement.rollout:
        on_vllm = placement.engine == "vllm"
        found["engine"] = f"vLLM's {architecture(policy.stored)}" if on_vllm else str(proved_decoder(policy))
    return found


def _show_first_row(checked: Checked, console: Console) -> None:
    rows, rollout = checked.train, checked.config.rollout
    if rows is None or not rows.first_prompt:
        return
    is_added_to = rows.has_prompts and (rollout.environment or rollout.agent)
    later = ", before the environment or agent adds to it" if is_added_to else ""
    console.say(f"Row {rows.usable[0]} as the model will see it{later}:")
    console.say(textwrap.indent(rows.first_prompt, "  | ", lambda _: True))
    if rows.has_replies:
        conversation = conversations.of_row(rows.rows[int(rows.usable[0])], checked.config.data)
        _, transcript = conversations.given_episode(checked.chat, conversation, step=0, row=None)
        trained = [sequence.token_ids[sequence.loss_mask.astype(bool)].tolist() for sequence in transcript.sequences]
        console.say("The loss is on:")
        console.say(textwrap.indent("".join(map(checked.chat.decode, trained)), "  | ", lambda _: True))
