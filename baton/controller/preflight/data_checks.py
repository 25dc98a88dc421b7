"""Opening `data.train` and `data.eval`, deciding what their rows are for, and checking them for that."""

from __future__ import annotations

from dataclasses import dataclass, replace

from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.episodes.task import Task
from baton.config.data import eval_key
from baton.config.schema import Config, DataConfig
from baton.controller.data import conversations
from baton.controller.data.prompts import TASK, make_example, prompt_columns, with_task
from baton.controller.data.rows import Rows, has_subset
from baton.controller.data.sets import CheckedRows
from baton.controller.preflight.problems import Problems
from baton.controller.preflight.row_checks import RowChecker, Uses
from baton.errors import ConfigError
from baton.models.text.messages import BadRow
from baton.rewards.calling import Reward
from baton.types import Row

_CONVERSATION_COLUMNS = ("messages", "conversations")  # where data sets for supervised training keep them


@dataclass
class Consumers:
    """What will read the rows. A part that could not be loaded is None or missing, and its checks are left out."""

    prompter: Prompter | None
    task: Task | None
    rewards: dict[str, Reward]
    can_score: bool
    task_name: str | None  # under `tasks`

    def required_columns(self) -> list[str]:
        users: list[Reward | Task] = [*self.rewards.values(), *([self.task] if self.task else [])]
        return list(dict.fromkeys(name for user in users for name in user.required_columns))


def check_data(
    config: Config, consumers: Consumers, problems: Problems, notes: list[str]
) -> tuple[Config, dict[str, CheckedRows]]:
    """For one task's config. Returns it with its prompt column settled, and the sets by their keys."""
    trained: dict[str, str | None] = {"data.train": None} if config.data.train else {}
    held_out = {eval_key(name): name for name in config.data.by_eval_set()}
    sets: dict[str, CheckedRows] = {}
    rollout = config.rollout
    has_tools = bool(rollout.tools or rollout.mcp_servers or rollout.agent or rollout.http)  # a client may send some
    for key, name in (trained | held_out).items():
        with problems.collect():
            view = config if name is None else replace(config, data=config.data.by_eval_set()[name])
            rows = _open_rows(view, key, consumers)
            if config.algorithm.name == "sft" and not sets and name is None:
                view = config = _with_conversation_column(config, rows[0], notes)
            uses = _uses_of_eval(view, key, rows[0], consumers) if key in held_out else _uses_of_train(view, rows[0])
            checker = _checker(view, consumers, rows, uses, problems)
            limit = config.eval.max_rows if key in held_out else None
            checked = checker.check(rows, key, limit, notes, consumers.task_name)
            sets[key] = replace(checked, name=name, can_score=consumers.can_score)
            has_tools |= checker.has_tools
            if consumers.task_name and rows[0].get(TASK, consumers.task_name) != consumers.task_name:
                notes.append(f"{key}: the rows keep their own column '{TASK}', so it does not name their task.")
    if has_tools and consumers.prompter:
        notes.append(consumers.prompter.tools.description)
    return config, sets


def _uses_of_train(config: Config, first: Row) -> Uses:
    """A user's step may do anything with its rows, so they are checked for what the first looks fit for."""
    is_supervised = config.algorithm.name == "sft"
    if config.train.step is None:
        return Uses(prompts=not is_supervised, replies=is_supervised)
    if is_supervised and _has_reply(first, config.data):
        return Uses(prompts=False, replies=True)
    has_prompt = all(name in first for name in prompt_columns(config.data))
    return Uses(prompts=has_prompt and config.rollout.replicas > 0, replies=False)


def _uses_of_eval(config: Config, key: str, first: Row, consumers: Consumers) -> Uses:
    has_measure = consumers.can_score or bool(config.teacher.name)
    samples = has_measure and config.rollout.replicas > 0
    if samples:
        return Uses(prompts=True, replies=config.algorithm.name == "sft" and _has_reply(first, config.data))
    if config.algorithm.name != "sft" and not _has_reply(first, config.data):
        raise ConfigError(
            f"{key}: there is nothing to measure on these rows. To score samples, give `rewards` and a rollout "
            f"replica. To measure the loss, give the rows a reply in the column '{config.data.completion_column}'."
        )
    return Uses(prompts=False, replies=True)


def _checker(config: Config, consumers: Consumers, rows: Rows, uses: Uses, problems: Problems) -> RowChecker:
    if not uses.prompts:
        return RowChecker(config, consumers.prompter, None, {}, [], uses)
    task = consumers.task
    columns = _columns_of(with_task(rows[0], consumers.task_name), config.data)
    fitting = {}
    for name, reward in consumers.rewards.items():
        with problems.collect():
            reward.check(columns, task is None or task.lends_environments)
            fitting[name] = reward
    with problems.collect():
        if task:
            task.check(columns)
    required = [name for name in consumers.required_columns() if name in columns]
    return RowChecker(config, consumers.prompter, task, fitting, required, uses)


def _with_conversation_column(config: Config, first: Row, notes: list[str]) -> Config:
    data = config.data
    is_default = data.prompt_template is None and data.prompt_column == DataConfig.prompt_column
    found = next((name for name in _CONVERSATION_COLUMNS if name in first), None)
    if not is_default or found is None or _has_reply(first, data):
        return config
    notes.append(f"Training on the assistant's messages in the column '{found}'. data.prompt_column can name another.")
    return replace(config, data=replace(data, prompt_column=found))


def _has_reply(row: Row, data: DataConfig) -> bool:
    try:
        conversations.of_row(row, data)
    except BadRow:
        return False
    return True


def _open_rows(config: Config, key: str, consumers: Consumers) -> Rows:
    data = config.data
    mapped = [name for reward in consumers.rewards.values() for name in reward.mapped_from]
    needed = [*prompt_columns(data), *consumers.required_columns(), *mapped]
    if config.algorithm.name == "sft":
        needed.append(data.completion_column)
    if key == "data.train":
        return Rows(data.train, data.train_split, data.subset, needed, key, data.revision, data.options)
    assert isinstance(data.eval, str)
    is_same_source = data.eval == data.train
    revision = data.eval_revision or (data.revision if is_same_source else None)
    subset = data.eval_subset
    if subset is None and data.subset and (is_same_source or has_subset(data.eval, data.subset, revision)):
        subset = data.subset
    inherited = {name: value for name, value in data.options.items() if name != "size"} if is_same_source else {}
    return Rows(data.eval, data.eval_split, subset, needed, key, revision, inherited | data.eval_options)


def _columns_of(first: Row, data: DataConfig) -> list[str]:
    try:
        return list(make_example(first, data).columns)
    except BadRow:  # it is reported with the other rows' problems
        return list(first)
