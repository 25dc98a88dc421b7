"""What surrounds every run, whoever drives it: the checks, the run folder, MLflow and the fleet's lifetime."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from baton.controller.checkpoints.saving import Saver
from baton.controller.fleet.http_access import with_api_key
from baton.controller.fleet_calls import FleetCalls
from baton.controller.outputs.console import Console
from baton.controller.outputs.recorder import Recorder
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.preflight.inputs import Checked
from baton.controller.preflight.memory_checks import with_memory_plan
from baton.controller.preflight.readiness import place
from baton.controller.recovery import Recovery
from baton.controller.run import Run
from baton.controller.signals import ControllerLoop


@contextmanager
def recording(checked: Checked, console: Console, trains: bool = True) -> Iterator[Recorder]:
    """Opens the run folder and the MLflow run. In the end it writes the report, and tells MLflow how the run ended."""
    folder = RunFolder(checked.config)
    folder.begin(checked.identity, not trains, checked.mlflow_run_id, checked.run_id)
    recorder = Recorder(checked.config, folder, console, checked.chat, trains)
    status = "FAILED"
    try:
        yield recorder
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        report = recorder.close(status)
    if report:
        console.say(f"Report: {report}")


@contextmanager
def running(checked: Checked, recorder: Recorder) -> Iterator[Run]:
    """The fleet starts with the run's first `resume`, and ends with this block."""
    config = with_api_key(checked.config, recorder.console)
    saver = Saver(config, checked.identity, recorder)
    recovery = Recovery(config, lambda: with_memory_plan(config, place(config), checked.lengths), recorder, saver)
    with closing(ControllerLoop()) as loop:
        calls = FleetCalls(loop, recovery)
        try:
            yield Run(replace(checked, config=config), recorder, saver, calls, loop)
        finally:
            with loop.stopping_on_signals():
                calls.close()
