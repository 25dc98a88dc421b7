"""The value model: a second copy of the starting model with one output, and an optimizer of its own."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.actors.train.backends.torch_backend import TorchBackend
from baton.actors.train.batching.packing import Pack
from baton.actors.train.batching.rank_batch import Microbatch, RankBatch
from baton.actors.train.parallel.sharding import all_reduce, load_policy
from baton.actors.train.policy import TokenOutputs
from baton.algorithms import losses
from baton.config.schema import Config
from baton.types import Metrics


class Critic(TorchBackend):
    def __init__(self, config: Config, device: torch.device) -> None:
        rate = 10 * config.train.lr if config.algorithm.value_lr is None else config.algorithm.value_lr
        model = load_policy(config).as_value_model()
        super().__init__(replace(config, train=replace(config.train, lr=rate)), device, model)

    def values(self, pack: Pack) -> Tensor:
        self.before_pass()
        return self.policy(pack).logprobs

    def fit(self, share: RankBatch, values: np.ndarray, returns: np.ndarray, step: int) -> Metrics:
        """Makes the step's updates. The variance is explained by the `values` from before them."""
        old, targets, settings = share.tensor(values), share.tensor(returns), self.config.algorithm
        total = old.new_zeros(())

        def loss(piece: Microbatch, count: int, scores: TokenOutputs) -> Tensor:
            found = scores.logprobs[: len(piece.at)]
            term = losses.value_loss(found, old[piece.at], targets[piece.at], settings.value_clip).sum() / count
            total.add_(term.detach())
            return term

        counts = [int(all_reduce(old.new_tensor(sum(len(p.at) for p in of)).long())) for of in share.minibatches]
        norms = []
        for pieces, count in list(zip(share.minibatches, counts)) * settings.epochs:
            microbatches = [(piece.pack, partial(loss, piece, count)) for piece in pieces]
            norms.append(self.update(microbatches, step, number=0, accept=lambda: True)["grad_norm"])
        spread, left = share.moments(returns)[1], share.moments(returns - values)[1]
        return {
            "value/loss": all_reduce(total).item() / len(norms),
            "value/grad_norm": float(np.mean(norms)),
            "value/mean": share.moments(values)[0],
            "value/explained_variance": 1 - left / spread if spread else float("nan"),
        }
