"""`baton train`: training to the last step, from the newest checkpoint if there is one."""

from __future__ import annotations

from baton.config.schema import Config
from baton.config.secrets import without_passwords
from baton.controller.cluster.launch import Connect
from baton.controller.export import copy_url
from baton.controller.fleet.http_access import with_api_key
from baton.controller.outputs.console import Console
from baton.controller.outputs.recorder import Recorder
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.preflight.readiness import place, ready
from baton.controller.run import Run
from baton.controller.signals import run_stoppable
from baton.errors import BatonError
from baton.types import TrainResult


def run(config: Config, connect: Connect) -> TrainResult:
    console, folder, status = Console(), RunFolder(config), "FAILED"
    with ready(config, connect, console) as checked:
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
                run_stoppable(lambda stop: Run(keyed, checked, recorder, stop).to_the_end(lambda: place(config)))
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
