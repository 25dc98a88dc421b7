"""One rank's part of a batch: its trained tokens in one flat order, and the micro-batches that hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.actors.train.batching.packing import Pack, Regime, assign_ranks, filler_pack, pack_sequences
from baton.actors.train.batching.trunks import by_trunk, carrying, split_off_trunks
from baton.actors.train.parallel.collectives import all_reduce
from baton.actors.train.parallel.mesh import Group, Mesh
from baton.types import NOT_SAMPLED, Episode, TokenSequence, Transcript

Fetch = Callable[[list[int]], list[Transcript]]  # returns the transcripts of the episodes at these indices of the batch


@dataclass
class Microbatch:
    """What goes through the model in one pass. Sharded ranks must make equally many passes, so some are empty."""

    pack: Pack
    tokens: Tensor  # [trained]: the index of each of its trained tokens in the RankBatch's arrays
    sequences: Tensor  # [trained]: which of the pack's sequences each belongs to
    is_early: bool = False  # it went through the model before the batch was whole


class RankBatch:
    """The episodes that this rank computes. Its per-token arrays list their trained tokens, episode after episode."""

    def __init__(
        self,
        episodes: Sequence[Episode],
        minibatches: list[list[int]],
        fetch: Fetch,
        budget: int,
        device: torch.device,
        regime: Regime = lambda length: None,
        data: Group | None = None,
        early: Sequence[list[int]] = (),
        with_trunks: bool = False,
    ) -> None:
        """Collective. `minibatches` lists each update's episodes for all ranks. A `budget` of 0 turns packing off.

        The episodes are divided among the ranks of `data`, so ranks that share a context get the same ones. `early` has
        more of the first update's episodes, in pieces that this rank has had already. Their tokens come first.
        """
        self._data = data or Mesh().data
        self._device = device
        self._all_lengths = np.array([episode.sampled_tokens for episode in episodes], np.int64)
        mine = [*early, *(_on_this_rank(episodes, chosen, self._data, packed=bool(budget)) for chosen in minibatches)]
        self._early_pieces = len(early)
        self.indices = [index for chosen in mine for index in chosen]  # of its episodes, in the whole batch
        self.lengths = self._all_lengths[self.indices]
        transcripts = dict(zip(self.indices, fetch(self.indices)))
        self._regime = regime
        self.with_trunks = with_trunks
        self._parts = [[each for index in chosen for each in transcripts[index].sequences] for chosen in mine]
        self.repack(budget)
        self.sampler_logprobs = self._column("logprobs").float()
        self.versions = self._column("versions")
        self.sampled = self.versions != NOT_SAMPLED
        self.unpacked_tokens = sum(len(sequence.token_ids) for sequence in self._sequences)

    def repack(self, budget: int) -> None:
        """Collective. Cuts the micro-batches anew. Each token keeps its rank, and its place in the per-token arrays."""
        self._sequences: list[TokenSequence] = []
        self._starts = [0]
        packed = [self._pack(sequences, budget, self._regime) for sequences in self._parts]
        self.minibatches = packed[self._early_pieces :]
        self.minibatches[0][:0] = [
            replace(each, is_early=True) for piece in packed[: self._early_pieces] for each in piece
        ]
        packs = [each.pack for each in self.microbatches() if len(each.tokens)]
        trunks = {pack.trunk for pack in packs if pack.trunk}
        self.packed_tokens = sum(len(pack.ids) for pack in [*packs, *(trunk.pack for trunk in trunks)])

    def microbatches(self, first_minibatch: int = 0) -> list[Microbatch]:
        return [microbatch for minibatch in self.minibatches[first_minibatch:] for microbatch in minibatch]

    def remaining(self, first_minibatch: int = 0) -> list[Microbatch]:
        """The micro-batches that have not been through the models early."""
        return [microbatch for microbatch in self.microbatches(first_minibatch) if not microbatch.is_early]

    def kept_sizes(self) -> Tensor:
        """The size of each kept set that this rank's tokens have."""
        return self._joined([sequence.kept.sizes for sequence in self._sequences if sequence.kept])

    def per_token(self, by_episode: np.ndarray | Sequence[Any]) -> np.ndarray:
        """This rank's per-token array, from a number or an array for each episode of the whole batch."""
        if isinstance(by_episode, np.ndarray):
            return np.repeat(by_episode[self.indices], self.lengths)
        parts = (np.broadcast_to(by_episode[index], length) for index, length in zip(self.indices, self.lengths))
        return np.concatenate([[], *parts])

    def split(self, by_token: np.ndarray) -> list[np.ndarray]:
        """A view for each of this rank's episodes."""
        return np.split(by_token, np.cumsum(self.lengths))[:-1]

    def total(self, values: Tensor) -> Tensor:
        """Collective, and in place. Sums figures about each rank's episodes, so that every episode counts once."""
        return self._data.sum(values)

    def episode_sums(self, by_token: np.ndarray) -> np.ndarray:
        """Collective. The sum over the tokens of each episode of the whole batch, or 0 if no rank has the episode."""
        totals = np.zeros(len(self._all_lengths))
        totals[self.indices] = [part.sum() for part in self.split(by_token)]
        return self.total(torch.tensor(totals, device=self._device)).cpu().numpy()

    def episode_means(self, by_token: np.ndarray) -> np.ndarray:
        """Collective. Like `episode_sums`."""
        return self.episode_sums(by_token) / np.maximum(self._all_lengths, 1)

    def gather(self, by_token: Tensor) -> list[np.ndarray]:
        """Collective. An array for each episode of the whole batch, whichever rank has it."""
        everything = by_token.new_zeros(int(self._all_lengths.sum()))
        views = everything.split(self._all_lengths.tolist())
        for index, part in zip(self.indices, by_token.split(self.lengths.tolist())):
            views[index].copy_(part)
        return np.split(self.total(everything).cpu().numpy(), np.cumsum(self._all_lengths))[:-1]

    def moments(self, by_token: np.ndarray) -> tuple[float, float]:
        """Collective. The mean and the sample variance over all ranks' tokens."""
        count, total = self.total(torch.tensor(np.array([len(by_token), by_token.sum()]), device=self._device)).tolist()
        mean = total / max(count, 1)
        squares = self.total(torch.tensor(np.square(by_token - mean).sum(), device=self._device)).item()
        return mean, squares / max(count - 1, 1)

    def tensor(self, by_token: np.ndarray) -> Tensor:
        return torch.tensor(by_token, dtype=torch.float32, device=self._device)

    @torch.no_grad()
    def evaluate(self, model: Callable[[Pack], Tensor], microbatches: Iterable[Microbatch] | None = None) -> Tensor:
        """Collective. `model`'s result for each token. If only some `microbatches` are given, the rest are 0."""
        found = torch.zeros_like(self.sampler_logprobs)
        chosen = self.microbatches() if microbatches is None else microbatches
        for trunk, run in by_trunk(chosen, lambda each: each.pack):
            with carrying(trunk, model):
                for microbatch in run:
                    found[microbatch.tokens] = model(microbatch.pack)[: len(microbatch.tokens)]
        return found

    def _pack(self, sequences: list[TokenSequence], budget: int, regime: Regime) -> list[Microbatch]:
        first = len(self._sequences)
        counts = [np.count_nonzero(sequence.loss_mask) for sequence in sequences]
        self._sequences += sequences
        self._starts += (self._starts[-1] + np.cumsum(counts, dtype=np.int64)).tolist()
        packs = pack_sequences(sequences, budget, regime)
        most = int(all_reduce(torch.tensor(len(packs), device=self._device), "MAX"))
        packs += [filler_pack()] * (most - len(packs))
        if self.with_trunks and budget:
            packs = split_off_trunks(packs, budget, regime, self._device)
        microbatches = []
        for pack in packs:
            tokens = [np.arange(*self._starts[first + member : first + member + 2]) for member in pack.members]
            owners = np.repeat(np.arange(len(tokens)), list(map(len, tokens)))
            microbatches.append(Microbatch(pack, self._joined(tokens).long(), self._joined([owners]).long()))
        return microbatches

    def _column(self, name: str) -> Tensor:
        return self._joined([getattr(sequence, name)[sequence.loss_mask > 0] for sequence in self._sequences])

    def _joined(self, parts: list[np.ndarray]) -> Tensor:
        return torch.tensor(np.concatenate(parts) if parts else [], device=self._device)


def as_float64(tensor: Tensor) -> np.ndarray:
    return tensor.double().cpu().numpy()


def _on_this_rank(episodes: Sequence[Episode], chosen: list[int], data: Group, packed: bool) -> list[int]:
    """This rank's part of the chosen episodes, with about as many distinct tokens as any other rank's."""
    costs = []
    for previous, i in zip([None, *chosen], chosen):
        shares_prompt = packed and previous is not None and episodes[previous].group == episodes[i].group
        costs.append(episodes[i].total_tokens - (episodes[i].prompt_tokens if shares_prompt else 0))
    return [i for i, owner in zip(chosen, assign_ranks(costs, data.size)) if owner == data.rank]
