"""Narrow layers of a model, a few of each kind, with seeded random weights. Fast paths are proved on them."""

from __future__ import annotations

import copy
import math
import re
from typing import Any

import torch

from baton.models.recurrence.kernels import wrap_kernels

VOCABULARY = 128
_MOST_PARAMETERS = 10**9  # each rank builds one
_WINDOW = 5  # so that a short sequence outgrows it
_INNER_WIDTH = 16
_FEED_FORWARD = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|block_ff_dim")
_SHARED = re.compile(r"key_value_heads$")
_HEADS = re.compile(r"(^|_)heads$|^n_head$")


@torch.no_grad()
def miniature(model: Any) -> Any:
    """On the CPU, in float32 and with eager attention. Of `model` it takes the class and the config alone."""
    try:
        return _build(type(model), _with_few_heads(_with_small_tables(model.config)))
    except Exception:  # the config ties its width to a key that is not known here
        return _build(type(model), _with_small_tables(model.config))


def _with_small_tables(config: Any) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for key, size in _sizes(text).items():
        if key.startswith("vocab_size"):
            setattr(text, key, VOCABULARY)
        elif key.endswith("_token_id"):
            setattr(text, key, 0)
        elif _FEED_FORWARD.search(key):
            setattr(text, key, min(size, _INNER_WIDTH))
        elif key == "sliding_window":
            setattr(text, key, _WINDOW)
    if isinstance(getattr(text, "intermediate_size", None), list):  # one for each layer
        text.intermediate_size = [_INNER_WIDTH] * len(text.intermediate_size)
    return config


def _with_few_heads(config: Any) -> Any:
    """Divides the width and every count of heads by one number, so the size of a head stays as it is."""
    text = config.get_text_config()
    heads = {key: count for key, count in _sizes(text).items() if _HEADS.search(key) and not _SHARED.search(key)}
    full = text.num_attention_heads
    common = math.gcd(text.hidden_size, *heads.values())
    # It leaves at least two heads, and rows as aligned as the experts' grouped products need them.
    divisor = max((n for n in range(1, common) if common % n == 0 and text.hidden_size // n % 4 == 0), default=1)
    text.hidden_size //= divisor
    text.update({key: count // divisor for key, count in heads.items()})

    def for_keys(counts: dict[str, Any]) -> dict[str, int]:
        """Keys and values keep a head for each query head if they had that, and otherwise share one."""
        return {key: full // divisor if count == full else 1 for key, count in counts.items() if _SHARED.search(key)}

    by_layer = text.to_dict().get("per_layer_config")  # as Gemma 4's layers with no window have
    text.update(for_keys(_sizes(text)))
    if by_layer:
        text.per_layer_config = {layer: own | for_keys(own) for layer, own in by_layer.items()}
    return config


def _sizes(config: Any) -> dict[str, int]:
    return {key: value for key, value in vars(config).items() if type(value) is int and value > 0}


def _build(kind: Any, config: Any) -> Any:
    with torch.device("meta"):
        model = kind._from_config(config, dtype=torch.float32, attn_implementation="eager")
    _drop_repeated_layers(model)
    if model.num_parameters() > _MOST_PARAMETERS:
        raise NotImplementedError("no small model can be built from its config, to prove a faster path on")
    model.to_empty(device="cpu")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for parameter in model.parameters():
            parameter.zero_()
        for buffer in model.buffers():  # transformers sets again only those that it knows
            buffer.copy_(torch.rand(buffer.shape))
        model.initialize_weights()
        for parameter in model.parameters():  # so that no part starts too faint for a fault in it to show
            parameter.add_(torch.randn_like(parameter), alpha=max(parameter.shape[1:], default=100) ** -0.5)
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores, so each layer would magnify rounding
            parameter.div_(8)
    wrap_kernels(model)
    model.eval().requires_grad_(False)(torch.zeros(1, 2, dtype=torch.int64), use_cache=False)  # it raises if unsound
    return model


def _drop_repeated_layers(model: Any) -> None:
    """Keeps the layers until each kind has appeared, and at least two."""
    config = model.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", None)
    stacks = [part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == depth]
    if stacks:
        layers = stacks[0]
        types = getattr(config, "layer_types", None) or [None] * len(layers)
        kinds = [(kind, repr(layer), _switches(layer)) for kind, layer in zip(types, layers)]
        del layers[max(1, *map(kinds.index, kinds)) + 1 :]


def _switches(layer: torch.nn.Module) -> list[Any]:
    """A layer's settings, without its own number."""
    settings = (item for part in layer.modules() for item in vars(part).items())
    return [(key, value) for key, value in settings if isinstance(value, int | str | None) and "idx" not in key]
