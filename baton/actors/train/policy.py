"""A causal model as a function from a pack to the log-probs of its trained tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from baton.actors.train.batching.packing import Pack
from baton.actors.train.kept_logprobs import kept_logprobs
from baton.actors.train.parallel.context import ContextSplit
from baton.actors.train.parallel.mesh import Mesh
from baton.models.attention.packed import Attend, run_packed, use_packed_attention
from baton.models.attention.tree import TreeAttention
from baton.models.probe import Path, find_path
from baton.models.recurrence.kernels import wrap_kernels
from baton.models.recurrence.tree import TreeRecurrence
from baton.models.rope import Rope
from baton.support.kept_sets import KeptSets

LOGITS_PER_CHUNK = 1 << 26  # on a GPU, four times as many


class Distribution(NamedTuple):
    """How logits become log-probs."""

    temperature: float = 1.0
    truncated: bool = False  # normalised over the sampler's kept set, for a token that has one


class TokenOutputs(NamedTuple):
    """For each trained token of a pack, in float32 and under the policy's `Distribution`."""

    logprobs: Tensor  # from a value model, the values
    entropy: Tensor | None = None


class Policy(torch.nn.Module):
    """Wraps a transformers model for the trainer. Unless it `supports_packing`, a pack must hold one sequence."""

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self._distribution = Distribution(temperature)
        self._after_head: Callable[[Tensor], Tensor] | None = None
        self._gives_values = False
        self.path = Path(obstacle="it has not been probed")
        self.rope = Rope(model)
        self.with_entropy = False
        self.mesh = Mesh()

    @property
    def supports_packing(self) -> bool:
        return self.path.is_packed

    @contextmanager
    def under(self, distribution: Distribution) -> Iterator[None]:
        """The block must include any backward pass, which computes logits again."""
        previous = self._distribution
        self._distribution = distribution
        try:
            yield
        finally:
            self._distribution = previous

    @torch.no_grad()
    def probe(self) -> Policy:
        """Turns on each fast path that gives this model's own results."""
        wrap_kernels(self.model)
        self.path = find_path(self.model)
        # The model is not on its GPU yet, which a layer's kernels may need. Few models fail without their layers.
        for variant in (_without_layers, nullcontext):
            with suppress(Exception), variant(self.model):
                self._after_head = _measure_after_head(self.model)
                break
        if self.supports_packing:
            use_packed_attention(self.model)
        return self

    def as_value_model(self) -> Policy:
        """Gives the model a head with one output, which starts at 0."""
        head = torch.nn.Linear(self.model.get_output_embeddings().in_features, 1, dtype=self.model.dtype)
        for parameter in head.parameters():
            torch.nn.init.zeros_(parameter)
        self.model.set_output_embeddings(head)
        self._after_head = lambda values: values
        self._gives_values = True
        return self

    def forward(self, pack: Pack) -> TokenOutputs:
        """Ranks that share a context each compute a part of the pack, and all get the whole result."""
        split = ContextSplit(pack, self.mesh.context)
        results = self._values(pack, split) if self._gives_values else self._logprobs(pack, split)
        return TokenOutputs(*(row.clone() for row in split.gather(results)))  # FSDP warns about views

    def _values(self, pack: Pack, split: ContextSplit) -> Tensor:
        states = self._states(pack, split)[torch.as_tensor(split.sources, device=self.model.device)]
        return self.model.get_output_embeddings()(states).T.float()

    def _logprobs(self, pack: Pack, split: ContextSplit) -> Tensor:
        """[1, trained tokens], or [2, trained tokens] with the entropy. Logits exist a chunk of rows at a time."""
        device = self.model.device
        rows, row_of_token = np.unique(split.sources, return_inverse=True)
        states = self._states(pack, split)[torch.as_tensor(rows, device=device)]
        vocabulary = self.model.config.get_text_config().vocab_size
        size = rows_per_chunk(vocabulary, states.is_cuda)
        all_kept = split.kept if self._distribution.truncated else None
        parts, order = [], []
        for i, chunk in enumerate(states.split(size)):
            in_chunk = row_of_token // size == i
            tokens = np.flatnonzero(in_chunk)
            kept = all_kept and all_kept.select(in_chunk)
            order.append(tokens)
            picks = torch.as_tensor(np.stack([row_of_token[tokens] % size, split.targets[tokens]]), device=device)
            if (i + 1) * size < len(rows):
                parts.append(checkpoint(self._pick, chunk, picks, kept, use_reentrant=False))
            else:  # the backward pass starts with the last chunk, so it is kept
                parts.append(self._pick(chunk, picks, kept))
        return torch.cat(parts, 1)[:, torch.as_tensor(np.argsort(np.concatenate(order)), device=device)]

    def _states(self, pack: Pack, split: ContextSplit) -> Tensor:
        """For this rank's tokens, the output head's input; or the logits, where what follows it is not understood."""
        device = self.model.device
        ids, positions = torch.as_tensor(np.stack([pack.ids, pack.positions])[:, split.tokens], device=device)

        @self.rope.for_length(pack.length)
        def run() -> Tensor:
            if not self.supports_packing:
                return self.model(ids[None], use_cache=False).logits[0]
            attend = _attention(pack, device)
            recur = TreeRecurrence(pack.positions, device)
            return run_packed(self.model, ids, positions, split.attention(attend), split.recurrence(recur))

        if self._after_head is None:
            return run()
        captured = []

        def capture(head: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
            captured.append(inputs[0][0])
            return inputs[0][:, :0]

        with self.model.get_output_embeddings().register_forward_pre_hook(capture):
            run()
        return captured[0]

    def _pick(self, states: Tensor, picks: Tensor, kept: KeptSets | None) -> Tensor:
        logits = self._after_head(self.model.get_output_embeddings()(states)) if self._after_head else states
        temperature = self._distribution.temperature
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        if kept:
            return kept_logprobs(logits, picks[0], picks[1], kept, self.with_entropy)
        if not self.with_entropy:
            return _Logprobs.apply(logits, *picks)[None]
        logprobs = logits.log_softmax(-1)
        return torch.stack([logprobs[picks[0], picks[1]], -(logprobs.exp() * logprobs).sum(-1)[picks[0]]])


class _Logprobs(torch.autograd.Function):
    """`logits.log_softmax(-1)[rows, ids]`. Its gradient overwrites the one tensor it keeps; torch's would make two."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        context.save_for_backward(logprobs, rows, ids)
        return logprobs[rows, ids]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logprobs, rows, ids = context.saved_tensors
        by_row = gradient.new_zeros(len(logprobs)).index_put_((rows,), gradient, accumulate=True)
        return logprobs.exp_().mul_(-by_row[:, None]).index_put_((rows, ids), gradient, accumulate=True), None, None


def _attention(pack: Pack, device: torch.device) -> Attend:
    """Along the pack's tree, which goes on from its trunk if it has one."""
    before = pack.tokens_before
    positions = np.concatenate([np.arange(before), pack.positions])
    ends = before + np.concatenate([np.full(before, len(pack.ids)), pack.ends])
    attend = TreeAttention(*torch.as_tensor(np.stack([positions, ends]), device=device))
    if pack.trunk is None:
        return attend
    assert pack.trunk.carried is not None, "a pack with a trunk goes through a model inside `carrying`"
    return pack.trunk.carried.extending(attend) if before else pack.trunk.carried.recording(attend)


def rows_per_chunk(vocabulary: int, on_gpu: bool) -> int:
    """How many rows of logits exist at a time."""
    return max(1, LOGITS_PER_CHUNK * (4 if on_gpu else 1) // vocabulary)


@contextmanager
def _without_layers(model: Any) -> Iterator[None]:
    stacks = {part: part._modules for part in model.modules() if isinstance(part, torch.nn.ModuleList)}
    try:
        for stack in stacks:
            stack._modules = {}
        yield
    finally:
        for stack, layers in stacks.items():
            stack._modules = layers


def _measure_after_head(model: Any) -> Callable[[Tensor], Tensor] | None:
    """What the model does to its head's output, if that is a scale and a soft cap. Found by feeding it known values."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        return None
    known = torch.linspace(-80, 80, head.out_features, dtype=torch.float64, device=model.device)
    known[:2] = torch.tensor([2.0**-12, 2.0**30])
    with head.register_forward_hook(lambda *_: known.clone()[None, None]):
        found = model(torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=False).logits[0, 0].double()
    scale = float(np.float32((found[0] / known[0]).item()))
    cap = found[1].item() if found[1] < scale * known[1] / 2 else None

    def after_head(logits: Tensor) -> Tensor:
        logits = logits if scale == 1 else logits * scale
        return logits if cap is None else torch.tanh(logits / cap) * cap

    return after_head if found.shape == known.shape and torch.allclose(after_head(known), found, atol=1e-5) else None
