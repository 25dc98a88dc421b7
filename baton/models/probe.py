"""Decides whether a model's sequences may be packed.

The proof runs on a miniature of the model, so the verdict does not depend on weights, dtype, device or rank count.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.errors import one_line
from baton.models.attention.carried import CarriedPrefix
from baton.models.attention.packed import Attend, attend_to_itself, describe_pass, run_packed, use_packed_attention
from baton.models.attention.tree import TreeAttention
from baton.models.miniature import VOCABULARY, miniature
from baton.models.recurrence.tree import TreeRecurrence
from baton.models.rope import Rope

_TOLERANCE = 1e-4, 3e-3  # its bounds, in the mean log-prob. Rounding mostly gives 1e-6, and a fault 1e-2 or more.
_PROMPT = 66  # long enough for a branch to start from a recurrent state
_REPLY = 6


@dataclass(frozen=True)
class Path:
    """How a model's sequences go through it."""

    obstacle: str | None = None  # why they cannot be packed
    features: tuple[str, ...] = ()  # what a packed pass supplies beside causal attention
    carries_prefixes: bool = False  # a pass can go on from the keys and values of an earlier one

    @property
    def is_packed(self) -> bool:
        return self.obstacle is None

    def __str__(self) -> str:
        if not self.is_packed:
            return f"one sequence at a time, which is slow, because {self.obstacle}"
        return "prefix trees" + (f" with {' and '.join(self.features)}" if self.features else "")


class Probe:
    """A model's miniature, a few sequences, and their log-probs from its plain forward pass."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        self.model = miniature(model)
        tokens = np.random.default_rng(0).integers(1, VOCABULARY, (3, _PROMPT + _REPLY)).tolist()
        self.prompt_length = _PROMPT
        self.sequences = [tokens[0], tokens[0][:_PROMPT] + tokens[1][_PROMPT:], tokens[2]]  # two share their prompt
        self._expected = self._plain_logprobs()
        # A deep miniature magnifies rounding, so the tolerance follows what a nudge of that size does to it.
        with self.model.get_input_embeddings().register_forward_hook(
            lambda _, __, rows: rows + 2e-7 * rows.roll(1, -1)
        ):
            rounding = (self._plain_logprobs() - self._expected).abs().mean().item()
        self._tolerance = np.clip(10 * rounding, *_TOLERANCE)

    def at_full_length(self) -> AbstractContextManager[None]:
        """For passes over parts of the sequences, where the rotary frequencies depend on the length."""
        return Rope(self.model).for_length(_PROMPT + _REPLY)

    def agrees(self, logits: Tensor) -> bool:
        """Whether the logits [sequences, tokens, vocabulary] of the sequences' last tokens are the plain pass's."""
        errors = logits.log_softmax(-1) - self._expected[:, -logits.shape[1] :]
        return bool(errors.abs().mean() < self._tolerance)

    @torch.no_grad()
    def pack(self) -> Path:
        """Switches the miniature to packed passes, and raises NotImplementedError if they are wrong for it."""
        use_packed_attention(self.model)
        if not self._is_isolated():
            raise NotImplementedError("a layer carries state between tokens by a way that Baton does not know")
        if not self.agrees(self._tree_logits()):
            raise NotImplementedError("a packed pass does not give the model's own log-probs")
        found = describe_pass(self.model)
        features = {
            "recurrent state": found.states,
            "sliding windows": any(layer.window for layer in found.layers),
            "attention sinks": any(layer.sinks is not None for layer in found.layers),
            "RoPE by length": Rope(self.model).depends_on_length,
        }
        carries_prefixes = not found.states and self._carries_prefixes()
        return Path(None, tuple(name for name, is_there in features.items() if is_there), carries_prefixes)

    def _plain_logprobs(self) -> Tensor:
        return self.model(torch.tensor(self.sequences), use_cache=False).logits.log_softmax(-1)

    def _is_isolated(self) -> bool:
        """Whether tokens reach each other only through the attention and the recurrence that Baton supplies.

        One token's embedding is made NaN, and Baton lets no token see another. Any other way carries the NaN to a
        neighbour, however small its weight, so no tolerance is involved.
        """

        def poison(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(-2, tokens[2:3], torch.nan)

        tokens = torch.arange(5)
        alone = TreeRecurrence(np.zeros(5, np.int64), tokens.device)
        with self.model.get_input_embeddings().register_forward_hook(poison):
            reached = run_packed(self.model, tokens, tokens, attend_to_itself, alone).isnan().any(-1)
        return reached.tolist() == [False, False, True, False, False]

    def _carries_prefixes(self) -> bool:
        """Whether a reply gets its log-probs in a pass of its own, after one over the prompt."""
        prefix = CarriedPrefix()

        def run(tokens: list[int], start: int, wrap: Callable[[Attend], Attend]) -> Tensor:
            positions = torch.arange(len(tokens))
            attend = wrap(TreeAttention(positions, torch.full_like(positions, len(tokens))))
            recur = TreeRecurrence(positions.numpy(), positions.device)
            return run_packed(self.model, torch.tensor(tokens[start:]), positions[start:], attend, recur)

        with self.at_full_length():
            run(self.sequences[0][:_PROMPT], 0, prefix.recording)
            logits = run(self.sequences[1], _PROMPT, prefix.extending)
        return bool((logits.log_softmax(-1) - self._expected[1, _PROMPT:]).abs().mean() < self._tolerance)

    def _tree_logits(self) -> Tensor:
        first, second, other = self.sequences
        length = len(first)
        fork = length + _REPLY  # where the tree of the first two ends
        ids = torch.tensor(first + second[_PROMPT:] + other)
        positions = torch.tensor([*range(length), *range(_PROMPT, length), *range(length)])
        ends = torch.tensor([fork] * _PROMPT + [length] * _REPLY + [fork] * _REPLY + [len(ids)] * length)
        recur = TreeRecurrence(positions.numpy(), ids.device)
        with self.at_full_length():
            logits = run_packed(self.model, ids, positions, TreeAttention(positions, ends), recur)
        return torch.stack([logits[:length], torch.cat([logits[:_PROMPT], logits[length:fork]]), logits[fork:]])


def find_path(model: Any) -> Path:
    """Needs only the model's class and config, so the model may be on the meta device."""
    try:
        return Probe(model).pack()
    except NotImplementedError as error:
        return Path(obstacle=str(error))
    except Exception as error:  # an unsuited model can fail anywhere in its own code
        return Path(obstacle=f"its own code failed in the probe ({one_line(error)})")
