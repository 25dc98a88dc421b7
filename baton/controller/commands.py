"""What `baton train`, `baton check` and `baton serve` do, once the config is valid.

The heavy imports are inside the functions, so that they come after the variables that keep those libraries quiet, and
so that a node which only lends its devices never makes them.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from baton.config.schema import Config
from baton.controller import environment
from baton.controller.console import Console
from baton.controller.signals import run_stoppable
from baton.errors import BatonError, ConfigError
from baton.types import TrainResult

if TYPE_CHECKING:
    from baton.controller.placement import Placement
    from baton.controller.preflight import Checked


def train(config: Config) -> TrainResult:
    environment.set_defaults()
    from baton.controller.recorder import Recorder
    from baton.controller.run import Run, Stopped
    from baton.controller.run_folder import RunFolder

    console, folder, status = Console(), RunFolder(config), "FAILED"
    with _ready(config, console) as checked:
        finished = folder.state().get("finished") == config.train.steps
        folder.begin(checked.identity, finished)
        recorder = Recorder(config, folder, console)
        try:
            if finished:
                console.say(f"This run has finished its {config.train.steps} steps. Raise train.steps to extend it.")
                recorder.tracker.catch_up()
            else:
                keyed = _with_api_key(config, console)
                run_stoppable(lambda stop: Run(keyed, checked, recorder, stop).to_the_end(lambda: _place(config)))
            status = "FINISHED"
        except (Stopped, KeyboardInterrupt):
            status = "KILLED"
            raise KeyboardInterrupt from None
        except OSError as error:
            raise BatonError(f"The run cannot go on: {error}. Its checkpoints are whole.") from error
        finally:
            console.close()
            recorder.tracker.close(status)
    console.say(f"Model: {folder.model}\nMLflow: {recorder.tracker.how_to_open()}")
    return TrainResult(recorder.final_metrics(), folder.model.absolute())


def check(config: Config, smoke: bool = False) -> None:
    environment.set_defaults()
    from baton.controller import model_checks, tracking
    from baton.controller.smoke import smoke_test

    console = Console()
    with _ready(config, console, only_checking=True) as checked:
        placement = _place(config)
        console.say(f"Data: {len(checked.train.usable):,} rows. Engine: {placement.engine}.")
        console.say("\n".join([*placement.describe(), *model_checks.memory_estimate(config, checked.chat, placement)]))
        console.say(f"MLflow: {tracking.without_passwords(tracking.tracking_uri(config))}")
        if smoke:
            run_stoppable(lambda stop: smoke_test(config, checked, placement, console, stop))
    console.say("No problems found.")


def serve(config: Config) -> None:
    environment.set_defaults()
    from baton.controller import model_checks
    from baton.controller.fleet import Fleet
    from baton.controller.handles import first_of
    from baton.controller.health import Health
    from baton.controller.launch import launched
    from baton.controller.run_folder import RunFolder
    from baton.controller.run_lock import exclusive

    rollout = replace(config.rollout, http=True, tools=[], environment=None, agent=None)
    config, console = replace(config, rollout=rollout, rewards=[]), Console()
    folder, health = RunFolder(config), Health(config, lambda _, message: console.say(message))

    def publish(urls: list[str]) -> None:
        folder.publish_endpoints(urls)
        console.say("\n".join(["Serving at:", *urls]))

    async def until_stopped(stop: asyncio.Event) -> None:
        placement = _place(config, with_trainers=False)
        keyed = _with_api_key(config, console)
        fleet = Fleet(keyed, placement, lambda loss: health.worker_lost(loss, "Replacing it"), publish)
        try:
            await first_of(stop.wait(), fleet.supervise())
        finally:
            folder.publish_endpoints(None)
            await fleet.close()

    with launched(config) as connect, exclusive(folder.path):
        folder.publish_endpoints(None)
        (folder.path / "logs").mkdir(exist_ok=True)
        if problems := list(model_checks.misfits(config, model_checks.open_model(config))):
            raise ConfigError(*problems)
        with connect():
            run_stoppable(until_stopped)


@contextmanager
def _ready(config: Config, console: Console, only_checking: bool = False) -> Iterator[Checked]:
    """Makes every check, and holds the run folder and the connection to Ray."""
    from baton.controller.launch import launched

    with ExitStack() as stack:
        connect = stack.enter_context(launched(config))
        from baton.controller import folder_checks, preflight, tracking
        from baton.controller.run_lock import exclusive

        problems = preflight.Problems()
        if checked := preflight.check_inputs(config, problems):
            with problems.collect():
                run_stoppable(lambda _: preflight.try_rewards(config, checked))
        with problems.collect():
            folder_checks.check_writable(config)
            if not only_checking and not problems:
                stack.enter_context(exclusive(Path(config.output_dir)))
            folder_checks.check_resumable(config, checked.identity if checked else {})
        with problems.collect():
            if only_checking:
                tracking.check_reachable(config)
        if only_checking or not problems:
            stack.enter_context(connect())
            with problems.collect():
                folder_checks.check_nodes(config, _place(config))
        problems.raise_any()
        assert checked is not None
        for note in checked.notes:
            console.say(note)
        yield checked


def _place(config: Config, with_trainers: bool = True) -> Placement:
    from baton.controller import cluster, model_checks
    from baton.controller.placement import plan

    placement = plan(config, cluster.nodes(), with_trainers)
    if placement.engine == "vllm":
        model_checks.check_vllm(config)
    return placement


def _with_api_key(config: Config, console: Console) -> Config:
    """A generated key goes to a file that only its owner can read, never to the terminal, which platforms log."""
    rollout = config.rollout
    if rollout.api_key or rollout.http_host in ("localhost", "::1") or rollout.http_host.startswith("127."):
        return config
    path = Path(config.output_dir, "api_key")
    if not path.exists():
        path.touch(mode=0o600)
        path.write_text(secrets.token_urlsafe(32))
    console.say(f"The endpoints' API key is in {path}.")
    return replace(config, rollout=replace(rollout, api_key=path.read_text().strip()))
