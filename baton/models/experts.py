"""Recording which experts a mixture of experts sends each token to, and making it use given ones.

In transformers such a layer has a router, which calls `topk` on its scores, and a module `experts`, which is called
with the states, the chosen experts and their weights. Recording reads that call. Replay changes what that `topk`
returns, so the router's own code still computes the weights, and the gradient still reaches it.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from baton.errors import one_line

_TRIAL_TOKENS = 64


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
        self.dtype = record_dtype(self.experts)
        for layer, block in enumerate(self._blocks):
            block.experts.register_forward_pre_hook(partial(self._record, layer))
            if (router := _router_of(block)) is not None:
                router.forward = partial(self._route, layer, router.forward)

    def __len__(self) -> int:
        return len(self._blocks)

    def begin_pass(self, replayed: Tensor | None = None) -> Routing:
        """Call this before a forward pass, which then fills in the result. With `replayed`, it uses those experts.

        That holds until the next call, so it also covers layers that the backward pass recomputes, on any thread.
        """
        self._routing = Routing(replayed)
        return self._routing

    def _record(self, layer: int, experts: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._routing.used_by_layer[layer] = inputs[1]

    def _route(self, layer: int, router: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        routing = self._routing
        if routing.replayed is None:
            return router(*args, **kwargs)
        with _GivenTopk(routing.replayed[:, layer].long(), self.experts) as topk:
            output = router(*args, **kwargs)
        if topk.preferred is None:
            raise RuntimeError(f"The router of expert layer {layer} did not choose for the tokens that are replayed.")
        routing.preferred_by_layer[layer] = topk.preferred
        return output


def expert_blocks(model: Any) -> list[Any]:
    """The modules that have `experts` in transformers' common form, which marks them with `has_gate`."""
    return [module for module in model.modules() if hasattr(getattr(module, "experts", None), "has_gate")]


def why_not_replayable(skeleton: Any) -> str | None:
    """Tries replay on one router of each kind, with random weights. The model may be on the meta device."""
    blocks = expert_blocks(skeleton)
    if not blocks:
        return "it has no layers of experts in transformers' common form"
    if len({block.experts.num_experts for block in blocks}) > 1:
        return "its layers have different numbers of experts"
    width = skeleton.config.get_text_config().hidden_size
    for block in {type(_router_of(block)): block for block in blocks}.values():
        if (router := _router_of(block)) is None:
            return "its layers of experts have no module called router or gate"
        try:
            problem = _try_replay(block, width)
        except Exception as error:  # the model's own code raises whatever it likes
            problem = f"cannot be tried by itself ({one_line(error)})"
        if problem:
            return f"its router, {type(router).__name__}, {problem}"
    return None


@torch.no_grad()
def _try_replay(block: Any, width: int) -> str | None:
    generator = torch.Generator().manual_seed(0)
    experts = block.experts.num_experts
    router = copy.deepcopy(_router_of(block)).to_empty(device="cpu").float()
    for tensor in [*router.parameters(), *router.buffers()]:
        tensor.copy_(torch.randn(tensor.shape, generator=generator) / width**0.5)
    states = torch.randn(_TRIAL_TOKENS, width, generator=generator)
    # Some blocks keep their router's bias themselves, and hand it over.
    held = {name: getattr(block, name, None) for name in inspect.signature(router.forward).parameters}
    biases = {name: torch.zeros(bias.shape) for name, bias in held.items() if isinstance(bias, Tensor)}
    route = partial(router, states, **biases)
    own = [output for output in route() if isinstance(output, Tensor) and not output.is_floating_point()]
    if len(own) != 1:
        return "does not return the experts that it chose"
    chosen = torch.rand(_TRIAL_TOKENS, experts, generator=generator).argsort()[:, : own[0].shape[-1]]
    with _GivenTopk(chosen, experts):
        outputs = [output for output in route() if isinstance(output, Tensor) and output.shape == chosen.shape]
    if not any(torch.equal(output, chosen) for output in outputs if not output.is_floating_point()):
        return "does not choose with one topk over all the experts"
    if not all(output.isfinite().all() and output.all() for output in outputs if output.is_floating_point()):
        return "gives no weight to an expert outside the groups that it prefers"
    return None


def _router_of(block: Any) -> Any:
    return getattr(block, "router", None) or getattr(block, "gate", None)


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
