"""Everything that can be known to be wrong before a worker starts. All problems are reported at once."""

from __future__ import annotations

import asyncio
import math
import operator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.episodes.runner import as_messages, with_prompt_text
from baton.actors.rollout.episodes.task import Task
from baton.actors.train.backends.composer_parts import build_parts, fsdp_settings
from baton.algorithms.parts import training_identity
from baton.config.rules import needs_rewards, without_idle_replicas
from baton.config.schema import INTERACTIVE, Config
from baton.controller.checkpoints.store import Checkpoints
from baton.controller.cluster.memory.lengths import Lengths, run_lengths
from baton.controller.data.draws import CheckedRows, PromptSource
from baton.controller.preflight import mesh_checks, model_checks, replay_checks
from baton.controller.preflight.data_checks import Consumers, check_data
from baton.controller.preflight.problems import Problems
from baton.controller.preflight.starting_point import StartingPoint
from baton.controller.signals import unless_stopped
from baton.controller.step.calling import load_step
from baton.errors import ConfigError
from baton.models.text.chat import ChatFormat
from baton.rewards.calling import Reward, reward_names
from baton.rewards.pool import RewardPool
from baton.types import Episode, TokenSequence, Transcript

_SAMPLE_REPLIES = ("42", "The answer is 7.")


@dataclass
class Checked:
    """What the checks have opened and worked out, for the run to use."""

    config: Config  # with its starting point and its length resolved. It replaces the config that was given.
    chat: ChatFormat
    train: CheckedRows | None
    eval: CheckedRows | None
    can_score: bool  # a reward, an environment or an agent scores episodes
    identity: dict[str, str]  # what a resumed run must not change, by config key
    notes: list[str]
    start: StartingPoint  # holds the temporary files that `config` may name
    mlflow_run_id: str | None = None  # as the newest checkpoint has it
    stands_in_for: Config | None = None  # a trial's memory is planned for the sequences of the run that it tests

    @property
    def lengths(self) -> Lengths:
        return run_lengths(self.stands_in_for or self.config, self.chat.max_context, self.train, self.eval)

    @property
    def rows_to_sample(self) -> CheckedRows | None:
        """The first set whose rows are prompts."""
        return next((rows for rows in (self.train, self.eval) if rows and rows.has_prompts), None)


def check_inputs(config: Config, problems: Problems, needs_weights: bool = True) -> Checked | None:
    """The model's files, the user's code and every row. None if too much is wrong to go on."""
    prompter, task = None, None
    rewards: dict[str, Reward] = {}
    notes: list[str] = []
    warnings: list[str] = []
    with problems.collect():
        start = StartingPoint(config)
        config = start.config
        warnings += start.notes
        prompter = Prompter(model_checks.open_model(config))
        problems.extend(model_checks.misfits(config, prompter.chat, needs_weights))
        if not problems:
            warnings += model_checks.check_files(config, prompter.chat) if needs_weights else []
            model_checks.check_lora_targets(config)
            replay_checks.check_model(config)
            mesh_checks.check_models(config)
    with problems.collect():
        task = Task(config.rollout)
        warnings += task.notes
        if needs_rewards(config) and not config.rewards and not task.scores:
            raise ConfigError("rewards: nothing would score an episode. Add one, or give the environment get_reward().")
    for i, (name, entry) in enumerate(zip(reward_names(config.rewards), config.rewards)):
        with problems.collect():
            reward = rewards[name] = Reward(entry, f"rewards.{i}")
            if reward.is_model:
                reward.function.check(f"rewards.{i}")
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

    can_score = bool(config.rewards) or task is None or task.scores
    config, sets = check_data(config, Consumers(prompter, task, rewards, can_score), problems, notes)
    if problems or prompter is None:
        return None
    train, held_out = sets.get("data.train"), sets.get("data.eval")
    identity = {
        **({"data.train": train.fingerprint, "data.shuffle": str(config.data.shuffle)} if train else {}),
        **trained,
        **start.identity(trained["lora"]),
        "seed": str(config.seed),
    }
    notes += [*warnings, *_overlap(config, train, held_out)]
    config = without_idle_replicas(_with_steps_for_passes(config, train, notes))
    return Checked(config, prompter.chat, train, held_out, can_score, identity, notes, start)


def _with_steps_for_passes(config: Config, train: CheckedRows | None, notes: list[str]) -> Config:
    passes = config.train.passes
    if passes is None or train is None:
        return config
    draws_cut = 0  # by a run that is being extended, whose last batch was short
    with suppress(Exception):  # the checks of the folders say what is wrong with them
        draws_cut = next(Checkpoints(config).newest_first()).draws_cut
    steps = math.ceil((train.draws_in(passes) + draws_cut) / config.train.prompts_per_step)
    notes.append(f"train.passes: {passes:g} over data.train comes to {steps:,} steps.")
    return replace(config, train=replace(config.train, steps=steps))


def _overlap(config: Config, train: CheckedRows | None, held_out: CheckedRows | None) -> list[str]:
    """An environment or an agent may make different tasks of equal prompts."""
    if train is None or held_out is None or config.rollout.environment or config.rollout.agent:
        return []
    if not (count := np.isin(held_out.prompt_hashes, train.prompt_hashes).sum()):
        return []
    return [f"Warning: {count:,} of the {len(held_out.usable):,} prompts in data.eval are also in data.train."]


async def try_rewards(config: Config, checked: Checked, stop: asyncio.Event) -> None:
    """Calls each reward on made-up replies, in real workers. One that fails on all of them is a problem.

    Reward models and rewards that take `environments` are left out, since nothing that they need is running.
    """
    prompts = checked.rows_to_sample
    if prompts is None or not config.rewards:
        return
    pool = RewardPool(config.rewards, len(config.rewards), config.rollout.reward_memory_gb, config.train.steps)
    block = [with_prompt_text(request, checked.chat) for request in PromptSource(checked.config, prompts).block(1)]
    failing: dict[str, str] | None = None
    try:
        for reply, request in zip(_SAMPLE_REPLIES, (block[0], block[-1])):
            ids = np.array(checked.chat.encode(reply), np.int32)
            messages = [
                *as_messages(request.prompt, config.data.system_prompt),
                {"role": "assistant", "content": reply},
            ]
            transcript = Transcript(reply, messages, [TokenSequence(ids, ids * 0 + 1, ids * 0.0, ids * 0)])
            played = [(Episode(0, request.row, 0, i), transcript) for i in range(len(request.indices))]
            scoring = asyncio.gather(pool.score(request, played[:1]), pool.score(request, played, as_group=True))
            errors = operator.or_(*await unless_stopped(stop, scoring))
            failing = {name: error for name, error in errors.items() if failing is None or name in failing}
            if not failing:
                return
    finally:
        pool.close()
        await pool.reaped()
    raise ConfigError(
        *(f"rewards: on a sample reply to row {request.row}: {error}" for error in (failing or {}).values())
    )
