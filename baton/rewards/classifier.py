"""Runs a reward model on batches of conversations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import transformers

from baton.models.pretrained import avoid_cudnn_attention, load_whole
from baton.rewards.model import RewardModel
from baton.types import Message


class Classifier:
    """A sequence-classification model on a device. Only a RewardActor makes one."""

    def __init__(self, settings: RewardModel, device: torch.device, dtype: torch.dtype) -> None:
        name = settings.model
        options = settings.hub_options
        transformers.logging.disable_progress_bar()
        self._settings = settings
        self._device = device
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, truncation_side="left", **options)
        model, _ = load_whole(
            transformers.AutoModelForSequenceClassification, name, "args.model", dtype=dtype, **options
        )
        avoid_cudnn_attention()
        self._model = model.to(device).eval()
        self._config = model.config.get_text_config()
        self._config.use_cache = False
        self._pad: int | None = self._config.pad_token_id
        own_limit = getattr(self._config, "max_position_embeddings", None)
        self._limit = min(filter(None, (settings.max_tokens, own_limit, self._tokenizer.model_max_length, 2**31)))

    def encode(self, messages: list[Message]) -> list[int]:
        """A conversation that is too long loses its start, so that the reply is still read."""
        if templated := bool(self._tokenizer.chat_template):
            text = self._tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            text = "\n\n".join(message.get("content") or "" for message in messages)
        return self._tokenizer.encode(text, add_special_tokens=not templated, truncation=True, max_length=self._limit)

    def batches(self, sequences: Sequence[list[int]]) -> Iterator[list[int]]:
        """Yields indices of sequences of similar length, as many as fit in `batch_tokens` when padded."""
        left = sorted(range(len(sequences)), key=lambda place: -len(sequences[place]))
        while left:
            size = max(1, self._settings.batch_tokens // max(1, len(sequences[left[0]])))
            yield left[:size]
            left = left[size:]

    @torch.inference_mode()
    def score(self, sequences: Sequence[list[int]]) -> list[float]:
        if (pad := self._pad) is None:  # the head reads the last token that is not padding, so none may end on it
            pad = min(set(range(len(sequences) + 1)) - {ids[-1] for ids in sequences})
            self._model.config.pad_token_id = self._config.pad_token_id = pad
        width = max(map(len, sequences))
        ids = torch.tensor([ids + [pad] * (width - len(ids)) for ids in sequences], device=self._device)
        mask = torch.arange(width) < torch.tensor([len(ids) for ids in sequences])[:, None]
        logits = self._model(input_ids=ids, attention_mask=mask.long().to(self._device)).logits
        return logits[:, self._settings.label or 0].float().tolist()
