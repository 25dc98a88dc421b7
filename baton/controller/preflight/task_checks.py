"""Checking each task as if it were the run's only one: its tools, environment or agent, its rewards and its rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.episodes.task import Task
from baton.config.data import eval_key
from baton.config.rules import needs_rewards
from baton.config.schema import Config, TaskConfig
from baton.config.tasks import in_task, is_ever_drawn
from baton.controller.data.sets import CheckedRows
from baton.controller.preflight.data_checks import Consumers, check_data
from baton.controller.preflight.problems import Problems
from baton.errors import ConfigError
from baton.rewards.calling import Reward, reward_names


@dataclass
class CheckedTasks:
    config: Config  # with each task's prompt column settled
    train_sets: list[CheckedRows] = field(default_factory=list)
    eval_sets: list[CheckedRows] = field(default_factory=list)
    can_score: bool = False  # in any task
    notes: list[str] = field(default_factory=list)

    def identity(self) -> dict[str, str]:
        """What a resumed run must not change. A mixture may gain and lose tasks, but it stays a mixture."""
        identity = {"data.train": "that of each task"} if self.config.tasks and self.train_sets else {}
        for rows in self.train_sets:
            identity[in_task(rows.task, "data.train")] = rows.fingerprint
            identity[in_task(rows.task, "data.shuffle")] = str(rows.view(self.config).data.shuffle)
        return identity


def check_tasks(config: Config, prompter: Prompter | None, problems: Problems) -> CheckedTasks:
    found = CheckedTasks(config)
    about_the_model = prompter and prompter.tools.description
    for name, view in config.by_task().items():
        own_problems, notes = Problems(), list[str]()
        consumers = _load_consumers(view, name, prompter, own_problems, notes)
        settled, sets = check_data(view, consumers, own_problems, notes)
        found.config = settled if name is None else _with_prompt_column(found.config, name, settled)
        if train := sets.pop("data.train", None):
            found.train_sets.append(train)
        found.eval_sets += sets.values()
        found.can_score |= consumers.can_score
        problems.extend(in_task(name, problem) for problem in own_problems)
        found.notes += [note if note == about_the_model else in_task(name, note) for note in notes]
    found.notes = list(dict.fromkeys([*found.notes, *_overlaps(found), *_describe_mixture(config)]))
    return found


def _load_consumers(
    config: Config, name: str | None, prompter: Prompter | None, problems: Problems, notes: list[str]
) -> Consumers:
    rewards: dict[str, Reward] = {}
    for i, (reward_name, entry) in enumerate(zip(reward_names(config.rewards), config.rewards)):
        with problems.collect():
            reward = rewards[reward_name] = Reward(entry, f"rewards.{i}")
            if reward.is_model:
                reward.function.check(f"rewards.{i}")
    task = None
    with problems.collect():
        task = Task(config.rollout, any(reward.takes_environments for reward in rewards.values()))
        notes += task.notes
        if needs_rewards(config) and not config.rewards and not task.scores:
            raise ConfigError("rewards: nothing would score an episode. Add one, or give the environment get_reward().")
    if config.rollout.agent and config.rollout.agent_sampling == "run":
        notes.append(
            "rollout.agent: its replies are sampled with the run's temperature, top_p and top_k, whatever a request "
            "asks for. rollout.agent_sampling can change that."
        )
    can_score = bool(config.rewards) or task is None or task.scores
    return Consumers(prompter, task, rewards, can_score, name)


def _with_prompt_column(config: Config, name: str, settled: Config) -> Config:
    task, column = config.tasks[name], settled.data.prompt_column
    if column == config.of_task(name).data.prompt_column:
        return config
    return replace(config, tasks=config.tasks | {name: replace(task, data=task.data | {"prompt_column": column})})


def _overlaps(found: CheckedTasks) -> list[str]:
    """A held-out prompt may be in any task's training rows. An environment or an agent may tell equal ones apart."""

    def are_as_given(rows: CheckedRows) -> bool:
        rollout = rows.view(found.config).rollout
        return not (rollout.environment or rollout.agent)

    warnings = []
    for held_out in filter(are_as_given, found.eval_sets):
        for train in filter(are_as_given, found.train_sets):
            if count := np.isin(held_out.prompt_hashes, train.prompt_hashes).sum():
                prompts = f"{len(held_out.usable):,} prompts in {in_task(held_out.task, eval_key(held_out.name))}"
                warnings.append(f"Warning: {count:,} of the {prompts} are also in {in_task(train.task, 'data.train')}.")
    return warnings


def _describe_mixture(config: Config) -> list[str]:
    if not config.tasks:
        return []
    return [f"Tasks, by weight: {'; '.join(f'{name} {_weight(task)}' for name, task in config.tasks.items())}."]


def _weight(task: TaskConfig) -> str:
    if not is_ever_drawn(task):
        return "0, so it is not trained on"
    if not isinstance(task.weight, dict):
        return f"{task.weight:g}"
    return ", ".join(f"{weight:g} at step {step:,}" for step, weight in sorted(task.weight.items()))
