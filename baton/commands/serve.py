"""`baton serve`: the rollout replicas and their endpoints, without training."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from baton.config.schema import Config, LoraConfig
from baton.controller.cluster.launch import Connect
from baton.controller.cluster.memory.lengths import run_lengths
from baton.controller.fleet.http_access import check_http_host, with_api_key
from baton.controller.fleet.supervision import Fleet
from baton.controller.health import Health
from baton.controller.outputs.console import Console
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.outputs.run_lock import exclusive
from baton.controller.preflight import folder_checks, model_checks
from baton.controller.preflight.memory_checks import with_memory_plan
from baton.controller.preflight.readiness import place
from baton.controller.preflight.starting_point import StartingPoint
from baton.controller.signals import first_of, run_stoppable
from baton.errors import ConfigError


def run(config: Config, connect: Connect) -> None:
    start = StartingPoint(config)
    start.merge_adapter()
    config = start.config
    rollout = replace(config.rollout, tools=[], mcp_servers={}, environment=None, agent=None)
    rollout = replace(rollout, replicas=rollout.replicas or 1, http=True)
    algorithm = replace(config.algorithm, replay_routing=False)
    config = replace(config, rollout=rollout, rewards=[], tasks={}, algorithm=algorithm, lora=LoraConfig())
    console = Console()
    folder, health = RunFolder(config), Health(config, lambda _, message: console.say(message))

    def publish(urls: list[str]) -> None:
        folder.publish_endpoints(urls)
        console.say("\n".join(["Serving at:", *urls]))

    async def until_stopped(stop: asyncio.Event) -> None:
        lengths = run_lengths(config, chat.max_context)
        placement = with_memory_plan(config, place(config, with_trainers=False), lengths)
        for line in placement.memory.lines:
            console.say(line)
        fleet = Fleet(with_api_key(config, console), placement, health.replacing, publish)
        try:
            await first_of(stop.wait(), fleet.supervise())
        finally:
            folder.publish_endpoints(None)
            await fleet.close()

    chat = model_checks.open_model(config)
    if problems := list(model_checks.misfits(config, chat)):
        raise ConfigError(*problems)
    for note in [*start.notes, *model_checks.check_files(config, chat), chat.tools.description]:
        console.say(note)
    folder_checks.check_writable(config)
    check_http_host(config)
    with exclusive(folder.path):
        folder.publish_endpoints(None)
        (folder.path / "logs").mkdir(exist_ok=True)
        with connect():
            run_stoppable(until_stopped)
