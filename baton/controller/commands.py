"""What `baton train`, `check`, `eval` and `serve` do on the first node, once the config is valid."""

from __future__ import annotations

import asyncio
import textwrap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from baton.config.schema import Config
from baton.config.secrets import without_passwords
from baton.controller import autoscaling, folder_checks, model_checks, preflight, tracking
from baton.controller.console import Console
from baton.controller.dispatch import WorkerLost
from baton.controller.export import copy_url, finish_interrupted_export
from baton.controller.fleet import Fleet
from baton.controller.health import Health
from baton.controller.http_access import check_http_host, with_api_key
from baton.controller.placement import Placement
from baton.controller.recorder import Recorder
from baton.controller.run import Run
from baton.controller.run_folder import RunFolder
from baton.controller.run_lock import exclusive
from baton.controller.signals import first_of, run_stoppable, unless_stopped
from baton.controller.smoke import smoke_test
from baton.errors import BatonError, ConfigError
from baton.storage import finish_interrupted_writes
from baton.types import TrainResult

Connect = Callable[[], AbstractContextManager[None]]  # to Ray


def train(config: Config, connect: Connect) -> TrainResult:
    console, folder, status = Console(), RunFolder(config), "FAILED"
    with _ready(config, connect, console) as checked:
        finished = folder.state().get("finished") == config.train.steps
        folder.begin(checked.identity, finished, checked.mlflow_run_id)
        recorder = Recorder(config, folder, console, checked.chat, trains=not finished)
        try:
            if finished:
                console.say(f"This run has finished its {config.train.steps} steps. Raise train.steps to extend it.")
                if changed := folder.unused_changes():
                    console.say(
                        f"Warning: nothing was trained, so the changes to {', '.join(changed)} had no effect. The "
                        "model and metrics are the earlier run's. To train with them, choose another output_dir."
                    )
                recorder.tracker.catch_up()
            else:
                keyed = with_api_key(config, console)
                run_stoppable(lambda stop: Run(keyed, checked, recorder, stop).to_the_end(lambda: _place(config)))
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        except OSError as error:
            raise BatonError(f"The run cannot go on: {error}. Its checkpoints are whole.") from error
        finally:
            report = recorder.close(status)
    if report:
        console.say(f"Report: {report}")
    if url := not finished and copy_url(config, folder.state()["finished"]):
        console.say(f"A copy of the model: {without_passwords(url)}")
    console.say(f"Model: {folder.model}\nMLflow: {recorder.tracker.how_to_open()}")
    return TrainResult(recorder.final_metrics(), folder.model.absolute())


def check(config: Config, connect: Connect, smoke: bool = False) -> None:
    console = Console()
    with _ready(config, connect, console, only_checking=True) as checked:
        placement = _place(config)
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


def evaluate(config: Config, connect: Connect, trained: bool = False) -> None:
    from baton.controller import evaluation

    config, console, problems = evaluation.eval_config(config, trained), Console(), preflight.Problems()
    checked = _check_task(config, problems)
    with problems.collect():
        folder_checks.check_writable(config)
    problems.raise_any()
    assert checked is not None and checked.eval is not None
    data, health = checked.eval, Health(config, lambda _, message: console.say(message))

    async def score(stop: asyncio.Event) -> None:
        own = with_api_key(evaluation.in_own_folder(config), console)
        fleet = Fleet(own, placement, lambda loss: health.worker_lost(loss, "Replacing it"), lambda _: None)
        try:
            await unless_stopped(stop, first_of(evaluation.score(own, data, fleet, console), fleet.supervise()))
        finally:
            await fleet.close()

    with connect():
        placement = _place(config, with_trainers=False)
        folder_checks.check_nodes(config, placement)
        for note in checked.notes:
            console.say(note)
        evaluation.announce(config, len(data.usable), console)
        try:
            run_stoppable(score)
        except (OSError, WorkerLost) as error:
            raise BatonError(f"The evaluation cannot go on: {error}") from error


def serve(config: Config, connect: Connect) -> None:
    rollout = replace(config.rollout, http=True, tools=[], environment=None, agent=None)
    config, console = replace(config, rollout=rollout, rewards=[]), Console()
    folder, health = RunFolder(config), Health(config, lambda _, message: console.say(message))

    def publish(urls: list[str]) -> None:
        folder.publish_endpoints(urls)
        console.say("\n".join(["Serving at:", *urls]))

    async def until_stopped(stop: asyncio.Event) -> None:
        placement, keyed = _place(config, with_trainers=False), with_api_key(config, console)
        fleet = Fleet(keyed, placement, lambda loss: health.worker_lost(loss, "Replacing it"), publish)
        try:
            await first_of(stop.wait(), fleet.supervise())
        finally:
            folder.publish_endpoints(None)
            await fleet.close()

    chat = model_checks.open_model(config)
    if problems := list(model_checks.misfits(config, chat)):
        raise ConfigError(*problems)
    for warning in model_checks.check_files(config, chat):
        console.say(warning)
    folder_checks.check_writable(config)
    check_http_host(config)
    with exclusive(folder.path):
        folder.publish_endpoints(None)
        (folder.path / "logs").mkdir(exist_ok=True)
        with connect():
            run_stoppable(until_stopped)


@contextmanager
def _ready(
    config: Config, connect: Connect, console: Console, only_checking: bool = False
) -> Iterator[preflight.Checked]:
    """Makes every check, and holds the run folder and the connection to Ray."""
    with ExitStack() as stack:
        problems = preflight.Problems()
        checked = _check_task(config, problems)
        with problems.collect():
            folder_checks.check_writable(config)
            if not only_checking and not problems:
                stack.enter_context(exclusive(Path(config.output_dir)))
                finish_interrupted_writes(Path(config.output_dir))
                finish_interrupted_export(Path(config.output_dir))
            newest = folder_checks.check_resumable(config, checked.identity if checked else {})
            if newest and checked:
                checked.mlflow_run_id = newest.mlflow_run_id
        if only_checking:
            with problems.collect():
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


def _check_task(config: Config, problems: preflight.Problems) -> preflight.Checked | None:
    """The checks that need neither the run folder nor Ray."""
    if checked := preflight.check_inputs(config, problems):
        with problems.collect():
            run_stoppable(lambda stop: preflight.try_rewards(config, checked, stop))
    with problems.collect():
        check_http_host(config)
    return checked


def _place(config: Config, with_trainers: bool = True) -> Placement:
    placement = autoscaling.plan_when_ready(config, with_trainers)
    if placement.engine == "vllm":
        model_checks.check_vllm(config)
    return placement
