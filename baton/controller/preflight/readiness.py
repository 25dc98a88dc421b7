"""Every check that comes before a run, in order, and the placement that they end in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from baton.config.schema import Config
from baton.controller.checkpoints.export import finish_interrupted_export
from baton.controller.cluster import autoscaling
from baton.controller.cluster.launch import Connect
from baton.controller.cluster.placement import Placement
from baton.controller.fleet.http_access import check_http_host
from baton.controller.outputs.console import Console
from baton.controller.outputs.loggers import mlflow_logger
from baton.controller.outputs.loggers.choosing import chosen_loggers
from baton.controller.outputs.run_lock import exclusive
from baton.controller.preflight import folder_checks, inputs, model_checks, paths, replay_checks
from baton.controller.preflight.problems import Problems
from baton.controller.preflight.reward_trial import try_rewards
from baton.controller.signals import run_stoppable
from baton.support.storage import finish_interrupted_writes


@contextmanager
def ready(config: Config, connect: Connect, console: Console, only_checking: bool = False) -> Iterator[inputs.Checked]:
    """Makes every check, and holds the run folder and the connection to Ray."""
    with ExitStack() as stack:
        problems = Problems()
        if checked := check_task(config, problems):
            config = checked.config
            stack.callback(checked.start.close)
        with problems.collect():
            folder_checks.check_writable(config)
            if not only_checking and not problems:
                stack.enter_context(exclusive(Path(config.output_dir)))
                finish_interrupted_writes(Path(config.output_dir))
                finish_interrupted_export(Path(config.output_dir))
            newest = folder_checks.check_resumable(config, checked.identity if checked else {})
            if newest and checked:
                checked.mlflow_run_id = newest.mlflow_run_id
                checked.run_id = newest.run_id
            if checked and not only_checking and not problems:
                checked.start.keep()
        with problems.collect():
            chosen_loggers(config)
        if only_checking:
            with problems.collect():
                mlflow_logger.check_reachable(config)
        if only_checking or not problems:
            stack.enter_context(connect())
            with problems.collect():
                placement = place(config)
                folder_checks.check_nodes(config, placement)
        problems.raise_any()
        assert checked is not None
        for note in checked.notes + paths.rope_warnings(config, checked.chat, placement):
            console.say(note)
        yield checked


def check_task(config: Config, problems: Problems, needs_weights: bool = True) -> inputs.Checked | None:
    """The checks that need neither the run folder nor Ray."""
    if checked := inputs.check_inputs(config, problems, needs_weights):
        with problems.collect():
            run_stoppable(lambda stop: try_rewards(checked, stop))
    with problems.collect():
        check_http_host(config)
    return checked


def place(config: Config, with_trainers: bool = True) -> Placement:
    placement = autoscaling.plan_when_ready(config, with_trainers)
    if placement.engine == "vllm":
        model_checks.check_vllm(config)
    replay_checks.check_engine(config, placement)
    return placement
