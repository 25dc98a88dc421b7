"""Compiling a train rank's GPU kernels at its start, where `cluster.start_timeout` allows for that."""

import torch

from baton.actors.train.backends.interface import Backend
from baton.actors.train.batching.packing import filler_pack
from baton.actors.train.parallel.sharding import reshard
from baton.models.attention.tree import compiling_ahead


def warm_up(backend: Backend, microbatch_tokens: int) -> None:
    """Collective. A pass of one token shows what the policy's layers ask of attention on this rank."""
    if backend.policy.supports_packing:
        with torch.no_grad(), backend.precision(), compiling_ahead(microbatch_tokens):
            backend.policy(filler_pack())
        reshard(backend.policy)
