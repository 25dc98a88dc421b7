"""A model's way of writing a conversation: its tokenizer, chat template, stop tokens and context length."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from baton.config.schema import ModelConfig
from baton.text_files import open_text
from baton.types import Message

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_CONTEXT_IF_UNLIMITED = 32768


class ChatFormat:
    def __init__(self, model: ModelConfig, template_kwargs: dict[str, Any] | None = None) -> None:
        trust = {"trust_remote_code": model.trust_remote_code}
        self.model_config = AutoConfig.from_pretrained(model.name, **trust).get_text_config()
        self.tokenizer = AutoTokenizer.from_pretrained(model.name, **trust)
        if model.chat_template:
            with open_text(Path(model.chat_template)) as file:
                self.tokenizer.chat_template = file.read()
        self.has_template = bool(self.tokenizer.chat_template)
        self._template_kwargs = template_kwargs or {}
        limits = (getattr(self.model_config, key, None) for key in _CONTEXT_KEYS)
        self.model_limit: int | None = next((limit for limit in limits if limit), None)
        self.max_context: int = model.max_context or self.model_limit or _CONTEXT_IF_UNLIMITED
        self.stop_ids = self._find_stop_ids(model.name)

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

    def _find_stop_ids(self, name: str) -> frozenset[int]:
        """The end-of-sequence ids are all that is taken from generation_config.json."""
        declared = [self.tokenizer.eos_token_id, getattr(self.model_config, "eos_token_id", None)]
        with suppress(OSError):
            declared.append(GenerationConfig.from_pretrained(name).eos_token_id)
        if self.has_template:
            with suppress(Exception):  # a template may refuse this conversation; the declared ids then stand alone
                declared.append(self._end_of_turn())
        found = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
        return frozenset(token for token in found if token is not None)

    def _end_of_turn(self) -> int | None:
        """The special token that closes a reply, which many models fail to declare."""
        text = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "REPLY"}], reply=False)
        after = self.encode(text.partition("REPLY")[2].strip())
        added = self.tokenizer.added_tokens_decoder
        return after[0] if after and after[0] in added and added[after[0]].special else None
