"""Adding up who is on each GPU, in the trainers' turn and in the engines'."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch

from baton.config.schema import Config
from baton.config.tasks import reward_models
from baton.controller.cluster.memory.engine import EngineMemory, reward_model_bytes
from baton.controller.cluster.memory.hardware import Hardware
from baton.controller.cluster.memory.settings import GIB
from baton.controller.cluster.memory.trainer import TrainerMemory
from baton.controller.cluster.placement import Bundle, Node, Placement

# What a process holds outside torch's allocator. These are allowances, and were not measured.
CUDA_CONTEXT = 0.75 * GIB
_NCCL_BUFFERS = 1.0 * GIB
_VLLM_ASLEEP = 1.5 * GIB  # its CUDA graphs and workspaces


@dataclass
class _Card:
    trainers: int = 0
    replicas: int = 0
    reward_models: float = 0  # in bytes


class Cards:
    """The GPUs of one placement. Each figure is in bytes, and is that of the fullest card."""

    def __init__(self, config: Config, placement: Placement, hardware: Hardware) -> None:
        auto_dtype = torch.bfloat16 if hardware.has_bfloat16 else torch.float32
        self.dtype = auto_dtype if config.model.dtype == "auto" else getattr(torch, config.model.dtype)
        self.size = hardware.card
        self._is_vllm = placement.engine == "vllm"
        # With max_staleness, the built-in engine samples while the trainer on its card works.
        self.work_at_once = placement.colocated and config.algorithm.max_staleness > 0
        self._config = config
        self._placement = placement

        cards: dict[tuple[Bundle, int], _Card] = defaultdict(_Card)
        for slot in placement.train:
            cards[slot.bundle, slot.gpus[0]].trainers += 1
        for slot in placement.rollout:
            for gpu in slot.gpus:
                cards[slot.bundle, gpu].replicas += 1
        for index, slot in placement.reward.items():
            for gpu in slot.gpus:
                model = reward_model_bytes(reward_models(config)[index], auto_dtype)
                cards[slot.bundle, gpu].reward_models += CUDA_CONTEXT + model
        self._cards = list(cards.values())

    @cached_property
    def engine(self) -> EngineMemory:
        return EngineMemory(self._config, self._placement.engine, self.dtype)

    def reward_models(self) -> float:
        return max(card.reward_models for card in self._cards)

    def while_training(self, trainer: TrainerMemory, tokens: int, engine_bytes: float) -> float:
        """`engine_bytes` is all that a replica takes of a card when it works. Between turns it keeps far less."""
        own = trainer.peak(tokens)
        beside = 0.0
        if self._placement.rollout:
            own = max(own, trainer.on_device() + self.sync_buffers())
            idle = self.engine_overhead() + (_VLLM_ASLEEP if self._is_vllm else self.engine.weights())
            beside = engine_bytes if self.work_at_once else idle

        def used(card: _Card) -> float:
            return card.trainers * (own + self._trainer_overhead()) + card.replicas * beside + card.reward_models

        return max(used(card) for card in self._cards if card.trainers)

    def left_for_engine(self, limit: float) -> float:
        """What a replica can have of each of its cards for weights, passes and cache, if `limit` may be used in all."""

        def left(card: _Card) -> float:
            senders = card.trainers * (self._trainer_overhead() + self.sync_buffers())  # their state is on the host
            others = senders + card.reward_models
            return (limit - others) / card.replicas - self.engine_overhead() - self.sync_buffers()

        return max(0.0, min(left(card) for card in self._cards if card.replicas))

    def sync_buffers(self) -> float:
        return self.engine.sync() if self._placement.train else 0

    def engine_overhead(self) -> float:
        has_peers = len(self._cards) > 1 and (bool(self._placement.train) or len(self._placement.rollout[0].gpus) > 1)
        return CUDA_CONTEXT + (_NCCL_BUFFERS if has_peers else 0)

    def on_host(self, trainer: TrainerMemory) -> float:
        """What the fullest node keeps in its memory: offloaded state, and what each side sets aside for the other."""
        takes_turns = self._placement.colocated and not self.work_at_once
        set_aside = trainer.between_steps() if takes_turns else 0
        held: dict[Node, float] = defaultdict(float)
        for slot in self._placement.train:
            held[slot.bundle.node] += set_aside if trainer.on_device() else trainer.offloaded()
        if takes_turns:
            for slot in self._placement.rollout:
                held[slot.bundle.node] += len(slot.gpus) * self.engine.asleep_on_host()
        return max(held.values())

    def _trainer_overhead(self) -> float:
        return CUDA_CONTEXT + (_NCCL_BUFFERS if len(self._cards) > 1 else 0)
