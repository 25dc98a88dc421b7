"""One module for each command of the command line. Private."""

from importlib import import_module
from typing import Any

from baton.config.schema import Config
from baton.controller.cluster import env_vars
from baton.controller.cluster.launch import on_first_node
from baton.support.imports import heavy_imports


def run_command(name: str, config: Config, **options: Any) -> Any:
    """Calls `run` in the module of that name, on the first node. Any other process ends in SystemExit."""
    starts_actors = name != "check" or options.get("smoke", False)
    with on_first_node(config, starts_actors) as connect:
        with heavy_imports():
            command = import_module(f"{__name__}.{name}")
        with env_vars.no_progress_bars():
            return command.run(config, connect, **options)
