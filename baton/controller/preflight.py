"""Everything that can be known to be wrong before a worker starts. All problems are reported at once."""

from __future__ import annotations

import asyncio
import hashlib
import json
import operator
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from baton.actors.rollout.episodes import as_messages, with_prompt_text
from baton.actors.rollout.prompting import ContextFull, Prompter
from baton.actors.rollout.task import CHOICE, Task
from baton.actors.train.composer_parts import build_parts, fsdp_settings
from baton.actors.train.recipe import training_identity
from baton.chat import ChatFormat
from baton.config.schema import Config
from baton.controller import model_checks
from baton.controller.data import MAX_ROW_CHARACTERS, Row, Rows
from baton.controller.draws import CheckedRows, PromptSource
from baton.controller.prompts import BadRow, column, make_prompt, prompt_columns
from baton.controller.signals import unless_stopped
from baton.errors import ConfigError, one_line
from baton.rewards.calling import Reward
from baton.rewards.pool import RewardPool
from baton.types import Episode, TokenPrompt, TokenSequence, Transcript

_SAMPLE_REPLIES = ("42", "The answer is 7.")
_MAX_PROBLEMS = 10


@dataclass
class Checked:
    chat: ChatFormat
    train: CheckedRows
    eval: CheckedRows | None
    identity: dict[str, str]  # what a resumed run must not change, by config key
    notes: list[str]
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
    prompter, task, rewards, notes = None, None, [], list[str]()
    with problems.collect():
        prompter = Prompter(model_checks.open_model(config))
        problems.extend(model_checks.misfits(config, prompter.chat))
        if not problems:
            model_checks.adapter_parameters(config, prompter.chat)
    with problems.collect():
        task = Task(config.rollout)
        if not config.rewards and not task.scores:
            raise ConfigError("rewards: nothing would score an episode. Add one, or give the environment get_reward().")
    for i, entry in enumerate(config.rewards):
        with problems.collect():
            rewards.append(reward := Reward(entry, f"rewards.{i}"))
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
    users: list[Reward | Task] = [*rewards, task] if task else [*rewards]
    asked = list(dict.fromkeys(name for user in users for name in user.required_columns))
    for key, source, split in (
        ("data.train", config.data.train, config.data.train_split),
        ("data.eval", config.data.eval, config.data.eval_split),
    ):
        with problems.collect():
            if source is not None:
                rows = Rows(source, split, config.data.subset, [*prompt_columns(config.data), *asked], key)
                columns = list(rows[0])
                fitting = []
                for reward in rewards:
                    with problems.collect():
                        reward.check(columns, task is None or task.lends_environments)
                        fitting.append(reward)
                with problems.collect():
                    if task:
                        task.check(columns)
                checker = _RowChecker(config, prompter, task, fitting, [name for name in asked if name in columns])
                sets[key] = checker.check(rows, key, config.eval.max_rows if key == "data.eval" else None, notes)
    if problems or prompter is None:
        return None
    identity = {
        "data.train": sets["data.train"].fingerprint,
        "model.name": model_checks.fingerprint(config),
        **trained,
        "seed": str(config.seed),
        "data.shuffle": str(config.data.shuffle),
    }
    return Checked(prompter.chat, sets["data.train"], sets.get("data.eval"), identity, notes)


class _RowChecker:
    def __init__(
        self, config: Config, prompter: Prompter | None, task: Task | None, rewards: list[Reward], columns: list[str]
    ) -> None:
        self._config, self._prompter, self._columns = config, prompter, columns
        self._task, self._rewards, self._most_ids = task, rewards, 0
        self._longest: tuple[int, str] = 0, ""
        self._writes_own_prompt = bool(config.rollout.agent or config.rollout.environment)

    def check(self, rows: Rows, key: str, limit: int | None, notes: list[str]) -> CheckedRows:
        digest, usable, too_long = hashlib.sha256(), array("q"), 0
        bad: dict[str, list[int]] = {}  # each problem's first rows
        counts: dict[str, int] = {}
        for number, row in enumerate(islice(rows, limit)):
            digest.update(text := json.dumps(row, sort_keys=True, default=str).encode())
            try:
                if len(text) > 6 * MAX_ROW_CHARACTERS:
                    raise BadRow(f"a row may be at most {MAX_ROW_CHARACTERS >> 20} MiB.")
                fits = self._fits(row)
                if not fits and self._config.data.long_prompts == "refuse":
                    raise BadRow(
                        "the prompt leaves no room to reply. Raise model.max_context, or set data.long_prompts: skip."
                    )
            except BadRow as error:
                counts[str(error)] = counts.get(str(error), 0) + 1
                bad[str(error)] = [*bad.get(str(error), []), number][:5]
                if len(bad) >= _MAX_PROBLEMS:
                    break
                continue
            usable.extend([number] * fits)
            too_long += not fits
        if bad:
            raise ConfigError(*(f"{key}, {_name_rows(first, counts[why])}: {why}" for why, first in bad.items()))
        if not usable:
            raise ConfigError(f"{key}: no prompt leaves room for a reply. Raise model.max_context.")
        if too_long:
            notes.append(f"{key}: skipping {too_long} of {too_long + len(usable)} rows, whose prompts are too long.")
        digest.update(usable)
        return CheckedRows(rows, np.frombuffer(usable, np.int64), digest.hexdigest()[:16], self._longest_tokens())

    def _longest_tokens(self) -> int:
        return max(self._most_ids, len(self._prompter.chat.encode(self._longest[1])) if self._prompter else 0)

    def _fits(self, row: Row) -> bool:
        prompt = make_prompt(row, self._config.data)
        for name in self._columns:
            if name not in row:
                column(row, name)
        try:
            for reward in self._rewards:
                reward.mapped_columns(row)
        except KeyError as error:
            raise BadRow(f"there is no {error}, which a reward needs. Its `columns` can name another.") from None
        if self._task and self._task.chooses and row.get(CHOICE) not in list(self._task.environments):
            raise BadRow(f"the column '{CHOICE}' must be one of: {', '.join(self._task.environments)}.")
        if isinstance(prompt, TokenPrompt):
            return self._ids_fit(prompt.ids)
        contents = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        if not contents or not (self._writes_own_prompt or any(content.strip() for content in contents)):
            raise BadRow("the prompt is empty.")
        if self._prompter is None:
            return True
        messages, chat = as_messages(prompt, self._config.data.system_prompt), self._prompter.chat
        schemas = self._task.toolbox_for(row).schemas if self._task else []
        try:
            size = len((text := self._prompter.tools.render(messages, schemas)).encode())
            # A token is at least a byte, so most prompts need no tokenising.
            if (
                size + 8 >= chat.max_context
                and len(self._prompter.text_ids(text, None, not chat.has_template)) >= chat.max_context
            ):
                return False
            self._longest = max(self._longest, (size, text))
            return True
        except ContextFull:
            return False
        except Exception as error:  # a chat template raises whatever it likes
            raise BadRow(f"the chat template cannot render it. {one_line(error)}") from None

    def _ids_fit(self, ids: list[int]) -> bool:
        data = self._config.data
        if self._writes_own_prompt or self._config.rollout.tools or data.system_prompt is not None:
            raise BadRow(
                "a prompt of token ids is used as it is, so it cannot go with tools, an environment, an agent or "
                "data.system_prompt. Give it as messages."
            )
        if self._prompter is None:
            return True
        chat = self._prompter.chat
        if min(ids) < 0 or max(ids) >= chat.model_config.vocab_size:
            raise BadRow("the prompt has ids outside the model's vocabulary. Tokenise it with this model's tokenizer.")
        if fits := len(ids) < chat.max_context:
            self._most_ids = max(self._most_ids, len(ids))
        return fits


def _name_rows(first: list[int], count: int) -> str:
    more = f" and {count - len(first):,} more" if count > len(first) else ""
    return f"row{'s' * (count > 1)} {', '.join(map(str, first))}{more} (counting from 0)"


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
