"""One rank's share of a batch: its sampled tokens in one flat order, and the packs that they are trained in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from baton.actors.train.batching.packing import Pack, balanced_shares, filler_pack, pack_sequences
from baton.actors.train.parallel.sharding import all_reduce, world_size
from baton.types import Episode, TokenSequence, Transcript

Fetch = Callable[[list[int]], list[Transcript]]  # the transcripts of the episodes at these places in the batch


@dataclass
class Microbatch:
    """A micro-batch. One with no tokens only keeps this rank's passes level with the other ranks'."""

    pack: Pack
    at: Tensor  # [sampled]: where its sampled tokens lie in the share
    sequences: Tensor  # [sampled]: which of the pack's sequences each belongs to


class RankBatch:
    """Every array is [sampled tokens], episode after episode and in the order in which they were sampled."""

    def __init__(
        self, episodes: Sequence[Episode], minibatches: list[list[int]], fetch: Fetch, budget: int, device: torch.device
    ) -> None:
        """`minibatches` lists the episodes of each update, for all ranks. With a `budget` of 0 nothing is packed."""
        self._device = device
        mine = [_own(episodes, chosen, bool(budget)) for chosen in minibatches]
        self.places = [place for chosen in mine for place in chosen]  # of its episodes, in the batch
        transcripts = dict(zip(self.places, fetch(self.places)))
        self.lengths = np.array([episodes[place].sampled_tokens for place in self.places], np.int64)
        self.minibatches: list[list[Microbatch]] = []
        self._sequences: list[TokenSequence] = []
        self._starts = [0]
        for chosen in mine:
            self.minibatches.append(self._pack([s for place in chosen for s in transcripts[place].sequences], budget))
        self.sampler_logprobs, self.versions = self._column("logprobs").float(), self._column("versions")
        self.packed = sum(len(piece.pack.ids) for pieces in self.minibatches for piece in pieces if len(piece.at))
        self.unpacked = sum(len(sequence.token_ids) for sequence in self._sequences)

    def spread(self, by_episode: np.ndarray) -> np.ndarray:
        """From a value for each episode of the batch, its value for each token of the share."""
        return np.repeat(by_episode[self.places], self.lengths)

    def split(self, by_token: np.ndarray) -> list[np.ndarray]:
        """A view for each of `places`."""
        return np.split(by_token, np.cumsum(self.lengths))[:-1]

    def sums(self, by_token: np.ndarray, count: int) -> np.ndarray:
        """Collective. The sum over the tokens of each of the batch's `count` episodes, whichever rank has it."""
        totals = np.zeros(count)
        totals[self.places] = [part.sum() for part in self.split(by_token)]
        return all_reduce(torch.tensor(totals, device=self._device)).cpu().numpy()

    def moments(self, by_token: np.ndarray) -> tuple[float, float]:
        """Collective. The mean and the sample variance over all ranks' tokens."""
        count, total = all_reduce(torch.tensor(np.array([len(by_token), by_token.sum()]), device=self._device)).tolist()
        mean = total / max(count, 1)
        squares = all_reduce(torch.tensor(np.square(by_token - mean).sum(), device=self._device)).item()
        return mean, squares / max(count - 1, 1)

    def tensor(self, by_token: np.ndarray) -> Tensor:
        return torch.tensor(by_token, dtype=torch.float32, device=self._device)

    @torch.no_grad()
    def evaluate(self, model: Callable[[Pack], Tensor], first: int = 0) -> Tensor:
        """Collective. `model`'s result for each token, and 0 in the mini-batches before `first`."""
        found = torch.zeros_like(self.sampler_logprobs)
        for piece in (piece for pieces in self.minibatches[first:] for piece in pieces):
            found[piece.at] = model(piece.pack)[: len(piece.at)]
        return found

    def _pack(self, sequences: list[TokenSequence], budget: int) -> list[Microbatch]:
        first, counts = len(self._sequences), [np.count_nonzero(sequence.loss_mask) for sequence in sequences]
        self._sequences += sequences
        self._starts += (self._starts[-1] + np.cumsum(counts, dtype=np.int64)).tolist()
        packs = pack_sequences(sequences, budget)
        most = int(all_reduce(torch.tensor(len(packs), device=self._device), "MAX"))
        pieces = []
        for pack in packs + [filler_pack()] * (most - len(packs)):
            at = [np.arange(*self._starts[first + member : first + member + 2]) for member in pack.members]
            owners = np.repeat(np.arange(len(at)), list(map(len, at)))
            pieces.append(Microbatch(pack, self._joined(at).long(), self._joined([owners]).long()))
        return pieces

    def _column(self, name: str) -> Tensor:
        return self._joined([getattr(sequence, name)[sequence.loss_mask > 0] for sequence in self._sequences])

    def _joined(self, parts: list[np.ndarray]) -> Tensor:
        return torch.tensor(np.concatenate(parts) if parts else [], device=self._device)


def _own(episodes: Sequence[Episode], chosen: list[int], packed: bool) -> list[int]:
    """This rank's part of the chosen episodes, with about as many distinct tokens as any other's."""
    costs = []
    for previous, i in zip([None, *chosen], chosen):
        shares_prompt = packed and previous is not None and episodes[previous].group == episodes[i].group
        costs.append(episodes[i].total_tokens - (episodes[i].prompt_tokens if shares_prompt else 0))
    rank = dist.get_rank() if world_size() > 1 else 0
    return [i for i, share in zip(chosen, balanced_shares(costs, world_size())) if share == rank]
