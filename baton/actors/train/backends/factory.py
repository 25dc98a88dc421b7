"""Loading the policy into the backend that the config names."""

import torch

from baton.actors.train.backends.interface import Backend
from baton.actors.train.backends.torch_backend import TorchBackend
from baton.actors.train.parallel.sharding import load_policy
from baton.config.schema import Config


def open_backend(config: Config, device: torch.device) -> Backend:
    policy = load_policy(config)
    policy.with_entropy = bool(config.algorithm.entropy_coef)
    if config.train.backend == "composer":
        from baton.actors.train.backends.composer_backend import ComposerBackend

        updates_per_step = config.algorithm.minibatches * config.algorithm.epochs
        return ComposerBackend(config.train, config.model.dtype, device, policy, updates_per_step, config.seed)
    return TorchBackend(config.train, config.model.dtype, device, policy)
