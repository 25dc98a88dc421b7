"""The value model: a second copy of the starting model with one output, and an optimizer of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.actors.train.backends.torch_backend import TorchBackend
from baton.actors.train.batching.packing import Pack
from baton.actors.train.batching.rank_batch import Microbatch, RankBatch
from baton.actors.train.policy import Policy, TokenOutputs
from baton.algorithms import losses
from baton.config.algorithm import AlgorithmConfig
from baton.config.schema import TrainConfig
from baton.types import Metrics


class Critic(TorchBackend):
    """PPO's value model. It is trained on the same micro-batches as the policy, after the policy's updates."""

    def __init__(
        self, algorithm: AlgorithmConfig, train: TrainConfig, dtype: str, device: torch.device, start: Policy
    ) -> None:
        """`start` is a copy of the policy, which becomes the value model."""
        rate = 10 * train.lr if algorithm.value_lr is None else algorithm.value_lr
        super().__init__(replace(train, lr=rate), dtype, device, start.as_value_model())
        self._algorithm = algorithm

    def values(self, pack: Pack) -> Tensor:
        self.before_pass()
        return self.policy(pack).logprobs

    def fit(
        self,
        batch: RankBatch,
        values: np.ndarray,
        returns: np.ndarray,
        step: int,
        retrying: Callable[[Callable[[], Any]], Any] = call,
    ) -> Metrics:
        """Makes the step's updates. `values` are from before them, and the explained variance is theirs.

        Each update goes through `retrying`, which may pack `batch` again and repeat it.
        """
        settings = self._algorithm
        old_values = batch.tensor(values)
        targets = batch.tensor(returns)
        total = old_values.new_zeros(())

        def loss(microbatch: Microbatch, count: int, outputs: TokenOutputs) -> Tensor:
            tokens = microbatch.tokens
            predicted = outputs.logprobs[: len(tokens)]
            term = losses.value_loss(predicted, old_values[tokens], targets[tokens], settings.value_clip).sum() / count
            total.add_(term.detach())
            return term

        def update(index: int) -> tuple[float, float]:
            """Returns the gradient's norm and the loss."""
            minibatch = batch.minibatches[index]
            count = int(batch.total(torch.tensor(sum(len(each.tokens) for each in minibatch), device=self.device)))
            passes = [(each.pack, partial(loss, each, count)) for each in minibatch]
            total.zero_()
            norm = self.update(passes, step, number=0, accept=lambda: True)["grad_norm"]
            return norm, batch.total(total).item()

        order = list(range(len(batch.minibatches))) * settings.epochs
        norms, value_losses = zip(*(retrying(partial(update, index)) for index in order))
        _, variance = batch.moments(returns)
        _, unexplained = batch.moments(returns - values)
        return {
            "value/loss": float(np.mean(value_losses)),
            "value/grad_norm": float(np.mean(norms)),
            "value/mean": batch.moments(values)[0],
            "value/explained_variance": 1 - unexplained / variance if variance else float("nan"),
        }
