"""The starting model as plain transformers computes it: one sequence at a time, with no packing or sharding.

The weights stay mapped from their files. Each layer's are copied to the device while it runs, and each gradient is
reduced to a sketch as soon as it is known. So a model of any size needs about one layer's memory.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from transformers.integrations import sdpa_attention

from baton.actors.train.lora import add_adapters
from baton.actors.train.parallel.shard_files import load_tensors
from baton.actors.train.parallel.sharding import layers
from baton.config.schema import Config
from baton.models.loading import load_language_model, restore_float32, stays_in_float32
from baton.models.recurrence.kernels import wrap_kernels
from baton.models.stored.model import StoredModel
from baton.support.imports import replaced
from baton.types import TokenSequence

_SKETCH_SIZE = 4093  # a prime, so that no weight's rows line up with it

Gradient = dict[str, np.ndarray]  # a sketch for each trained parameter


def sketch(tensor: Tensor) -> np.ndarray:
    """A random linear projection, to which every element contributes. It keeps lengths and angles to about 2%."""
    flat = tensor.detach().flatten().float()
    rows = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(rows))
    return (torch.as_tensor(signs).to(rows) @ rows).double().cpu().numpy()


@contextmanager
def _repeating_key_heads() -> Iterator[None]:
    """No fused CUDA kernel takes float32 with fewer key heads than query heads, so torch would hold all the scores."""
    with replaced(sdpa_attention, "use_gqa_in_sdpa", lambda *_: False):
        yield


class PlainModel:
    def __init__(self, config: Config, device: torch.device) -> None:
        stored = StoredModel(config.model)
        model, _ = load_language_model(stored, "model.name", dtype=stored.dtype())
        restore_float32(model)
        wrap_kernels(model)  # or a GPU package's kernels would be given tensors on the CPU
        if getattr(model.config, "attn_logit_softcapping", None):  # the default kernel leaves the cap out
            model.set_attn_implementation("eager")
        if config.lora.rank:
            add_adapters(model, config.lora, config.model, config.seed)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self._model = model.eval()
        self.has_experts = any("expert" in name for name, _ in model.named_parameters())
        self._device = device
        self._temperature = config.rollout.temperature
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._dtype = torch.float32
        self._gradient: Gradient = {}
        blocks = layers(model)
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        self._outside_blocks = [(name, p) for p, name in self._names.items() if p not in in_blocks]
        for block in blocks:
            block.forward = partial(checkpoint, partial(self._run_block, _Block(block)), use_reentrant=False)

    @torch.no_grad()
    @_repeating_key_heads()
    def logprobs(self, sequences: Sequence[TokenSequence]) -> np.ndarray:
        """Of an episode's trained tokens, in float32."""
        self._dtype = torch.float32
        return torch.cat([self._logprobs(sequence) for sequence in sequences]).cpu().numpy()

    @_repeating_key_heads()
    def differentiate(
        self, episodes: Iterable[tuple[Sequence[TokenSequence], np.ndarray]], dtype: torch.dtype
    ) -> tuple[np.ndarray, Gradient]:
        """The trained tokens' log-probs, and the gradient of their sum when each has the weight that is given."""
        self._dtype = dtype
        self._gradient = defaultdict(lambda: np.zeros(_SKETCH_SIZE))
        found = []
        for sequences, weights in episodes:
            remaining = torch.tensor(weights, dtype=torch.float32, device=self._device)
            for sequence in sequences:
                logprobs = self._logprobs(sequence)
                (logprobs * remaining[: len(logprobs)]).sum().backward()
                remaining = remaining[len(logprobs) :]
                found.append(logprobs.detach())
        return torch.cat(found).cpu().numpy(), {name: self._gradient[name] for name in self._trained()}

    def first_moments(self, folder: str) -> Gradient:
        """AdamW's, from a checkpoint of this model."""
        found = {}
        for name, parameter in self._trained().items():
            moment = torch.empty(parameter.shape)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                load_tensors({f"optimizer/{name}/exp_avg": moment}, folder, lambda: None)
            found[name] = sketch(moment)
        return found

    def _trained(self) -> dict[str, Tensor]:
        return {name: parameter for parameter, name in self._names.items() if parameter.requires_grad}

    def _logprobs(self, sequence: TokenSequence) -> Tensor:
        ids = torch.tensor(sequence.token_ids, dtype=torch.int64, device=self._device)
        trained = torch.tensor(np.flatnonzero(sequence.loss_mask), device=self._device)
        weights = self._on_device(self._outside_blocks)
        logits = functional_call(self._model, weights, ids[None], {"use_cache": False}).logits[0, trained - 1]
        logits = logits.float() / self._temperature
        if sequence.kept:
            is_cut = torch.ones_like(logits, dtype=torch.bool)
            is_cut[torch.tensor(sequence.kept.owners()), torch.tensor(sequence.kept.ids)] = False
            logits = logits.masked_fill(is_cut, -torch.inf)
        return logits.log_softmax(-1).gather(1, ids[trained, None])[:, 0]

    def _run_block(self, block: _Block, *args: Any, **kwargs: Any) -> Any:
        return functional_call(block, self._on_device(block.named_parameters()), args, kwargs)

    def _on_device(self, parameters: Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
        copies = {}
        for key, parameter in parameters:
            name = self._names[parameter]
            dtype = torch.float32 if stays_in_float32(self._model, name) else self._dtype
            copies[key] = parameter.detach().to(self._device).to(dtype)
            if parameter.requires_grad and torch.is_grad_enabled():
                # As a sum it is no leaf, so the graph keeps neither the copy nor its gradient.
                copies[key] = copies[key] + torch.zeros((), device=self._device, requires_grad=True)
                copies[key].register_hook(partial(self._add_to_gradient, name))
        return copies

    def _add_to_gradient(self, name: str, gradient: Tensor) -> None:
        self._gradient[name] += sketch(gradient)


class _Block(torch.nn.Module):
    """One of the model's layers, with the forward pass that it had when this was made."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.forward: Callable[..., Any] = layer.forward
