"""`baton train`: training to the last step, from the newest checkpoint if there is one."""

from __future__ import annotations

from contextlib import nullcontext

from baton.config.schema import INTERACTIVE, Config
from baton.config.secrets import without_passwords
from baton.controller.checkpoints.export import copy_url
from baton.controller.cluster.launch import Connect
from baton.controller.loop import train_to_the_end
from baton.controller.opening import recording, running
from baton.controller.outputs.console import Console
from baton.controller.outputs.recorder import Recorder
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.preflight.inputs import Checked
from baton.controller.preflight.readiness import ready
from baton.controller.step.builtin import built_in_step
from baton.controller.step.calling import own_step
from baton.errors import BatonError, ConfigError
from baton.types import TrainResult


def run(config: Config, connect: Connect) -> TrainResult:
    if config.train.step == INTERACTIVE:
        raise ConfigError("train.step: this config is a baton.Session's. Open it with one, or set train.step=null.")
    console = Console()
    with ready(config, connect, console) as checked:
        config = checked.config
        folder = RunFolder(config)
        has_finished = folder.state().get("finished") == config.train.steps
        with recording(checked, console, trains=not has_finished) as recorder:
            try:
                if has_finished:
                    _explain_finished(config, recorder)
                else:
                    _train(checked, recorder)
            except OSError as error:
                raise BatonError(f"The run cannot go on: {error}. Its checkpoints are whole.") from error
    if url := not has_finished and copy_url(config, folder.state()["finished"]):
        console.say(f"A copy of the model: {without_passwords(url)}")
    console.say(f"Model: {folder.model}\nMLflow: {recorder.tracker.how_to_open()}")
    return TrainResult(recorder.final_metrics(), folder.model.absolute())


def _train(checked: Checked, recorder: Recorder) -> None:
    code = checked.config.train.step
    steps = nullcontext(built_in_step(checked.config)) if code is None else own_step(code)
    with steps as step, running(checked, recorder) as run, run.loop.stopping_on_signals():
        train_to_the_end(run, step)
        run.keep_episodes_readable()


def _explain_finished(config: Config, recorder: Recorder) -> None:
    length = "train.passes" if config.train.passes else "train.steps"
    recorder.console.say(f"This run has finished its {config.train.steps} steps. Raise {length} to extend it.")
    if changed := recorder.folder.unused_changes():
        recorder.console.say(
            f"Warning: nothing was trained, so the changes to {', '.join(changed)} had no effect. The model and "
            "metrics are the earlier run's. To train with them, choose another output_dir."
        )
    recorder.tracker.catch_up()
