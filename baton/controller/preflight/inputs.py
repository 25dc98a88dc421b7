"""Everything that can be known to be wrong before a worker starts. All problems are reported at once."""

from __future__ import annotations

import asyncio
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.episodes.runner import as_messages, with_prompt_text
from baton.actors.rollout.episodes.task import Task
from baton.actors.train.backends.composer_parts import build_parts, fsdp_settings
from baton.algorithms.parts import training_identity
from baton.config.schema import Config, DataConfig
from baton.controller.data.draws import CheckedRows, PromptSource
from baton.controller.data.prompts import make_example, prompt_columns
from baton.controller.data.rows import Rows, has_subset
from baton.controller.preflight import model_checks
from baton.controller.preflight.row_checks import RowChecker
from baton.controller.preflight.starting_point import StartingPoint
from baton.controller.signals import unless_stopped
from baton.errors import ConfigError
from baton.models.chat import ChatFormat
from baton.models.messages import BadRow
from baton.rewards.calling import Reward, reward_names
from baton.rewards.pool import RewardPool
from baton.types import Episode, TokenSequence, Transcript

_SAMPLE_REPLIES = ("42", "The answer is 7.")


@dataclass
class Checked:
    config: Config  # with its starting point resolved. It replaces the config that was given.
    chat: ChatFormat
    train: CheckedRows
    eval: CheckedRows | None
    identity: dict[str, str]  # what a resumed run must not change, by config key
    notes: list[str]
    start: StartingPoint  # holds the temporary files that `config` may name
    mlflow_run_id: str | None = None  # as the newest checkpoint has it


class Problems(list[str]):
    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.extend(problem for problem in error.problems if problem not in self)

    def raise_any(self) -> None:
        if self:
            raise ConfigError(*self)


def check_inputs(config: Config, problems: Problems) -> Checked | None:
    """The model's files, the user's code and every row. None if too much is wrong to go on."""
    prompter, task, rewards, notes, warnings = None, None, dict[str, Reward](), list[str](), list[str]()
    with problems.collect():
        start = StartingPoint(config)
        config = start.config
        warnings += start.notes
        prompter = Prompter(model_checks.open_model(config))
        problems.extend(model_checks.misfits(config, prompter.chat))
        if not problems:
            warnings += model_checks.check_files(config, prompter.chat)
            model_checks.adapter_parameters(config, prompter.chat)
    with problems.collect():
        task = Task(config.rollout)
        warnings += task.notes
        if not config.rewards and not task.scores:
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

    sets: dict[str, CheckedRows] = {}
    users: list[Reward | Task] = [*rewards.values(), task] if task else [*rewards.values()]
    asked = list(dict.fromkeys(name for user in users for name in user.required_columns))
    needed = [*prompt_columns(config.data), *asked, *(name for r in rewards.values() for name in r.mapped_from)]
    for key in ("data.train", "data.eval") if config.data.eval is not None else ("data.train",):
        with problems.collect():
            rows = _open_rows(config.data, key, needed)
            columns, fitting = _columns_of(rows, config.data), {}
            for name, reward in rewards.items():
                with problems.collect():
                    reward.check(columns, task is None or task.lends_environments)
                    fitting[name] = reward
            with problems.collect():
                if task:
                    task.check(columns)
            checker = RowChecker(config, prompter, task, fitting, [name for name in asked if name in columns])
            sets[key] = checker.check(rows, key, config.eval.max_rows if key == "data.eval" else None, notes)
    if problems or prompter is None:
        return None
    identity = {
        "data.train": sets["data.train"].fingerprint,
        **trained,
        **start.identity(trained["lora"]),
        "seed": str(config.seed),
        "data.shuffle": str(config.data.shuffle),
    }
    train, held_out = sets["data.train"], sets.get("data.eval")
    notes += [*warnings, *_overlap(config, train, held_out)]
    return Checked(config, prompter.chat, train, held_out, identity, notes, start)


def _open_rows(data: DataConfig, key: str, needed: list[str]) -> Rows:
    if key == "data.train":
        return Rows(data.train, data.train_split, data.subset, needed, key, data.revision)
    assert data.eval is not None
    is_same_source = data.eval == data.train
    revision = data.eval_revision or (data.revision if is_same_source else None)
    subset = data.eval_subset
    if subset is None and data.subset and (is_same_source or has_subset(data.eval, data.subset, revision)):
        subset = data.subset
    return Rows(data.eval, data.eval_split, subset, needed, key, revision)


def _columns_of(rows: Rows, data: DataConfig) -> list[str]:
    try:
        return list(make_example(rows[0], data).columns)
    except BadRow:  # it is reported with the other rows' problems
        return list(rows[0])


def _overlap(config: Config, train: CheckedRows, held_out: CheckedRows | None) -> list[str]:
    """An environment or an agent may make different tasks of equal prompts."""
    if held_out is None or config.rollout.environment or config.rollout.agent:
        return []
    if not (count := np.isin(held_out.prompt_hashes, train.prompt_hashes).sum()):
        return []
    return [f"Warning: {count:,} of the {len(held_out.usable):,} prompts in data.eval are also in data.train."]


async def try_rewards(config: Config, checked: Checked, stop: asyncio.Event) -> None:
    """Calls each reward on made-up replies, in real workers. One that fails on all of them is a problem.

    Reward models and rewards that take `environments` are left out, since nothing that they need is running.
    """
    pool = RewardPool(config.rewards, len(config.rewards), config.rollout.reward_memory_gb, config.train.steps)
    block = [with_prompt_text(request, checked.chat) for request in PromptSource(config, checked.train).block(1)]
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
