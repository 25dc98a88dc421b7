"""Doing work again, in smaller micro-batches, when a train rank runs out of memory."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from baton.actors.train.batching.rank_batch import RankBatch
from baton.actors.train.memory.fsdp import forget_pass, vote_before_collectives
from baton.actors.train.parallel.agreement import AttemptFailed, attempt
from baton.actors.train.parallel.collectives import all_reduce, first_failure, rank
from baton.actors.train.policy import Policy
from baton.config.schema import TrainConfig
from baton.errors import StepRefused, one_line
from baton.types import Metrics

T = TypeVar("T")


class MicrobatchLimit:
    """The most tokens that a micro-batch may hold. It halves when memory runs out, and is the same on every rank."""

    def __init__(self, train: TrainConfig, device: torch.device) -> None:
        self.tokens = train.microbatch_tokens
        self.allows_trunks = True  # they are given up first, since a smaller micro-batch would have the same trunk
        self._train = train
        self._device = device
        self._retries = 0

    def retrying(self, policy: Policy, batch: RankBatch, work: Callable[[], T]) -> T:
        """Collective. Calls `work`, which puts some of `batch` through `policy`, until it fits on every rank.

        `batch` is packed again between the calls, so `work` must take its micro-batches afresh each time. Raises
        StepRefused if single sequences do not fit.
        """
        vote_before_collectives(policy)
        tokens = self.tokens
        is_last_try = False
        retries = 0
        while True:
            try:
                with attempt():
                    result = work()
                self.tokens = tokens
                self._retries += retries
                return result
            except AttemptFailed as failure:
                cause = f"Train rank {rank()} raised {one_line(failure.__cause__)}" if failure.__cause__ else None
                self._wait_for_device()
            # Only here, past the handler, does the traceback let go of the pass's activations.
            self._free_memory(policy)
            longest, can_split, has_trunks = self._describe(batch)
            if has_trunks:
                self.allows_trunks = batch.with_trunks = False
                batch.repack(tokens)
            elif can_split and tokens > 1:
                tokens = max(1, min(tokens, longest) // 2)
                batch.repack(tokens)
            elif is_last_try:
                raise StepRefused(f"{self._advice(policy, longest)}\n{first_failure(cause, self._device)}")
            else:
                is_last_try = True  # the memory may have been there, but in pieces
            retries += 1

    def take_metrics(self) -> Metrics:
        """Describes the retries since the last call, if there were any."""
        retries, self._retries = self._retries, 0
        return {"memory/retries": retries, "memory/microbatch_tokens": self.tokens} if retries else {}

    def _wait_for_device(self) -> None:
        """Transfers on other streams may still use buffers that are about to be freed. All ranks have started them."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _free_memory(self, policy: Policy) -> None:
        forget_pass(policy)
        policy.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()

    def _describe(self, batch: RankBatch) -> tuple[int, bool, bool]:
        """Collective. The longest micro-batch of any rank, and whether any has several sequences, or a trunk."""
        packs = [microbatch.pack for microbatch in batch.microbatches()]
        mine = [
            max((len(pack.ids) for pack in packs), default=0),
            any(len(pack.members) > 1 for pack in packs),
            any(pack.trunk for pack in packs),
        ]
        longest, can_split, has_trunks = all_reduce(torch.tensor(mine, device=self._device), "MAX").tolist()
        return longest, bool(can_split), bool(has_trunks)

    def _advice(self, policy: Policy, longest: int) -> str:
        train = self._train
        remedies = [] if train.activation_checkpointing else ["set train.activation_checkpointing: true"]
        if train.backend == "torch" and not train.offload:
            remedies.append("set train.offload: true")
        if train.backend == "torch" and policy.supports_packing:
            remedies.append("raise train.context_parallel, which splits a sequence between ranks")
        if train.shard_size not in (None, train.replicas):
            remedies.append("raise train.shard_size")
        remedies.append("raise train.replicas, which splits the weights and the optimizer's state")
        remedies.append("lower rollout.max_new_tokens or model.max_context")
        return (
            "A train rank runs out of memory even with one sequence in each micro-batch. The longest has "
            f"{longest + 1:,} tokens. Do one of these:" + "".join(f"\n- {remedy}" for remedy in remedies)
        )
