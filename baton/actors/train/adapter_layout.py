"""The names that a PEFT adapter gives to the layers of the model that Baton trains."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers

from baton.models.stored.towers import language_names


class AdapterLayout:
    """Baton trains a language model alone, while peft loads an adapter on the model that was published.

    That model is `host`. Where it is a wrapper with a tower, it has no weights, and its layers have longer names.
    """

    def __init__(self, model: Any) -> None:
        config = model.stored.config
        self._has_tower = model.stored.has_tower
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        self.host = model
        self._host_names = {}
        if self._has_tower and causal is not type(model):
            with torch.device("meta"):
                self.host = transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(config))
            names = language_names(name for name, _ in self.host.named_modules())
            self._host_names = {own: name for name, own in names.items()}

    def own_name(self, layer: str) -> str | None:
        """The language model's name for a layer of the host or of an adapter. None if it is in a tower."""
        if not self._has_tower or layer.startswith(("model.layers.", "lm_head")):
            return layer
        return language_names([layer]).get(layer)

    def host_name(self, own: str) -> str:
        return self._host_names.get(own, own)
