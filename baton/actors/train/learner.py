"""One training step on one rank: from the whole batch's scores to the update from this rank's share."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from baton.actors.train import losses
from baton.actors.train.advantages import group_advantages, scored_groups, weighted_rewards
from baton.actors.train.backend import Backend, Microbatch, filler_microbatch
from baton.actors.train.packing import Pack, balanced_shares, filler_pack, pack_sequences
from baton.actors.train.sharding import all_reduce, load_policy, place, world_size
from baton.config.schema import Config
from baton.rewards.calling import reward_weights
from baton.types import Episode, Metrics, StepResult, TokenSequence, Transcript

Fetch = Callable[[list[int]], list[Transcript]]  # the transcripts of the episodes at these places in the batch

_SUMS = ("loss", "kl", "corrected", "fresh", "fresh_error", "stale", "stale_error", "packed", "unpacked")
_MAXIMA = ("fresh_max", "stale_max")


@dataclass
class _Tokens:
    """What the loss needs to know of a pack's sampled tokens; each is [sampled]."""

    advantages: Tensor
    sampler_logprobs: Tensor
    fresh: Tensor  # sampled by the very weights that are being trained
    reference_logprobs: Tensor | None


class Learner:
    def __init__(self, config: Config, backend: Backend) -> None:
        self._algorithm, self._backend, self._weights = config.algorithm, backend, reward_weights(config.rewards)
        self._budget = config.train.max_tokens_per_microbatch if backend.policy.takes_trees else 0
        self._reference = None
        if config.algorithm.kl_coef:
            self._reference = place(load_policy(config).requires_grad_(False), backend.device, backend.dtype)

    def step(self, step: int, episodes: Sequence[Episode], fetch: Fetch) -> StepResult:
        _check_order(episodes)
        groups = [episode.group for episode in episodes]
        rewards = weighted_rewards(episodes, self._weights)
        advantages = group_advantages(rewards, groups)
        counted = [i for i, episode in enumerate(episodes) if self._counts(episode, rewards[i])]
        denominator = sum(episodes[i].sampled_tokens for i in counted)
        # An episode with no advantage has no gradient. It stays in the denominator, and skips the model.
        trained = [i for i in counted if advantages[i] or self._reference is not None]
        # With none left, one still goes through, so that sampler and trainer are compared on every step.
        shown = trained or [i for i, episode in enumerate(episodes) if episode.sampled_tokens][:1]
        mine = self._share(episodes, shown)
        sequences = [(i, sequence) for i, transcript in zip(mine, fetch(mine)) for sequence in transcript.sequences]

        self._tally: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self._backend.device))
        microbatches = self._microbatches(step, sequences, advantages, 1 / denominator if trained else 0.0)
        if not trained:
            with torch.no_grad():
                for pack, loss in microbatches:
                    loss(self._backend.policy(pack))
        update = {"grad_norm": 0.0, "lr": 0.0}
        if denominator:
            update = self._backend.update(microbatches if trained else [], step)

        flat = [np.ptp(rewards[members]) == 0 for members in scored_groups(rewards, groups)]
        metrics = self._metrics() | {
            **update,
            "update/skipped": float(not denominator or not math.isfinite(update["grad_norm"])),
            "groups/flat": float(np.mean(flat)) if flat else 1.0,
            "tokens/in_loss": denominator,
            "microbatches": len(microbatches),
        }
        return StepResult(metrics, [None if math.isnan(r) else r for r in rewards.tolist()], advantages.tolist())

    def _counts(self, episode: Episode, reward: float) -> bool:
        masked = self._algorithm.mask_truncated and episode.finish_reason == "length"
        return episode.sampled_tokens > 0 and not math.isnan(reward) and not masked

    def _share(self, episodes: Sequence[Episode], chosen: list[int]) -> list[int]:
        costs = []
        for previous, i in zip([None, *chosen], chosen):
            shares_prompt = self._budget and previous is not None and episodes[previous].group == episodes[i].group
            costs.append(episodes[i].total_tokens - (episodes[i].prompt_tokens if shares_prompt else 0))
        rank = dist.get_rank() if world_size() > 1 else 0
        return [i for i, share in zip(chosen, balanced_shares(costs, world_size())) if share == rank]

    def _microbatches(
        self, step: int, sequences: list[tuple[int, TokenSequence]], advantages: np.ndarray, scale: float
    ) -> list[Microbatch]:
        device = self._backend.device
        packs = pack_sequences([sequence for _, sequence in sequences], self._budget)
        self._tally["packed"] += sum(len(pack.ids) for pack in packs)
        self._tally["unpacked"] += sum(len(sequence.token_ids) for _, sequence in sequences)
        most = int(all_reduce(torch.tensor(len(packs), device=device), "MAX"))
        microbatches: list[Microbatch] = []
        for pack in packs + [filler_pack()] * (most - len(packs)):
            reference = self._reference_logprobs(pack)
            if not pack.members:
                microbatches.append(filler_microbatch())
                continue
            columns = [
                (np.full(mask.sum(), advantages[i]), sequence.logprobs[mask], sequence.versions[mask] == step - 1)
                for i, sequence in (sequences[member] for member in pack.members)
                for mask in [sequence.loss_mask.astype(bool)]
            ]
            advantage, sampler, fresh = (torch.tensor(np.concatenate(c), device=device) for c in zip(*columns))
            microbatches.append(
                (pack, partial(self._loss, _Tokens(advantage.float(), sampler, fresh, reference), scale))
            )
        return microbatches

    @torch.no_grad()
    def _reference_logprobs(self, pack: Pack) -> Tensor | None:
        if self._reference is None:
            return None
        self._backend.before_pass()
        return self._reference(pack)

    def _loss(self, tokens: _Tokens, scale: float, logprobs: Tensor) -> Tensor:
        algorithm, tally = self._algorithm, self._tally
        old = logprobs.detach()  # there is one update per batch, so these are the log-probs from before it
        loss = losses.clipped_loss(logprobs, old, tokens.advantages, algorithm.clip_low, algorithm.clip_high)
        if algorithm.max_correction is not None:
            correction = losses.sampler_correction(old, tokens.sampler_logprobs, tokens.fresh, algorithm.max_correction)
            tally["corrected"] += (correction >= algorithm.max_correction).sum()
            loss = loss * correction
        if tokens.reference_logprobs is not None:
            kl = losses.kl_penalty(logprobs, tokens.reference_logprobs)
            tally["kl"] += kl.detach().sum()
            loss = loss + algorithm.kl_coef * kl
        for name, chosen in (("fresh", tokens.fresh), ("stale", ~tokens.fresh)):
            error = (old - tokens.sampler_logprobs).abs() * chosen
            tally[name] += chosen.sum()
            tally[f"{name}_error"] += error.sum()
            tally[f"{name}_max"] = tally[f"{name}_max"].maximum(error.max())
        total = loss.sum() * scale
        tally["loss"] += total.detach()
        return total

    def _metrics(self) -> Metrics:
        sums, maxima = (
            dict(zip(names, all_reduce(torch.stack([self._tally[name] for name in names]), op).tolist()))
            for names, op in ((_SUMS, "SUM"), (_MAXIMA, "MAX"))
        )
        compared = max(sums["fresh"] + sums["stale"], 1)
        metrics = {
            "loss": sums["loss"],
            "logprob_error/max": maxima["fresh_max"],
            "logprob_error/mean": sums["fresh_error"] / max(sums["fresh"], 1),
            "logprob_error/stale_max": maxima["stale_max"],
            "logprob_error/stale_mean": sums["stale_error"] / max(sums["stale"], 1),
            "correction/clipped": sums["corrected"] / compared,
            "tokens/packed": sums["packed"],
            "tokens/unpacked": sums["unpacked"],
        }
        return metrics if self._reference is None else metrics | {"kl": sums["kl"] / compared}


def _check_order(episodes: Sequence[Episode]) -> None:
    keys = [(episode.group, episode.index) for episode in episodes]
    if keys != sorted(set(keys)):
        raise ValueError("A batch must list each group whole and in order (AAAA BBBB), and no episode twice.")
