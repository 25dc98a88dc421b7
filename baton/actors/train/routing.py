"""The policy's experts in the trainer: replaying the sampler's choices, and measuring how evenly they are loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from baton.actors.train.batching.packing import Pack
from baton.actors.train.parallel.collectives import all_reduce
from baton.actors.train.parallel.context import ContextSplit
from baton.actors.train.policy import Policy, TokenOutputs
from baton.models.experts import ExpertLayers, Routing
from baton.types import Metrics


class PolicyRouting:
    """Makes every pass of the policy use its pack's `experts`, if it has any. It leaves a dense model alone.

    The figures count each trained token once, at the position that predicts it, so packing does not change them.
    """

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self._layers = ExpertLayers(policy.model)
        self._device = device
        self._is_suspended = False
        self._routing = Routing(None)  # of the pass that is under way
        self._to_count: ContextSplit | None = None  # its tokens, if it counts
        self.count([])
        if len(self._layers):
            policy.register_forward_pre_hook(self._before_pass, prepend=True)  # FSDP's own hook may copy the pack
            policy.register_forward_hook(self._after_pass)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For the passes of another model that shares the policy's modules. They are neither replayed nor counted."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def count(self, packs: Iterable[Pack]) -> None:
        """Starts the figures afresh. They will describe the next pass of each of these packs, and no later one."""
        self._uncounted = {id(pack): pack for pack in packs if pack.members}
        # Some routers may choose no expert, which transformers numbers after the last one.
        self._load = torch.zeros(len(self._layers), self._layers.experts + 1, dtype=torch.int64, device=self._device)
        self._replayed = self._load.new_zeros(())
        self._overridden = self._load.new_zeros(())

    def counter(self) -> Callable[[Iterable[Pack]], None]:
        """A function like `count`, which starts from the figures as they are now. It suits passes that are retried."""
        figures = self._load.clone(), self._replayed.clone(), self._overridden.clone()

        def count(packs: Iterable[Pack]) -> None:
            self.count(packs)
            self._load, self._replayed, self._overridden = (figure.clone() for figure in figures)

        return count

    def metrics(self) -> Metrics:
        """Collective. The figures since `count`, over all ranks. Ranks that share a context count different tokens."""
        if not len(self._layers):
            return {}
        load = all_reduce(self._load.clone())[:, :-1].double()
        replayed, overridden = all_reduce(torch.stack([self._replayed, self._overridden])).tolist()
        load = load[load.any(dim=1)]  # a layer that text does not go through has no load to compare
        if not len(load):
            return {}
        peaks = load.amax(dim=1) / load.mean(dim=1)
        return {
            "experts/peak_load/mean": peaks.mean().item(),
            "experts/peak_load/max": peaks.max().item(),
            "experts/idle": (load == 0).double().mean().item(),
            **({"experts/overridden": overridden / replayed} if replayed else {}),
        }

    def _before_pass(self, policy: Policy, inputs: tuple[Pack]) -> None:
        (pack,) = inputs
        self._to_count = None
        if self._is_suspended:
            self._routing = self._layers.begin_pass()
            return
        split = ContextSplit(pack, policy.mesh.context)
        replayed = None if pack.experts is None else torch.as_tensor(pack.experts[split.tokens], device=self._device)
        self._routing = self._layers.begin_pass(replayed)
        if self._uncounted.pop(id(pack), None):
            self._to_count = split

    def _after_pass(self, policy: Policy, inputs: tuple[Pack], outputs: TokenOutputs) -> None:
        routing, split = self._routing, self._to_count
        if outputs.logprobs.requires_grad:  # other passes come between a trunk's forward pass and its backward pass
            outputs.logprobs.register_hook(lambda _: self._layers.resume(routing))
        if split is None:
            return
        sources = torch.as_tensor(split.sources, device=self._device)
        for layer, used in routing.used_by_layer.items():
            chosen = used[sources].flatten()
            self._load[layer].index_add_(0, chosen, torch.ones_like(chosen))
        if routing.replayed is not None:
            used, preferred = routing.used()[sources], routing.preferred()[sources]
            self._replayed += used.numel()
            self._overridden += (used[..., None] != preferred[..., None, :]).all(dim=-1).sum()
