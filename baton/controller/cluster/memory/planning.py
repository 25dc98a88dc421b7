"""Choosing the memory settings that the user left unset: the fastest that leave a tenth of each card spare."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from baton.config.schema import Config
from baton.controller.cluster.memory.cards import Cards
from baton.controller.cluster.memory.hardware import Hardware
from baton.controller.cluster.memory.lengths import Lengths
from baton.controller.cluster.memory.settings import GIB, MemoryPlan, Settings, gib, with_settings
from baton.controller.cluster.memory.trainer import TrainerMemory
from baton.controller.cluster.placement import Placement

USABLE = 0.9  # of a card. The rest is for the allocator's fragments, and for the estimate's error.
SHARE = "rollout.engine_args.gpu_memory_utilization"
CACHE = "rollout.engine_args.cache_gb"
MICROBATCH = "train.max_tokens_per_microbatch"
_FEWEST_TOKENS = 2048  # in a pass, below which a GPU idles, and computing layers twice is the faster way
_MOST_TOKENS = 16384  # for each rank, above which a pass gets no faster
_SMALLEST_MICROBATCH = 64
_CACHE_COPIES = 2.25  # the built-in engine has `cache_gb` for live samples, as much for prefixes, and room to grow
_CACHE_BESIDE_TRAINER = 0.1  # of a card on which the two work at once


def plan_memory(config: Config, placement: Placement, hardware: Hardware, lengths: Lengths) -> MemoryPlan:
    """For a placement on GPUs. If the run cannot fit, the plan has `problems` and the most frugal settings."""
    planner = _Planner(config, Cards(config, placement, hardware), hardware, lengths)
    if placement.rollout and placement.engine == "vllm":
        planner.plan_vllm()
    elif placement.rollout:
        planner.plan_built_in_engine()
    if placement.train:
        planner.plan_trainers()
    if placement.reward:
        planner.check_reward_models()
    return planner.plan


def describe_state(trainer: TrainerMemory) -> str:
    counts = [f"{trainer.policy.parameters / 1e6:,.0f}M parameters"]
    counts += [f"{model.parameters / 1e6:,.0f}M in the {name}" for name, model in trainer.frozen.items()]
    counts += ["a value model"] * trainer.has_critic
    return f"{gib(trainer.state())} of weights, gradients and optimizer state ({', '.join(counts)})"


@dataclass
class _Option:
    """One way to train."""

    settings: Settings
    trainer: TrainerMemory


class _Planner:
    """Fills in one plan. The engine comes first, since it may shorten the sequences, or work beside the trainer."""

    def __init__(self, config: Config, cards: Cards, hardware: Hardware, lengths: Lengths) -> None:
        self.plan = MemoryPlan()
        self._config = config
        self._cards = cards
        self._host = hardware.host
        self._lengths = lengths
        self._engine_bytes = 0.0

    def plan_vllm(self) -> None:
        cards, engine, lengths = self._cards, self._cards.engine, self._lengths
        fixed = engine.weights() + engine.working()
        is_context_set = self._config.model.max_context is not None
        least = lengths.sampled if is_context_set else min(lengths.likely, lengths.sampled)

        share = self._config.rollout.engine_args.get("gpu_memory_utilization")
        if share is None:
            shares = [cards.left_for_engine(part * cards.size) / cards.size for part in (USABLE, 1)]
            shares = [max(0.01, math.floor(100 * each) / 100) for each in shares]
            share = next((each for each in shares if each * cards.size >= fixed + engine.cache(least)), shares[-1])
            self.plan.settings[SHARE] = share
        elif share * cards.size > (most := cards.left_for_engine(cards.size)):
            self.plan.problems.append(
                f"{SHARE}: {share} of the card is {gib(share * cards.size)}, but weight updates and the card's other "
                f"processes leave vLLM {gib(most)}."
            )

        cache = share * cards.size - fixed
        longest = _most(lambda tokens: engine.cache(tokens) <= cache, lengths.sampled)
        if longest < least:
            self.plan.problems.append(
                f"vLLM needs {gib(fixed + engine.cache(least))} of each GPU for its weights, its passes and one "
                f"sequence of {least:,} tokens, and has {gib(share * cards.size)}."
            )
        if not is_context_set:
            # vLLM does not start unless one whole sequence fits, so a context that fills the cache keeps a margin.
            context = lengths.sampled if longest == lengths.sampled else max(least, int(USABLE * longest))
            self.plan.settings["model.max_context"] = context
            self._lengths = lengths.at_most(context)
            if least <= longest < lengths.sampled:
                self.plan.lines.append(
                    f"Warning: vLLM's cache cannot hold a sequence of {lengths.sampled:,} tokens, so each ends at "
                    f"{context:,}."
                )
        self.plan.lines.append(
            f"Each rollout GPU: vLLM has {gib(share * cards.size)}, with {gib(engine.weights())} of weights and "
            f"{self._describe_cache(cache)}."
        )

    def plan_built_in_engine(self) -> None:
        cards, engine = self._cards, self._cards.engine
        fixed = engine.weights() + engine.working()
        sequence = engine.cache(self._lengths.likely)
        given = self._config.rollout.engine_args.get("cache_gb")
        if given is None:
            room = (cards.left_for_engine(USABLE * cards.size) - fixed) / _CACHE_COPIES
            if cards.work_at_once:
                room = min(room, _CACHE_BESIDE_TRAINER * cards.size)
            useful = self._config.rollout.max_concurrent_episodes * engine.cache(self._lengths.sampled)
            self.plan.settings[CACHE] = max(0.1, math.floor(10 * min(room, useful + GIB / 10) / GIB) / 10)
        cache = (given or self.plan.settings[CACHE]) * GIB

        need = fixed + max(_CACHE_COPIES * cache, sequence)  # it takes one sequence even if that exceeds the cache
        self._engine_bytes = need + cards.engine_overhead() + cards.sync_buffers()
        if need > (most := cards.left_for_engine(cards.size)):
            self.plan.problems.append(
                f"The built-in engine needs {gib(need)} for its weights, its passes and its cache, and has {gib(most)}."
            )
        self.plan.lines.append(
            f"Each rollout GPU: {gib(engine.weights())} of weights and {self._describe_cache(cache)}."
        )

    def plan_trainers(self) -> None:
        cards, lengths, train = self._cards, self._lengths, self._config.train
        option, limit = self._choose()
        self.plan.settings |= {key: value for key, value in option.settings.items() if _is_unset(self._config, key)}
        tokens = train.max_tokens_per_microbatch
        if tokens is None:
            room = max(_SMALLEST_MICROBATCH, self._room(option, limit, _MOST_TOKENS * train.context_parallel))
            tokens = 1 << (room.bit_length() - 1)  # attention pads a pack to a power of two
            self.plan.settings[MICROBATCH] = tokens

        longest = self._room(option, cards.size, lengths.trained)
        largest_pass = max(tokens, lengths.trained if longest == lengths.trained else lengths.likely)
        used = cards.while_training(option.trainer, largest_pass, self._engine_bytes)
        host = cards.on_host(option.trainer)
        self.plan.lines.append(f"Each train rank: {describe_state(option.trainer)}.")
        self.plan.lines.append(
            f"Each train GPU: a peak of {gib(used)} in a pass of {largest_pass:,} tokens."
            + (f" Each node keeps {gib(host)} in the host's memory." if host else "")
        )
        if used > cards.size:
            what = "a sequence" if longest < lengths.likely else f"a micro-batch ({MICROBATCH})"
            tokens = lengths.likely if longest < lengths.likely else tokens
            need = cards.while_training(option.trainer, tokens, self._engine_bytes)
            self.plan.problems.append(
                f"Training on {what} of {tokens:,} tokens needs {gib(need)} of a GPU that has {gib(cards.size)}."
            )
        elif longest < lengths.trained:
            self.plan.lines.append(
                f"Warning: sequences may reach {lengths.trained:,} tokens, and the trainers have room for {longest:,}. "
                "Set model.max_context to the most that you need."
            )
        elif used > USABLE * cards.size:
            self.plan.lines.append("Warning: that leaves under a tenth of the card spare, so it may run out of memory.")
        if host > self._host:
            self.plan.problems.append(f"The run keeps {gib(host)} in the memory of a node that has {gib(self._host)}.")

    def check_reward_models(self) -> None:
        if need := self._cards.reward_models():
            self.plan.lines.append(f"Reward models: {gib(need)} of a GPU.")
        if need > self._cards.size:
            self.plan.problems.append(f"A reward model needs {gib(need)} of a GPU that has {gib(self._cards.size)}.")

    def _choose(self) -> tuple[_Option, float]:
        """The fastest option that fits, and how much of the card it may use.

        Offloading is several times slower, so it is chosen only for a length that the run is likely to meet.
        """
        train, lengths, size = self._config.train, self._lengths, self._cards.size
        every = self._options()
        options = [option for option in every if self._cards.on_host(option.trainer) <= self._host] or every
        fastest_kind = [each for each in options if each.trainer.on_device() == options[0].trainer.on_device()]
        comfortable = max(lengths.trained, train.max_tokens_per_microbatch or _FEWEST_TOKENS * train.context_parallel)
        frugal = [each for each in options if each.settings["train.activation_checkpointing"]] or options
        attempts = [
            *product(fastest_kind, [comfortable], [USABLE * size]),
            *product(frugal, [lengths.likely], [USABLE * size]),
            *product(frugal, [lengths.likely], [size]),
        ]
        for option, tokens, limit in attempts:
            if self._cards.while_training(option.trainer, tokens, self._engine_bytes) <= limit:
                return option, limit
        return every[-1], size

    def _options(self) -> list[_Option]:
        """From the fastest to the most frugal."""
        train = self._config.train
        may_offload = [False, True] if train.backend == "torch" else [False]
        offloads = may_offload if train.offload is None else [train.offload]
        recomputes = [False, True] if train.activation_checkpointing is None else [train.activation_checkpointing]
        options = []
        for offload, recompute in product(offloads, recomputes):
            settings = {"train.activation_checkpointing": recompute, "train.offload": offload}
            trainer = TrainerMemory(with_settings(self._config, settings), self._cards.dtype, on_gpu=True)
            options.append(_Option(settings, trainer))
        return options

    def _room(self, option: _Option, limit: float, most: int) -> int:
        """The most tokens that one pass can have, up to `most`."""
        return _most(lambda n: self._cards.while_training(option.trainer, n, self._engine_bytes) <= limit, most)

    def _describe_cache(self, size: float) -> str:
        length = min(self._lengths.likely, self._lengths.sampled)
        count = int(max(size, 0) // max(self._cards.engine.cache(length), 1))
        return f"{gib(max(size, 0))} of cache, which holds {count:,} sequences of {length:,} tokens"


def _is_unset(config: Config, key: str) -> bool:
    return getattr(config.train, key.removeprefix("train.")) is None


def _most(fits: Callable[[int], bool], limit: int) -> int:
    """The largest number up to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))
