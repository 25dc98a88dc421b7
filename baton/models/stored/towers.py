"""Finding the language model in a checkpoint that also has a vision or audio tower."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import transformers

# Publishers and versions of transformers differ: `model.language_model.norm`, `language_model.model.norm`.
_LANGUAGE_MODEL = re.compile(r"(model\.)?(language|text)_model\.(model\.)?")


def has_tower(config: Any) -> bool:
    """Whether this transformers config wraps a language model that transformers can build by itself."""
    is_wrapper = "text_config" in config.sub_configs and type(config).__module__.startswith("transformers.")
    return is_wrapper and type(config.text_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def language_names(names: Iterable[str]) -> dict[str, str]:
    """Maps those of a wrapper's tensor or layer names that are the language model's to its own names for them."""
    found = {}
    for name in names:
        prefix = _LANGUAGE_MODEL.match(name)
        rest = name[prefix.end() :] if prefix else name
        if rest.startswith("lm_head."):
            found[name] = rest
        elif prefix:
            found[name] = f"model.{rest}"
    return found
