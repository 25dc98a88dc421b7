"""The recurrences of hybrid models behind one interface. The arithmetic stays in the model's own kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

Kernel = Callable[..., Any]
PickHeads = Callable[[Tensor], Tensor]  # from a parameter [heads, ...] to some of its heads


class Scan(Protocol):
    """One layer's recurrence. Inputs and outputs are [sequences, tokens, ...], and states are [sequences, ...]."""

    def run(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The outputs, and the state after them. A state of None is the start of a sequence."""

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        """The outputs for one token of each sequence. It updates `state` in place, and has no gradient."""

    def for_heads(self, pick: PickHeads) -> Scan:
        """The scan of some heads alone. Heads, or a convolution's channels, come after the tokens in every input."""


@dataclass(frozen=True)
class Convolution:
    """A short causal convolution. Its state is its last few inputs, as [sequences, channels, tokens]."""

    convolve: Kernel
    update: Kernel
    weight: Tensor
    bias: Tensor | None
    activation: str | None

    def run(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        (values,) = inputs
        reach = self.weight.shape[-1] - 1
        earlier = values.new_zeros(len(values), reach, values.shape[2]) if state is None else state.mT
        values = torch.cat([earlier, values], 1).mT
        outputs = self.convolve(values, self.weight, self.bias, activation=self.activation)
        return outputs[..., reach:].mT, values[..., -reach:].contiguous()

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        return self.update(inputs[0].mT, state, self.weight, self.bias, self.activation).mT

    def for_heads(self, pick: PickHeads) -> Scan:
        return replace(self, weight=pick(self.weight), bias=None if self.bias is None else pick(self.bias))


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta net. Its inputs are queries, keys, values, decays and learning rates."""

    chunked: Kernel
    recurrent: Kernel
    normalizes: bool  # queries and keys

    def run(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._call(self.chunked, inputs, state)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        outputs, after = self._call(self.recurrent, inputs, state)
        state.copy_(after)
        return outputs

    def for_heads(self, pick: PickHeads) -> Scan:
        return self

    def _call(self, kernel: Kernel, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value, decay, rate = inputs
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": self.normalizes}
        return kernel(query, key, value, g=decay, beta=rate, **options)


@dataclass(frozen=True)
class StateSpace:
    """Mamba 2. Its inputs are the values, the time steps, B and C."""

    chunked: Kernel
    update: Kernel
    a: Tensor
    options: dict[str, Any]  # as the layer gave them to `chunked`

    def run(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        values, dt, b, c = inputs
        options = self.options | {"initial_states": state, "return_final_states": True}
        return self.chunked(values, dt, self.a, b, c, **options)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        """The kernel for one token knows no limits on the time step, so the time step is worked out here."""
        values, dt, b, c = (tensor[:, 0] for tensor in inputs)
        dt = torch.nn.functional.softplus(dt.float() + self.options["dt_bias"]).clamp(*self.options["dt_limit"])
        dt = dt[..., None].expand_as(values)
        a = self.a[:, None, None].expand(state.shape[1:])
        skip = self.options["D"][:, None].expand(values.shape[1:])
        no_bias = torch.zeros_like(self.a)[:, None].expand_as(skip)
        return self.update(state, values, dt, a, b, c, skip, dt_bias=no_bias)[:, None]

    def for_heads(self, pick: PickHeads) -> Scan:
        picked = {name: pick(self.options[name]) for name in ("D", "dt_bias")}
        return replace(self, a=pick(self.a), options=self.options | picked)
