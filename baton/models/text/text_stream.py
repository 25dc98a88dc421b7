"""Decodes a reply while it is being sampled."""

from collections.abc import Sequence
from contextlib import suppress

from tokenizers.decoders import DecodeStream

from baton.models.text.chat import TOKENS_IN_A_CHARACTER, ChatFormat


class TextStream:
    """`text` is the reply so far, without a character whose bytes have not all arrived."""

    def __init__(self, chat: ChatFormat, special: bool = False, after: Sequence[int] = ()) -> None:
        """With the ids that it comes `after`, it is the text that `ChatFormat.decode_after` gives."""
        self._chat = chat
        self._special = special
        self._backend = getattr(chat.tokenizer, "backend_tokenizer", None)  # a tokenizer in plain Python has none
        self._after = list(after[-TOKENS_IN_A_CHARACTER:])
        self._stream = DecodeStream(self._after or None, skip_special_tokens=not special)
        self._ids: list[int] = []
        self.text = ""

    def add(self, token: int) -> None:
        self._ids.append(token)
        if self._backend is not None:
            with suppress(Exception):  # it raises a plain Exception when an invalid byte changes earlier text
                self.text += self._stream.step(self._backend, token) or ""
                return
            self._backend = None
        text = self._chat.decode_after(self._after, self._ids, special=self._special)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            self.text = text
