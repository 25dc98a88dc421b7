"""What `baton verify` has the workers do, and what it notes on the way."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from baton.controller.checkpoints.store import Checkpoints
from baton.controller.fleet.supervision import Fleet
from baton.controller.preflight.inputs import Checked
from baton.controller.run import Run
from baton.controller.session import Session
from baton.controller.step.episodes import EpisodeView
from baton.errors import BatonError
from baton.models.tokens import shared_length
from baton.types import TokenSequence

MOST_RECOMPUTED = 16  # episodes, since plain transformers takes them one at a time
_GROUP_SIZE = 4


@dataclass
class Observed:
    """One episode, and the log-probs of its trained tokens on each side."""

    group: int
    sequences: list[TokenSequence]
    trainer: np.ndarray
    advantages: np.ndarray | None = None  # by token, if it is one of those that the first step trains on

    @property
    def sampler(self) -> np.ndarray:
        return np.concatenate([sequence.logprobs[sequence.loss_mask > 0] for sequence in self.sequences])


@dataclass
class Observations:
    """Filled in from the top. If the workers fail part of the way, the rest stays empty."""

    samples: bool  # whether the episodes come from the sampler
    dtype: str  # what the trainers compute in
    before: list[Observed] = field(default_factory=list)  # under the starting weights
    leaks: np.ndarray | None = None  # how far each log-prob moved when other episodes were changed
    checkpoint: str | None = None  # the folder of the first step's
    after: list[Observed] = field(default_factory=list)  # new episodes, after the first step
    was_repacked: bool = False  # the second step ran out of memory, so later micro-batches are smaller
    reloading: np.ndarray | None = None  # how far each of their log-probs is from that under the reloaded checkpoint
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by side
    tokens_per_second: dict[str, float] = field(default_factory=dict)  # by side
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    @property
    def longest(self) -> int:
        return max(len(sequence.token_ids) for episode in self.after for sequence in episode.sequences)


class Trial:
    """Two steps. The first is the one that is proved. The second is timed, and then undone by reloading the first."""

    def __init__(self, run: Run, checked: Checked) -> None:
        self._run = run
        self._session = Session._driven_by_the_loop(run)
        self._checked = checked
        self._config = checked.config
        self._random = np.random.default_rng(self._config.seed)
        rows = self._rows = next(iter(checked.train_sets), None)
        samples = bool(self._config.rollout.replicas and rows and rows.has_prompts and not rows.has_replies)
        self.found = Observations(samples, run.calls.run_unless_stopped(Fleet.compute_dtype))

    def carry_out(self) -> None:
        found = self.found
        first = self._episodes()
        found.before = self._observe(first)
        chosen = spread(len(found.before), MOST_RECOMPUTED)
        for index in chosen:  # random for each token, so that a token in the wrong place changes the gradient
            found.before[index].advantages = self._random.normal(size=len(found.before[index].trainer))
        found.leaks = self._leaks(_flat(first), found.before)
        advantages = [found.before[index].advantages for index in chosen]
        self._session.train([_flat(first)[index] for index in chosen], advantages, loss="clipped")
        with self._timed("save"):
            self._session.save()
        found.checkpoint = checkpoint = Checkpoints(self._config).folder(1)

        second = self._episodes()
        found.after = self._observe(second)
        self._second_step(second)
        with self._timed("reload"):
            self._run.calls.run_unless_stopped(lambda fleet: fleet.trainers.load(checkpoint))
        reloaded = self._logprobs(_flat(second))
        found.reloading = np.concatenate([np.abs(new - old.trainer) for new, old in zip(reloaded, found.after)])

    def _episodes(self) -> list[list[EpisodeView]]:
        """Enough groups for every replica, every train rank and every task to have one."""
        count = max(2, self._config.rollout.replicas, self._config.train.replicas, len(self._checked.train_sets))
        if not self.found.samples:
            rows = self._rows
            sources = self._session.draw(2 * count) if rows and rows.has_replies else self._made_up(2 * count)
            return [[self._session.episode(source)] for source in sources]
        started = time.perf_counter()
        groups = self._session.sample(self._session.draw(count), _GROUP_SIZE)
        tokens = sum(episode.sampled_tokens for episode in _flat(groups))
        self.found.tokens_per_second["rollout"] = tokens / (time.perf_counter() - started)
        self._note_memory("rollout")
        usable = [[episode for episode in group if episode.sampled_tokens and not episode.dropped] for group in groups]
        if not any(usable):
            raise BatonError(f"No episode could be sampled.\n{groups[0][0].error or groups[0][0].dropped}")
        return [group for group in usable if group]

    def _made_up(self, count: int) -> list[list[dict[str, str]]]:
        """For a run that samples nothing and whose rows only its own step can read."""
        return [
            [
                {"role": "user", "content": f"Count to {last}."},
                {"role": "assistant", "content": " ".join(map(str, range(1, last + 1)))},
            ]
            for last in self._random.integers(5, 15, count).tolist()
        ]

    def _logprobs(self, episodes: Sequence[EpisodeView]) -> list[np.ndarray]:
        temperature = None if self.found.samples else self._config.rollout.temperature  # None is as they were sampled
        return self._session.logprobs(episodes, temperature=temperature)

    def _observe(self, groups: list[list[EpisodeView]]) -> list[Observed]:
        numbers = [number for number, group in enumerate(groups) for _ in group]
        episodes = _flat(groups)
        return [
            Observed(number, episode._transcript.sequences, logprobs)
            for number, episode, logprobs in zip(numbers, episodes, self._logprobs(episodes))
        ]

    def _leaks(self, episodes: list[EpisodeView], observed: list[Observed]) -> np.ndarray:
        """Changes every second episode and watches the rest, and then the other way round."""
        vocabulary = len(self._checked.chat.tokenizer)
        moves = []
        for parity in (0, 1):
            mixed = [_changed(e, episodes, vocabulary) if i % 2 == parity else e for i, e in enumerate(episodes)]
            watched = list(zip(self._logprobs(mixed), observed))[1 - parity :: 2]
            moves += [np.abs(logprobs - episode.trainer) for logprobs, episode in watched]
        return np.concatenate(moves)

    def _second_step(self, groups: list[list[EpisodeView]]) -> None:
        episodes = _flat(groups)
        if self._config.algorithm.resolved().advantage == "gae" and any(e.reward is not None for e in episodes):
            metrics = self._session.train(groups)  # so that the value model's memory counts too
        else:
            metrics = self._session.train(episodes, self._random.normal(size=len(episodes)), loss="clipped")
        self.found.was_repacked = "memory/retries" in metrics
        self._note_memory("train")
        self.found.tokens_per_second["train"] = metrics["tokens/packed"] / metrics["time/learner"]
        if self.found.samples:
            self.found.seconds["sync"] = metrics["time/weight_sync"]

    def _note_memory(self, side: str) -> None:
        peaks = self._run.calls.run_unless_stopped(Fleet.peak_memory)
        self.found.peak_bytes[side] = max((size for name, size in peaks.items() if name.startswith(side)), default=0)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.found.seconds[phase] = time.perf_counter() - started


def spread(length: int, most: int) -> list[int]:
    """At most `most` indices, evenly spaced."""
    count = min(length, most)
    return [i * length // count for i in range(count)]


def _flat(groups: list[list[EpisodeView]]) -> list[EpisodeView]:
    return [episode for group in groups for episode in group]


def _changed(episode: EpisodeView, everyone: list[EpisodeView], vocabulary: int) -> EpisodeView:
    """A copy with other tokens after the first that it shares with no other episode.

    The prefix trees keep their shape, so the same kernels run, and any other episode should give the very same numbers.
    """
    others = [s.token_ids for other in everyone if other is not episode for s in other._transcript.sequences]
    changed = copy.deepcopy(episode)
    for sequence in changed._transcript.sequences:
        ids = sequence.token_ids
        kept = 1 + max((shared_length(ids, other) for other in others), default=0)
        sequence.token_ids = np.concatenate([ids[:kept], (ids[kept:] + 1) % vocabulary])
    return changed
