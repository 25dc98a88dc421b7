"""The `torch` backend: a plain loop over micro-batches, with FSDP2 across replicas."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from baton.actors.train.backends.interface import Backend, PackAndLoss, learning_rate
from baton.actors.train.batching.packing import Pack
from baton.actors.train.batching.trunks import by_trunk, carrying
from baton.actors.train.parallel.agreement import commit
from baton.actors.train.parallel.collectives import world_size
from baton.actors.train.parallel.sharding import shard
from baton.actors.train.policy import Policy, TokenOutputs
from baton.config.schema import TrainConfig
from baton.types import Metrics


class TorchBackend(Backend):
    carries_trunks = True

    def __init__(self, train: TrainConfig, dtype: str, device: torch.device, policy: Policy) -> None:
        super().__init__(train, dtype, device)
        self.policy = shard(policy, device, self.dtype, train)
        self.optimizer = self.make_optimizer()

    def accumulate(self, microbatches: Sequence[PackAndLoss]) -> None:
        self.allocate_optimizer_state()
        for trunk, run in by_trunk(microbatches, lambda each: each[0]):
            with carrying(trunk, lambda pack: self._forward(pack).logprobs):
                for pack, loss in run:
                    (loss(self._forward(pack)) * world_size()).backward()  # FSDP averages over ranks, and this is a sum

    def _forward(self, pack: Pack) -> TokenOutputs:
        self.before_pass()
        return self.policy(pack)

    def update(
        self, microbatches: Sequence[PackAndLoss], step: int, number: int, accept: Callable[[], bool]
    ) -> Metrics:
        rate = learning_rate(self.train, step)
        try:
            self.accumulate(microbatches)
            norm = self.clip_gradients()
            if accept() and math.isfinite(norm):
                commit()
                self.set_learning_rate(rate)
                self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        return {"grad_norm": norm, "lr": rate}
