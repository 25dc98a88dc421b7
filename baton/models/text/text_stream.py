"""Decodes a reply while it is being sampled."""

from contextlib import suppress

from tokenizers.decoders import DecodeStream

from baton.models.text.chat import ChatFormat


class TextStream:
    """`text` is the reply so far, without a character whose bytes have not all arrived."""

    def __init__(self, chat: ChatFormat, special: bool = False) -> None:
        self._chat = chat
        self._special = special
        self._backend = getattr(chat.tokenizer, "backend_tokenizer", None)  # a tokenizer in plain Python has none
        self._stream = DecodeStream(skip_special_tokens=not special)
        self._ids: list[int] = []
        self.text = ""

    def add(self, token: int) -> None:
        self._ids.append(token)
        if self._backend is not None:
            with suppress(Exception):  # it raises a plain Exception when an invalid byte changes earlier text
                self.text += self._stream.step(self._backend, token) or ""
                return
            self._backend = None
        text = self._chat.decode(self._ids, special=self._special)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            self.text = text
