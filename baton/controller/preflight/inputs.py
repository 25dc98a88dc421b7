"""Everything that can be known to be wrong before a worker starts. All problems are reported at once."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.train.backends.composer_parts import build_parts, fsdp_settings
from baton.algorithms.parts import training_identity
from baton.config.rules import without_idle_replicas
from baton.config.schema import INTERACTIVE, Config
from baton.controller.checkpoints.store import Checkpoints
from baton.controller.cluster.memory.lengths import Lengths, run_lengths
from baton.controller.data.draws import PromptSource
from baton.controller.data.sets import CheckedRows, draws_in
from baton.controller.preflight import mesh_checks, model_checks, replay_checks
from baton.controller.preflight.problems import Problems
from baton.controller.preflight.starting_point import StartingPoint
from baton.controller.preflight.task_checks import check_tasks
from baton.controller.preflight.truncation_notes import truncation_notes
from baton.controller.step.calling import load_step
from baton.models.text.chat import ChatFormat
from baton.types import GroupRequest


@dataclass
class Checked:
    """What the checks have opened and worked out, for the run to use."""

    config: Config  # with its starting point and its length resolved. It replaces the config that was given.
    chat: ChatFormat
    train_sets: list[CheckedRows]  # one for each task that has rows to draw
    eval_sets: list[CheckedRows]
    can_score: bool  # a reward, an environment or an agent scores some task's episodes
    identity: dict[str, str]  # what a resumed run must not change, by config key
    notes: list[str]
    start: StartingPoint  # holds the temporary files that `config` may name
    mlflow_run_id: str | None = None  # as the newest checkpoint has it
    run_id: str | None = None  # the same, for the other loggers
    stands_in_for: Config | None = None  # a trial's memory is planned for the sequences of the run that it tests

    @property
    def lengths(self) -> Lengths:
        return run_lengths(self.stands_in_for or self.config, self.chat.max_context, self.train_sets, self.eval_sets)

    def first_requests(self, task: str | None, count: int) -> list[GroupRequest]:
        """To try a task out: the first draws from its first set of prompts. There are none if it has no such set."""
        for rows in (*self.train_sets, *self.eval_sets):
            if rows.task == task and rows.has_prompts:
                return PromptSource(self.config, [rows]).block(1, count)
        return []


def check_inputs(config: Config, problems: Problems, needs_weights: bool = True) -> Checked | None:
    """The model's files, the user's code and every row. None if too much is wrong to go on."""
    prompter = None
    warnings: list[str] = []
    with problems.collect():
        start = StartingPoint(config)
        config = start.config
        warnings += [*start.notes, *truncation_notes(config.rollout)]
        prompter = Prompter(model_checks.open_model(config))
        problems.extend(model_checks.misfits(config, prompter.chat, needs_weights))
        if not problems:
            warnings += model_checks.check_files(config, prompter.chat) if needs_weights else []
            model_checks.check_lora_targets(config)
            replay_checks.check_model(config)
            mesh_checks.check_models(config)
    tasks = check_tasks(config, prompter, problems)
    with problems.collect():
        trained = training_identity(config)
    if config.train.backend == "composer":
        with problems.collect():
            build_parts(config.train.composer)
            fsdp_settings(config.train.composer)
    problems.extend(f"cluster.files: there is no {name}." for name in config.cluster.files if not Path(name).exists())

    if config.train.step not in (None, INTERACTIVE):
        with problems.collect():
            load_step(config.train.step)

    if problems or prompter is None:
        return None
    identity = {**tasks.identity(), **trained, **start.identity(trained["lora"]), "seed": str(config.seed)}
    notes = [*tasks.notes, *warnings]
    config = without_idle_replicas(_with_steps_for_passes(tasks.config, tasks.train_sets, notes))
    return Checked(config, prompter.chat, tasks.train_sets, tasks.eval_sets, tasks.can_score, identity, notes, start)


def _with_steps_for_passes(config: Config, train_sets: list[CheckedRows], notes: list[str]) -> Config:
    passes = config.train.passes
    if passes is None or not train_sets:
        return config
    draws_cut = 0  # by a run that is being extended, whose last batch was short
    with suppress(Exception):  # the checks of the folders say what is wrong with them
        draws_cut = next(Checkpoints(config).newest_first()).draws_cut
    steps = math.ceil((draws_in(passes, config, train_sets) + draws_cut) / config.train.prompts_per_step)
    rows = "as many rows as the tasks have together, drawn by weight," if config.tasks else "data.train"
    notes.append(f"train.passes: {passes:g} over {rows} comes to {steps:,} steps.")
    return replace(config, train=replace(config.train, steps=steps))
