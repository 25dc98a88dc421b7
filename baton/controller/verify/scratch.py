"""A session that leaves nothing behind: its folder is temporary, and it logs nothing to MLflow."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from baton.config.health import HealthConfig
from baton.config.rules import without_idle_replicas
from baton.config.schema import INTERACTIVE, CheckpointConfig, ComposerConfig, Config, EpisodesConfig, EvalConfig
from baton.config.secrets import without_passwords
from baton.config.tasks import is_ever_drawn
from baton.controller.checkpoints.store import Checkpoints
from baton.controller.health import Health
from baton.controller.opening import running
from baton.controller.outputs.console import Console
from baton.controller.outputs.recorder import Recorder
from baton.controller.outputs.run_folder import RunFolder
from baton.controller.outputs.tracking import NoTracker
from baton.controller.preflight.inputs import Checked
from baton.controller.run import Run
from baton.errors import BatonError, ConfigError, one_line
from baton.models.stored.model import StoredModel
from baton.types import Metrics

_LAYER_CHANGE = 0.1  # enough to move the log-probs by far more than rounding does


@contextmanager
def scratch_config(config: Config) -> Iterator[Config]:
    """The config for the trial. Its folders are made beside the run's, because every node can reach that place."""
    output = Path(config.output_dir).absolute()
    nearest = next(folder for folder in (output, *output.parents) if folder.is_dir())
    try:
        folder = Path(tempfile.mkdtemp(prefix=".baton-verify-", dir=nearest))
    except OSError as error:
        raise ConfigError(f"output_dir: cannot write in {nearest}. {error.strerror}") from None
    checkpoints = CheckpointConfig(every=None, dir=config.checkpoint.dir and f"{config.checkpoint.dir}/{folder.name}")
    trial = _with_a_plain_update(without_idle_replicas(config))
    trial = replace(trial, output_dir=str(folder), checkpoint=checkpoints)
    try:
        yield trial
    except BatonError as error:
        if logs := list(folder.glob("logs/*")):
            kept = shutil.copytree(logs[0].parent, tempfile.mkdtemp(prefix="baton-verify-"), dirs_exist_ok=True)
            raise BatonError(f"{error}\nThe workers' logs are in {kept}.") from None
        raise
    finally:
        has_begun = (folder / "run.json").exists()  # if not, checkpoint.dir may be what was refused
        shutil.rmtree(folder, ignore_errors=True)
        if checkpoints.dir and has_begun:
            _remove_checkpoints(trial)


def _remove_checkpoints(trial: Config) -> None:
    """A failure must not hide the trial's outcome."""
    try:
        Checkpoints(trial).remove_all()
    except Exception as error:  # each file system has its own
        Console().say(without_passwords(f"Warning: {trial.checkpoint.dir} could not be removed. {one_line(error)}"))


def _with_a_plain_update(config: Config) -> Config:
    """The same models, layout and memory settings, with one update a step whose gradient is simple to recompute.

    After AdamW's first step, its first moment is that gradient times 1 - beta1. So the checkpoint shows the gradient.
    """
    algorithm = replace(
        config.algorithm,
        normalizer="tokens",
        minibatches=1,
        epochs=1,
        max_step_kl=None,
        kl_in="reward",  # the reference is still run, and advantages that are given leave its penalty out
        entropy_coef=0.0,
        max_staleness=0,
        max_correction=None,
        mask_truncated=False,
    )
    train = replace(
        config.train,
        step=INTERACTIVE,
        optimizer="adamw",
        warmup_steps=0,
        schedule="constant",
        max_grad_norm=None,
        composer=ComposerConfig(fsdp=config.train.composer.fsdp),
    )
    tasks = {name: replace(task, weight=float(is_ever_drawn(task))) for name, task in config.tasks.items()}
    if tasks:  # one batch then has every task
        train = replace(train, prompts_per_step=sum(map(is_ever_drawn, tasks.values())))
    return replace(
        config,
        tasks=tasks,
        algorithm=algorithm,
        train=train,
        rollout=replace(config.rollout, http=False),
        eval=EvalConfig(),
        health=HealthConfig(),
        episodes=EpisodesConfig(every=None),
        cluster=replace(config.cluster, max_restarts=0),
    )


@contextmanager
def scratch_run(checked: Checked) -> Iterator[Run]:
    """Its fleet has started. Nothing is saved or exported at the end."""
    config = checked.config
    checked = replace(checked, config=replace(config, train=replace(config.train, lr=_learning_rate(config))))
    folder = RunFolder(checked.config)
    folder.begin(checked.identity, False, None)
    recorder = Recorder(checked.config, folder, _ConsoleWithoutSteps(), checked.chat, tracker=NoTracker)
    recorder.health = _HealthWithoutStepChecks(checked.config, recorder.event)
    with running(checked, recorder) as run:
        with run.loop.stopping_on_signals():
            run.resume()
        yield run


def _learning_rate(config: Config) -> float:
    """AdamW's first step moves each weight by the rate. A layer's output moves by that times its width, or alpha."""
    width = StoredModel(config.model).language_config().get_text_config().hidden_size
    return _LAYER_CHANGE / (config.lora.alpha if config.lora.rank else width)


class _HealthWithoutStepChecks(Health):
    """A gap between the sampler and the trainer would end the trial before it had found the cause."""

    def check_step(self, metrics: Metrics) -> None:
        pass


class _ConsoleWithoutSteps(Console):
    def step(self, metrics: Metrics, total: int | None) -> None:
        pass
