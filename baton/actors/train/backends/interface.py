"""The interface of a train backend, with the parts that do not depend on who makes the update."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from baton.actors.train import lora
from baton.actors.train.batching.packing import Pack, filler_pack
from baton.actors.train.parallel.collectives import all_reduce
from baton.actors.train.parallel.sharding import full_tensor, local_shard, reshard
from baton.actors.train.policy import Policy, TokenOutputs
from baton.actors.weights.buckets import NamedWeight
from baton.config.schema import TrainConfig
from baton.models.loading import compute_dtype, stays_in_float32
from baton.types import Metrics

# A pack, and its term of the loss as a function of its log-probs. The batch's loss is the sum over packs and ranks.
PackAndLoss = tuple[Pack, Callable[[TokenOutputs], Tensor]]


def filler_microbatch() -> PackAndLoss:
    """For a rank that has run out of work, since sharded ranks must all make the same number of passes."""
    return filler_pack(), lambda outputs: outputs.logprobs.sum() * 0


class Backend(ABC):
    """Holds one rank's shard of the policy and its optimizer, and makes the updates that the Learner asks for.

    Every method is collective: all ranks call it, in the same order.
    """

    policy: Policy
    optimizer: torch.optim.Optimizer
    carries_trunks = False  # whether it takes packs that have one

    def __init__(self, train: TrainConfig, dtype: str, device: torch.device) -> None:
        self.train = train
        self.device = device
        self.dtype = compute_dtype(dtype, device)
        self.before_pass: Callable[[], None] = lambda: None  # may raise, on all ranks at once, to give up the update
        self.before_loading: Callable[[], None] = lambda: None  # another model is about to be loaded, which takes long
        self.gather: Callable[[Tensor, torch.dtype], Tensor] = full_tensor  # an export reads a checkpoint instead

    @abstractmethod
    def update(
        self, microbatches: Sequence[PackAndLoss], step: int, number: int, accept: Callable[[], bool]
    ) -> Metrics:
        """One optimizer step, the `number`-th of its batch. Every rank has the same number of micro-batches.

        It is skipped if `accept`, called after the passes, says no, or if the gradient is not finite. Returns at least
        `lr` and `grad_norm`, which is from before clipping. If `before_pass` raises, the gradient so far is dropped
        and the backend stays usable. The same goes for running out of memory before `agreement.commit`, which a
        backend calls right before its optimizer's step.
        """

    def accumulate(self, microbatches: Sequence[PackAndLoss]) -> None:
        """Adds to the gradient that the next `update` starts from. Only a backend that makes its own passes can."""
        raise NotImplementedError

    def has_gradient(self) -> bool:
        return any(parameter.grad is not None for parameter in self.trained().values())

    def scale_gradient(self, factor: float) -> None:
        torch._foreach_mul_([local_shard(p.grad) for p in self.trained().values() if p.grad is not None], factor)

    def drop_gradient(self) -> None:
        self.optimizer.zero_grad()

    def precision(self) -> AbstractContextManager[Any]:
        """Makes a pass outside `update` compute as one inside it does."""
        return nullcontext()

    def weights(self, dtype: torch.dtype, file_layout: bool = False) -> Iterator[NamedWeight]:
        """Whole parameters and persistent buffers, a few at a time, with any adapters merged in.

        Buffers, and the parameters that transformers keeps in float32, are never rounded to `dtype`.
        `file_layout` gives the names and shapes that the tensors have when the language model is saved alone.
        """
        from transformers.core_model_loading import revert_weight_conversion

        reshard(self.policy)
        model = self.policy.model
        adapted = {layer.weight: layer for layer in lora.adapted_layers(self.policy)}
        aliases: dict[Tensor, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if plain := lora.base_name(name):
                aliases.setdefault(tensor, []).append(plain)

        def gathered(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, torch.nn.Parameter):
                return tensor.float() if tensor.is_floating_point() else tensor
            wanted = torch.float32 if stays_in_float32(model, aliases[tensor][0]) else dtype
            if (layer := adapted.get(tensor)) is None:
                return self.gather(tensor, wanted)
            parts = (self.gather(part, torch.float32) for part in (tensor, *lora.factors(layer)))
            return lora.merged(layer, *parts).to(wanted)

        def in_files(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return revert_weight_conversion(model, tensors) if file_layout else tensors

        for _, block in groupby(aliases.items(), key=lambda item: item[1][0].rsplit(".", 2)[0]):
            untied = {}
            for tensor, names in block:
                whole = gathered(tensor).to(self.device)  # it may be on the host, between the trainer's turns
                if file_layout and len(names) == 1:
                    untied[names[0]] = whole
                else:
                    yield [renamed for name in names for renamed in in_files({name: whole})], whole
            yield from (([name], tensor) for name, tensor in in_files(untied).items())

    def trained(self) -> dict[str, torch.nn.Parameter]:
        """The parameters that are not frozen, sharded as they are held."""
        reshard(self.policy)
        return {name: parameter for name, parameter in self.policy.model.named_parameters() if parameter.requires_grad}

    def tensors(self) -> dict[str, Tensor]:
        """The trained weights and optimizer state by name. Loading a checkpoint fills these in."""
        self.allocate_optimizer_state()
        tensors = {}
        for name, parameter in self.trained().items():
            tensors[f"model/{name}"] = parameter.detach()
            state = self.optimizer.state.get(parameter, {})
            tensors |= {f"optimizer/{name}/{part}": tensor for part, tensor in state.items()}
        return tensors

    def optimizer_state(self) -> list[Tensor]:
        """The tensors that grow with the model, so not the step counts."""
        self.allocate_optimizer_state()
        return [tensor for state in self.optimizer.state.values() for tensor in state.values() if tensor.ndim]

    def allocate_optimizer_state(self) -> None:
        """AdamW would wait for its first step, where running out of memory leaves only some ranks updated."""
        if not isinstance(self.optimizer, torch.optim.AdamW):
            return
        for parameter in (parameter for group in self.optimizer.param_groups for parameter in group["params"]):
            if not self.optimizer.state.get(parameter):
                self.optimizer.state[parameter] = {
                    "step": torch.zeros((), device=local_shard(parameter).device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }

    def weights_are_finite(self) -> bool:
        """A sum is not finite if any of its terms is not, and takes one pass with no copy."""
        shards = [local_shard(parameter.detach()) for parameter in self.trained().values()]
        return math.isfinite(all_reduce(torch.stack([shard.sum() for shard in shards]).double().sum()))

    def make_optimizer(self) -> torch.optim.Optimizer:
        train = self.train
        parameters = list(self.trained().values())
        if train.optimizer == "sgd":  # its fused form takes no sharded tensors, and `foreach` may copy the gradient
            return torch.optim.SGD(parameters, train.lr, weight_decay=train.weight_decay, foreach=False)
        beta1, beta2 = train.betas
        return torch.optim.AdamW(parameters, train.lr, (beta1, beta2), train.eps, train.weight_decay, fused=True)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def clip_gradients(self) -> float:
        """Returns the norm from before clipping. A parameter with no gradient gets zeros, as it would if sharded."""
        gradients = []
        sharded = False
        for parameter in self.trained().values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(local_shard(parameter.grad))
            sharded = sharded or gradients[-1] is not parameter.grad
        # On CPUs, torch's own norm of a large float32 tensor is off by 0.2%; a dot product is much closer.
        squares = torch.stack([gradient.flatten() @ gradient.flatten() for gradient in gradients]).double().sum()
        norm = math.sqrt(self.policy.mesh.shard.sum(squares) if sharded else squares)
        limit = self.train.max_grad_norm
        if limit is not None and limit < norm < math.inf:
            torch._foreach_mul_(gradients, limit / (norm + 1e-6))
        return norm


def learning_rate(train: TrainConfig, step: int) -> float:
    """For steps from 1. The decay is such that the last step still learns, and any later step has the last's rate."""
    step = min(step, train.steps)
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    return train.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
