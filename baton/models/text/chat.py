"""A model's way of writing a conversation: its tokenizer, chat template, stop tokens and context length."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from baton.config.schema import ModelConfig
from baton.models.text.thinking import ThinkingMarks
from baton.models.text.tool_calls import ToolFormat, tool_format
from baton.models.text.tool_calls.forms import FORMS
from baton.support.text_files import open_text
from baton.types import Message

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_CONTEXT_IF_UNLIMITED = 32768
TOKENS_IN_A_CHARACTER = 4  # at most


class ChatFormat:
    """Turns messages into text and text into ids for one model. It loads no weights."""

    def __init__(self, model: ModelConfig, template_kwargs: dict[str, Any] | None = None) -> None:
        self.model_config = AutoConfig.from_pretrained(model.name, **model.hub_options).get_text_config()
        # Where mistral-common is installed, as it is with vLLM, the default for Mistral's models has no chat template.
        self.tokenizer = AutoTokenizer.from_pretrained(model.name, mistral_format=False, **model.hub_options)
        if model.chat_template:
            with open_text(Path(model.chat_template)) as file:
                self.tokenizer.chat_template = file.read()
        self.has_template = bool(self.tokenizer.chat_template)
        self._template_kwargs = template_kwargs or {}
        limits = (getattr(self.model_config, key, None) for key in _CONTEXT_KEYS)
        self.model_limit: int | None = next((limit for limit in limits if limit), None)
        self.max_context: int = model.max_context or self.model_limit or _CONTEXT_IF_UNLIMITED
        self._generation = GenerationConfig()
        with suppress(OSError):  # not every model has the file
            self._generation = GenerationConfig.from_pretrained(model.name, revision=model.revision)
        self.stop_ids = self._find_stop_ids()
        added = self.tokenizer.added_tokens_decoder
        self.turn_ends = {self.decode([token]): token for token in self.stop_ids if token in added}  # ids by their text
        self.turn_end_pattern = re.compile("|".join(map(re.escape, self.turn_ends)) or "(?!)")
        self.thinking = ThinkingMarks(self, model.thinking_marks)
        self._tool_parser = model.tool_parser

    @cached_property
    def tools(self) -> ToolFormat:
        return tool_format(self._tool_parser, self.tokenizer, self.render, self.thinking)

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]] | None = None, *, reply: bool = True, **kwargs: Any
    ) -> str:
        """The conversation as text, followed by the opening of the model's reply if `reply` is set."""
        if not self.has_template:  # a base model continues plain text
            gaps = ["" if i == 0 or message["role"] == "assistant" else "\n\n" for i, message in enumerate(messages)]
            return "".join(gap + (message.get("content") or "") for gap, message in zip(gaps, messages))
        return self.tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=reply, tokenize=False, **self._template_kwargs | kwargs
        )

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """A template writes its own BOS. Without one, text at the `start` of a sequence gets the tokenizer's."""
        return self.tokenizer.encode(text, add_special_tokens=start and not self.has_template, verbose=False)

    def decode(self, ids: Sequence[int], *, special: bool = True) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def decode_after(self, before: Sequence[int], ids: Sequence[int], *, special: bool = True) -> str:
        """What `ids` add to a text. Decoded alone, they would lose their first space in some tokenizers."""
        tail = before[-TOKENS_IN_A_CHARACTER:]
        return self.decode([*tail, *ids], special=special)[len(self.decode(tail, special=special)) :]

    def tokens_without_embeddings(self) -> list[str]:
        """Some published tokenizers have a few, which do no harm until a prompt holds one."""
        added = self.tokenizer.added_tokens_decoder
        return [token.content for number, token in added.items() if number >= self.model_config.vocab_size]

    def save_for_inference(
        self, folder: Path, temperature: float, top_p: float = 1.0, top_k: int | None = None
    ) -> None:
        """Saves the tokenizer and generation settings with which a model is prompted, samples and stops as it did here.

        The run's top-k and top-p replace the model's own. Its penalties are left out, as they were in training.
        """
        tokenizer = copy.copy(self.tokenizer)
        if self._template_kwargs and isinstance(template := tokenizer.chat_template, str):
            defaults = [
                f"{{% if {name} is not defined %}}{{% set {name} = {json.loads(json.dumps(value))!r} %}}{{% endif +%}}"
                for name, value in self._template_kwargs.items()
                if name.isidentifier()
            ]
            tokenizer.chat_template = "".join(defaults) + template
        tokenizer.save_pretrained(folder)
        own = self._generation
        truncation = {"top_k": top_k or 0} | ({"top_p": top_p} if top_p < 1 else {})
        sampling = {"do_sample": True, "temperature": temperature, **truncation} if own.do_sample else {}
        stop_ids = sorted(self.stop_ids, key=lambda token: (token != tokenizer.eos_token_id, token))
        ids = {"bos_token_id": own.bos_token_id, "pad_token_id": own.pad_token_id, "eos_token_id": stop_ids or None}
        GenerationConfig(max_new_tokens=own.max_new_tokens, **ids, **sampling).to_json_file(
            folder / "generation_config.json"
        )

    def _find_stop_ids(self) -> frozenset[int]:
        """The end-of-sequence ids are all that is taken from generation_config.json."""
        declared = [self.tokenizer.eos_token_id, getattr(self.model_config, "eos_token_id", None)]
        declared.append(self._generation.eos_token_id)
        if self.has_template:
            with suppress(Exception):  # a template may refuse this conversation; the declared ids then stand alone
                declared.append(self._end_of_turn())
            added = self.tokenizer.get_added_vocab()
            after_calls = [form.stop for form in FORMS.values() if form.stop in added]  # these too may be undeclared
            declared += [added[stop] for stop in after_calls if str(stop) in str(self.tokenizer.chat_template)]
        found = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
        return frozenset(token for token in found if token is not None)

    def _end_of_turn(self) -> int | None:
        """The special token that closes a reply, which many models fail to declare."""
        text = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "REPLY"}], reply=False)
        after = self.encode(text.partition("REPLY")[2].strip())
        added = self.tokenizer.added_tokens_decoder
        return after[0] if after and after[0] in added and added[after[0]].special else None
