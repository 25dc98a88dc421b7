"""Recording which experts a mixture of experts sends each token to, and making it use given ones.

In transformers such a layer has a router, which calls `topk` on its scores, and a module `experts`, which is called
with the states, the chosen experts and their weights. Recording reads that call. Replay changes what that `topk`
returns, so the router's own code still computes the weights, and the gradient still reaches it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass
class Routing:
    """The experts of one forward pass. A layer that is recomputed for the backward pass overwrites its own entry."""

    replayed: Tensor | None  # [tokens, layers, k]
    used_by_layer: dict[int, Tensor] = field(default_factory=dict)
    preferred_by_layer: dict[int, Tensor] = field(default_factory=dict)

    def used(self) -> Tensor:
        """[tokens, layers, k]: the experts that computed each token."""
        return torch.stack(list(self.used_by_layer.values()), dim=1)

    def preferred(self) -> Tensor:
        """[tokens, layers, k]: in a replay, the experts that the routers would have chosen."""
        return torch.stack(list(self.preferred_by_layer.values()), dim=1)


class ExpertLayers:
    """A model's layers that have experts, in order. It hooks into them for as long as the model lasts."""

    def __init__(self, model: Any) -> None:
        self._blocks = expert_blocks(model)
        self._routing = Routing(None)
        self.experts: int = max((block.experts.num_experts for block in self._blocks), default=0)  # in a layer
        self._record_dtype = getattr(torch, record_dtype(self.experts).name)
        for layer, block in enumerate(self._blocks):
            block.experts.register_forward_pre_hook(partial(self._note, layer))
            if (router := getattr(block, "router", None) or getattr(block, "gate", None)) is not None:
                router.forward = partial(self._route, layer, router.forward)

    def __len__(self) -> int:
        return len(self._blocks)

    def begin_pass(self, replayed: Tensor | None = None) -> Routing:
        """Call this before a forward pass, which then fills in the result. With `replayed`, it uses those experts.

        That holds until the next call, so it also covers layers that the backward pass recomputes, on any thread.
        """
        self._routing = Routing(replayed)
        return self._routing

    def resume(self, routing: Routing) -> None:
        """Goes back to an earlier pass, for its backward pass."""
        self._routing = routing

    def record(self) -> Tensor:
        """[tokens, layers, k]: the experts of the latest pass, in the type that a sampler's record has."""
        return self._routing.used().to(self._record_dtype)

    def _note(self, layer: int, experts: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._routing.used_by_layer[layer] = inputs[1]

    def _route(self, layer: int, router: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        routing = self._routing
        if routing.replayed is None:
            return router(*args, **kwargs)
        with _GivenTopk(routing.replayed[:, layer].long(), self.experts) as topk:
            output = router(*args, **kwargs)
        if topk.preferred is None:
            raise RuntimeError("a router does not choose with one topk over all its experts")
        routing.preferred_by_layer[layer] = topk.preferred
        return output


def expert_blocks(model: Any) -> list[Any]:
    """The modules that have `experts` in transformers' common form, which marks them with `has_gate`."""
    return [module for module in model.modules() if hasattr(getattr(module, "experts", None), "has_gate")]


def record_dtype(experts: int) -> np.dtype:
    """The smallest type that can number this many experts, among those that torch supports in full."""
    return np.dtype(np.uint8 if experts <= 256 else np.int16)


class _GivenTopk(TorchFunctionMode):
    """Makes a `topk` over all the experts return `chosen` [tokens, k]. One over groups of experts is left alone."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        super().__init__()
        self._chosen = chosen
        self._experts = experts
        self.preferred: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        if scores.shape != (len(self._chosen), self._experts) or result.indices.shape != self._chosen.shape:
            return result
        self.preferred = result.indices
        return torch.return_types.topk((scores.gather(1, self._chosen), self._chosen))
