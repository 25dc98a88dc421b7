"""The models that give log-probs without a gradient: the policy, the KL reference and the teacher."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from baton.actors.train import lora
from baton.actors.train.backends.interface import Backend
from baton.actors.train.batching.packing import Pack
from baton.actors.train.batching.rank_batch import Microbatch, RankBatch
from baton.actors.train.parallel.sharding import load_model_as_policy, local_shard, shard
from baton.actors.train.policy import Distribution, Policy
from baton.actors.train.routing import PolicyRouting
from baton.config.schema import Config, ModelConfig
from baton.errors import StepRefused

# For a padding id that the policy's embedding has and a frozen model's lacks. Its true value would be minus infinity.
UNKNOWN_TOKEN_LOGPROB = -20.0


class LogprobModel(ABC):
    """Gives the log-probs of a batch's trained tokens. Every method is collective."""

    def __init__(self, backend: Backend, policy: Policy) -> None:
        self._backend = backend
        self.policy = policy

    def logprobs(self, batch: RankBatch, distribution: Distribution, microbatches: Iterable[Microbatch]) -> Tensor:
        """The caller holds `weights_in_place`."""

        def one_pass(pack: Pack) -> Tensor:
            self._backend.before_pass()
            return self._forward(pack)

        with self.policy.under(distribution):
            return batch.evaluate(one_pass, microbatches)

    @abstractmethod
    def _forward(self, pack: Pack) -> Tensor: ...

    @contextmanager
    def weights_in_place(self) -> Iterator[None]:
        """For as long as the block lasts, `policy` computes this model."""
        yield


class CurrentPolicy(LogprobModel):
    """The model that is being trained, as it is now."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, backend.policy)

    def _forward(self, pack: Pack) -> Tensor:
        with self._backend.precision():
            return self.policy(pack).logprobs


class StartingPolicy(CurrentPolicy):
    """The starting model of a LoRA run, which shares the policy's modules. It chooses its own experts."""

    def __init__(self, backend: Backend, routing: PolicyRouting) -> None:
        super().__init__(backend)
        self._routing = routing

    def _forward(self, pack: Pack) -> Tensor:
        with self._routing.suspended():
            return super()._forward(pack)


class WithoutAdapters(StartingPolicy):
    """The starting model of a LoRA run whose adapters were new."""

    @contextmanager
    def weights_in_place(self) -> Iterator[None]:
        with lora.switched_off(self.policy):
            yield


class WithStartingAdapters(StartingPolicy):
    """The starting model of a run from `lora.adapter`. It must be made before a checkpoint is loaded."""

    def __init__(self, backend: Backend, routing: PolicyRouting) -> None:
        super().__init__(backend, routing)
        self._set_aside = [tensor.clone() for tensor in self._adapters()]

    @contextmanager
    def weights_in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, other in zip(self._adapters(), self._set_aside):
            held = live.clone()
            live.copy_(other)
            other.copy_(held)

    def _adapters(self) -> list[Tensor]:
        return [local_shard(parameter.detach()) for parameter in self._backend.trained().values()]


class FrozenModel(LogprobModel):
    """A separate model, sharded like the policy. Its embedding may be padded to another size than the policy's."""

    def __init__(self, backend: Backend, config: ModelConfig, key: str) -> None:
        backend.before_loading()
        policy = load_model_as_policy(config, temperature=1.0, key=key).requires_grad_(False)
        self._vocabulary = len(policy.model.get_input_embeddings().weight)
        super().__init__(backend, shard(policy, backend.device, backend.dtype, backend.train))

    def _forward(self, pack: Pack) -> Tensor:
        unknown = pack.targets >= self._vocabulary
        ids = np.where(pack.ids < self._vocabulary, pack.ids, 0)
        kept = pack.kept and pack.kept.below(self._vocabulary)
        logprobs = self.policy(replace(pack, ids=ids, targets=np.where(unknown, 0, pack.targets), kept=kept)).logprobs
        return logprobs.masked_fill(torch.as_tensor(unknown, device=logprobs.device), UNKNOWN_TOKEN_LOGPROB)


class Models:
    """The three models by name. One that the config does not call for is loaded when it is first used."""

    def __init__(self, config: Config, backend: Backend) -> None:
        self._config = config
        self._backend = backend
        self.policy = CurrentPolicy(backend)
        self.routing = PolicyRouting(backend.policy, backend.device)
        if config.algorithm.needs_reference or config.reference.name or config.lora.rank:
            self.get("reference")
        if config.teacher.name:
            self.get("teacher")

    def get(self, name: str) -> LogprobModel:
        """Collective. The name is policy, reference or teacher."""
        return getattr(self, name)

    def paths(self) -> dict[str, str]:
        """For the policy, and for a reference or a teacher that has been loaded as a model of its own."""
        return {name: str(model.policy.path) for name, model in self.loaded().items()}

    def loaded(self) -> dict[str, LogprobModel]:
        """Those that have weights of their own, by their role."""
        frozen = {name: model for name, model in vars(self).items() if isinstance(model, FrozenModel)}
        return {"policy": self.policy, **frozen}

    @cached_property
    def reference(self) -> LogprobModel:
        config = self._config
        if config.reference.name or not config.lora.rank:
            return FrozenModel(self._backend, config.reference.like(config.model), "reference.name")
        kind = WithStartingAdapters if config.lora.adapter else WithoutAdapters
        return kind(self._backend, self.routing)

    @cached_property
    def teacher(self) -> LogprobModel:
        if not self._config.teacher.name:
            raise StepRefused("The teacher's log-probs were asked for, but there is no teacher. Set teacher.name.")
        return FrozenModel(self._backend, self._config.teacher.like(self._config.model), "teacher.name")
