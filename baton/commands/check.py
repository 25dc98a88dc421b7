"""`baton check`: every check that comes before a run, and what the run would do."""

from __future__ import annotations

import textwrap

from baton.commands.smoke import smoke_test
from baton.config.schema import Config
from baton.config.secrets import without_passwords
from baton.controller.cluster.launch import Connect
from baton.controller.outputs import tracking
from baton.controller.outputs.console import Console
from baton.controller.preflight import model_checks
from baton.controller.preflight.readiness import place, ready
from baton.controller.signals import run_stoppable


def run(config: Config, connect: Connect, smoke: bool = False) -> None:
    console = Console()
    with ready(config, connect, console, only_checking=True) as checked:
        config = checked.config
        placement = place(config)
        later = ", before the environment or agent adds to it" * bool(
            config.rollout.environment or config.rollout.agent
        )
        console.say(f"Row {checked.train.usable[0]} as the model will see it{later}:")
        console.say(textwrap.indent(checked.train.first_prompt, "  | ", lambda _: True))
        console.say(f"Engine: {placement.engine}.")
        console.say("\n".join([*placement.describe(), *model_checks.memory_estimate(config, checked.chat, placement)]))
        console.say(f"MLflow: {without_passwords(tracking.tracking_uri(config))}")
        if smoke:
            run_stoppable(lambda stop: smoke_test(config, checked, placement, console, stop))
    console.say("No problems found.")
