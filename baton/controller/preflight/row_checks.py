"""Checking every row as the model and the rewards will get it, and saying what of it they will not get."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from baton.actors.rollout.episodes.prompting import ContextFull, Prompter
from baton.actors.rollout.episodes.runner import as_messages
from baton.actors.rollout.episodes.task import CHOICE, Task
from baton.config.schema import Config
from baton.controller.data import conversations
from baton.controller.data.prompts import TOOLS, Example, column, make_example, prompt_columns, with_task
from baton.controller.data.rows import Rows
from baton.controller.data.sets import CheckedRows
from baton.controller.data.text_rows import MAX_ROW_CHARACTERS
from baton.errors import ConfigError, one_line
from baton.models.text.messages import BadRow, as_schemas
from baton.models.text.supervised import TooLong, supervised_sequences
from baton.rewards.calling import Reward
from baton.rewards.conventions import extra_info
from baton.types import Message, Row, TokenPrompt

_ADDED_TOKENS = 8  # the most that a tokenizer adds to a text
_MAX_PROBLEMS = 10
_FOR_THE_MODEL = ("system", "system_prompt", "chat_template_kwargs", "images", "image")  # columns, in other trainers


class Uses(NamedTuple):
    """What a set's rows are checked for."""

    prompts: bool  # to be sampled
    replies: bool  # to be trained on or measured as they are


class _Findings:
    """Remarks, each with how many rows it is true of and the first few."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, list[int]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, remark: str, row: int) -> None:
        self._counts[remark] += 1
        if self._counts[remark] <= 5:
            self._first[remark].append(row)

    def lines(self, key: str) -> Iterator[str]:
        for remark, count in islice(self._counts.items(), _MAX_PROBLEMS):
            first = self._first[remark]
            more = f" and {count - len(first):,} more" if count > len(first) else ""
            yield f"{key}, row{'s' * (count > 1)} {', '.join(map(str, first))}{more} (counting from 0): {remark}"


class RowChecker:
    """For one set of rows. A part of the run that could not be loaded is None, and its checks are left out."""

    def __init__(
        self,
        config: Config,
        prompter: Prompter | None,
        task: Task | None,
        rewards: dict[str, Reward],
        columns: list[str],
        uses: Uses,
    ) -> None:
        self._config = config
        self._prompter = prompter
        self._task = task
        self._rewards = rewards
        self._columns = columns
        self._uses = uses
        self._most_ids = 0
        self._unshown = [name for name in _FOR_THE_MODEL if name not in prompt_columns(config.data)]
        self._longest: tuple[int, str] = 0, ""
        self._writes_own_prompt = bool(config.rollout.agent or config.rollout.environment)
        self._remarks: list[str] = []  # about the row in hand
        self._first_prompt = ""
        self.has_tools = False  # whether any row that has been checked shows the model a tool
        self._unembedded = prompter.chat.tokens_without_embeddings() if prompter else []

    def check(self, rows: Rows, key: str, limit: int | None, notes: list[str], task: str | None) -> CheckedRows:
        digest, usable, prompts, too_long = hashlib.sha256(), array("q"), array("q"), 0
        problems, remarks = _Findings(), _Findings()
        subject = "conversation" if self._uses.replies else "prompt"
        overflow = "the conversation is too long" if self._uses.replies else "the prompt leaves no room to reply"
        for number, row in enumerate(islice(rows, limit)):
            digest.update(text := json.dumps(row, sort_keys=True, default=str).encode())
            self._remarks = []
            try:
                if len(text) > 6 * MAX_ROW_CHARACTERS:
                    raise BadRow(f"a row may be at most {MAX_ROW_CHARACTERS >> 20} MiB.")
                fits, identity = self._check_row(with_task(row, task))
                if not fits and self._config.data.long_prompts == "refuse":
                    raise BadRow(f"{overflow}. Raise model.max_context, or set data.long_prompts: skip.")
            except BadRow as error:
                problems.add(str(error), number)
                if len(problems) >= _MAX_PROBLEMS:
                    break
                continue
            if not fits:
                too_long += 1
                continue
            usable.append(number)
            prompts.append(hash(repr(identity)))
            for remark in dict.fromkeys(self._remarks):
                remarks.add(remark, number)
        if problems:
            raise ConfigError(*problems.lines(key))
        if not usable:
            none_fits = "every conversation is too long" if self._uses.replies else "no prompt leaves room for a reply"
            raise ConfigError(f"{key}: {none_fits}. Raise model.max_context.")
        if too_long:
            notes.append(f"{key}: skipping {too_long} of {too_long + len(usable)} rows, whose {subject}s are too long.")
        notes.append(f"{key}: {len(usable):,} row{'s' * (len(usable) > 1)} from {rows.origin}.")
        notes += [*rows.notes, *remarks.lines(key)]
        digest.update(usable)
        numbers, hashes = np.frombuffer(usable, np.int64), np.frombuffer(prompts, np.int64)
        fingerprint = digest.hexdigest()[:16]
        longest = self._longest_tokens()
        bound = max(longest, self._longest[0] + _ADDED_TOKENS)  # a token is at least a byte
        return CheckedRows(
            rows, numbers, fingerprint, longest, hashes, self._first_prompt, *self._uses, bound, task=task
        )

    def _check_row(self, row: Row) -> tuple[bool, Any]:
        """Whether it fits in the context, and what makes it the same as another row."""
        fits = True
        identity: Any = row
        if self._uses.replies:
            conversation = conversations.of_row(row, self._config.data)
            fits, identity = self._conversation_fits(conversation), conversation.messages
        if self._uses.prompts:
            example = make_example(row, self._config.data)
            self._check_columns(example)
            fits = self._fits(example) and fits
            identity = identity if self._uses.replies else getattr(example.prompt, "ids", example.prompt)
        if any(self._uses):
            self._remark_on_unused_columns(row)
        return fits, identity

    def _conversation_fits(self, conversation: conversations.Conversation) -> bool:
        messages, tools, first_trained = conversation
        if self._prompter is None:
            return True
        chat = self._prompter.chat
        self.has_tools |= bool(tools)
        try:
            sequences = supervised_sequences(chat, messages, tools or None, first_trained)
        except TooLong:
            return False
        self._most_ids = max(self._most_ids, *(len(sequence.token_ids) for sequence in sequences))
        texts = [chat.decode(sequence.token_ids.tolist()) for sequence in sequences]
        self._remarks += _left_out(messages, tools, "".join(texts))
        self._first_prompt = self._first_prompt or texts[0]
        return True

    def _longest_tokens(self) -> int:
        return max(self._most_ids, len(self._prompter.chat.encode(self._longest[1])) if self._prompter else 0)

    def _check_columns(self, example: Example) -> None:
        row = example.columns
        for name in self._columns:
            if name not in row:
                column(row, name)
        for name, reward in self._rewards.items():
            self._check_reward(name, reward, row)
        if self._task and self._task.chooses and row.get(CHOICE) not in list(self._task.environments):
            raise BadRow(f"the column '{CHOICE}' must be one of: {', '.join(self._task.environments)}.")

    def _remark_on_unused_columns(self, row: Row) -> None:
        if as_schemas(row.get(TOOLS)) is None:
            self._remarks.append(f"the column '{TOOLS}' does not hold schemas, so the model is not shown it.")
        for name in self._unshown:
            if row.get(name):
                self._remarks.append(f"the column '{name}' has no part in the prompt.")

    def _check_reward(self, name: str, reward: Reward, row: Row) -> None:
        try:
            reward.mapped_columns(row)
            if reward.takes_extra_info:
                extra_info(row)
        except KeyError as error:
            raise BadRow(f"there is no {error}, which a reward needs. Its `columns` can name another.") from None
        except ValueError:
            raise BadRow("the column 'extra_info' must hold an object, or the JSON text of one.") from None
        if remark := reward.remark_on(name, row):
            self._remarks.append(remark)

    def _fits(self, example: Example) -> bool:
        prompt, data = example.prompt, self._config.data
        if isinstance(prompt, TokenPrompt):
            return self._ids_fit(prompt.ids)
        contents = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        if not contents or not (self._writes_own_prompt or any(content.strip() for content in contents)):
            raise BadRow("the prompt is empty.")
        self._remark_on(example)
        if self._prompter is None:
            return True
        messages, chat = as_messages(prompt, data.system_prompt), self._prompter.chat
        schemas = self._task.schemas_for(example.columns, example.tools) if self._task else example.tools
        self.has_tools |= bool(schemas)
        try:
            size = len((text := self._prompter.tools.render(messages, schemas)).encode())
            # A token is at least a byte, so most prompts need no tokenising.
            if (
                size + _ADDED_TOKENS >= chat.max_context
                and len(self._prompter.text_ids(text, None, not chat.has_template)) >= chat.max_context
            ):
                return False
        except ContextFull:
            return False
        except Exception as error:  # a chat template raises whatever it likes
            raise BadRow(f"the chat template cannot render it. {one_line(error)}") from None
        if token := next((token for token in self._unembedded if token in text), None):
            raise BadRow(f"the prompt has the token {token}, for which the model has no embedding.")
        self._remarks += _left_out(messages, schemas, text)
        if chat.has_template and any(self._prompter.ends_a_turn(content) for content in contents):
            self._remarks.append(
                "the prompt holds the template's own end-of-turn token. If it has been through the template already, "
                "it now goes through twice: give it as messages or token ids."
            )
        self._longest = max(self._longest, (size, text))
        self._first_prompt = self._first_prompt or chat.decode(chat.encode(text))
        return True

    def _remark_on(self, example: Example) -> None:
        if example.reference:
            unless = ", unless the environment's reset returns text" * bool(self._config.rollout.environment)
            self._remarks.append(
                f"the assistant's last message is left out of the prompt{unless}. Rewards can ask for `reference`."
            )
        has_system = isinstance(example.prompt, list) and example.prompt[0]["role"] == "system"
        if has_system and self._config.data.system_prompt is not None:
            self._remarks.append("the prompt has a system message of its own, so data.system_prompt is not added.")

    def _ids_fit(self, ids: list[int]) -> bool:
        data = self._config.data
        has_tools = self._config.rollout.tools or self._config.rollout.mcp_servers
        if self._writes_own_prompt or has_tools or data.system_prompt is not None:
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
            self._first_prompt = self._first_prompt or chat.decode(ids)
        return fits


def _left_out(messages: list[Message], schemas: list[dict[str, Any]], text: str) -> Iterator[str]:
    """What the chat template was given, and did not put in `text`."""

    def is_shown(value: str) -> bool:
        spellings = (value.strip(), json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1])
        return any(spelling in text for spelling in spellings)

    for message in messages:
        whose = f"a message from '{message['role']:.40}'"
        for name, value in message.items():
            is_label = name in ("role", "id", "tool_call_id") or (name, message["role"]) == ("name", "tool")
            if isinstance(value, str) and not is_label and not is_shown(value):
                yield f"the chat template leaves out some or all of the {name:.40} of {whose}."
        if not all(is_shown(call["function"]["name"]) for call in message.get("tool_calls", [])):
            yield f"the chat template leaves out tool calls of {whose}."
    if not all(is_shown(schema["function"]["name"]) for schema in schemas):
        yield "the chat template leaves out some of the tools."
