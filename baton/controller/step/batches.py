"""From the arguments of `train` and `logprobs` to what the trainers are sent. Wrong shapes are refused here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import ray

from baton.controller.step.episodes import EpisodeView
from baton.errors import StepRefused
from baton.types import UNUSED, Batch, Episode, Stored

T = TypeVar("T")


class Given:
    """Episodes as a step gave them: as groups, or as a flat list."""

    def __init__(self, episodes: Any, owner: str) -> None:
        items = _as_list(episodes)
        is_flat = all(isinstance(item, EpisodeView) for item in items)
        groups = [items] if is_flat else [_as_list(item) for item in items]
        self.sizes = None if is_flat else [len(group) for group in groups]
        self.episodes: list[EpisodeView] = [episode for group in groups for episode in group]
        for episode in self.episodes:
            if not isinstance(episode, EpisodeView):
                raise _not_episodes(episode)
            if episode._bundle.owner != owner:
                raise StepRefused("An episode is from another session. Make it again with episode(old.messages).")

    def groups(self) -> list[list[int]]:
        """Places in `episodes`. In a flat list, those that were sampled as one group are still one."""
        if self.sizes is not None:
            return [group for group in self.shaped(range(len(self.episodes))) if group]
        by_origin: dict[int, list[int]] = {}
        for place, episode in enumerate(self.episodes):
            by_origin.setdefault(episode._origin, []).append(place)
        return list(by_origin.values())

    def shaped(self, values: Iterable[Any]) -> list[Any]:
        """One value for each episode, nested as the episodes were."""
        values = iter(values)
        return list(values) if self.sizes is None else [list(islice(values, size)) for size in self.sizes]

    def column(self, name: str, values: Any) -> list[Any]:
        """A number or an array for each episode, from a flat list or from one that is nested as the episodes are."""
        if hasattr(values, "__next__"):
            values = list(values)
        if _length(values) is None:
            raise StepRefused(f"`{name}` must have an entry for each episode, but it is {_described(values)}.")
        if self.sizes is not None and [_length(group) for group in values] == self.sizes:
            values = [value for group in values for value in group]
        if len(values) != len(self.episodes):
            nesting = "" if self.sizes is None else f", flat or in groups of {self.sizes!r:.80}"
            raise StepRefused(
                f"`{name}` has {len(values)} entries, but there are {len(self.episodes)} episodes{nesting}."
            )
        entries = enumerate(zip(values, self.episodes))
        return [None if e.dropped else _entry(f"`{name}` of episode {i}", value, e) for i, (value, e) in entries]


@dataclass
class Arranged:
    """A batch in group order, and where each of its episodes came from."""

    batch: Batch
    views: list[EpisodeView]
    places: list[int | None]  # in the given episodes; None for an unused one

    def in_batch_order(self, values: Sequence[T]) -> list[T | None]:
        return [None if place is None else values[place] for place in self.places]


def for_training(step: int, given: Given, sampled: Sequence[EpisodeView]) -> Arranged:
    """Episodes that the step `sampled` and did not pass on go along as dropped, so that they are recorded."""
    members: list[list[tuple[EpisodeView, int | None]]] = [
        [(given.episodes[place], place) for place in group] for group in given.groups()
    ]
    homes = {view._origin: group for group in members for view, _ in group}
    passed = {(view._origin, view._record.index) for view in given.episodes}  # a copy stands for its original
    for view in sampled:
        if (view._origin, view._record.index) not in passed:
            if view._origin not in homes:
                members.append(homes.setdefault(view._origin, []))
            homes[view._origin].append((view, None))

    records: list[Episode] = []
    for number, group in enumerate(members):
        keeps_indices = len({view._record.index for view, _ in group}) == len(group)
        if keeps_indices:
            group.sort(key=lambda member: member[0]._record.index)
        for index, (view, place) in enumerate(group):
            record = Episode(**vars(view._record))
            record.step = step
            record.group = number
            record.index = record.index if keeps_indices else index
            record.dropped = record.dropped or (UNUSED if place is None else None)
            records.append(record)
    views = [view for group in members for view, _ in group]
    places = [place for group in members for _, place in group]
    return Arranged(Batch(step, records, _stored(views)), views, places)


def for_scoring(step: int, views: Sequence[EpisodeView]) -> Batch:
    """The episodes in the order given, none of them dropped."""
    records = [replace(view._record, group=0, index=index, dropped=None) for index, view in enumerate(views)]
    return Batch(step, records, _stored(views))


def _stored(views: Sequence[EpisodeView]) -> list[Stored]:
    """Transcripts that were made in this process go to the object store as one bundle."""
    local = [view._transcript for view in views if view._bundle.reference is None]
    bundle = ray.put(local) if local else None
    places = iter(range(len(local)))
    return [
        Stored(bundle, next(places)) if view._bundle.reference is None else Stored(view._bundle.reference, view._place)
        for view in views
    ]


def _entry(what: str, value: Any, episode: EpisodeView) -> float | np.ndarray:
    try:
        array = np.asarray(value)
        is_numeric = array.dtype.kind in "biuf"
    except (ValueError, TypeError, RuntimeError):
        is_numeric = False
    if not is_numeric:
        raise StepRefused(f"{what} must be a number or an array of numbers, but it is {_described(value)}.")
    if array.shape not in ((), (episode.sampled_tokens,)):
        raise StepRefused(
            f"{what} has shape {array.shape}. It must be a number, or have an entry for each of the episode's "
            f"{episode.sampled_tokens} trained tokens."
        )
    if not np.isfinite(array).all():
        raise StepRefused(f"{what} is not finite. To leave the episode out, set its `dropped` to a reason.")
    return array.astype(np.float64) if array.shape else float(array)


def _as_list(items: Any) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str | Mapping):
        raise _not_episodes(items)
    return list(items)


def _length(value: Any) -> int | None:
    is_sequence = isinstance(value, Sized) and not isinstance(value, str | Mapping) and getattr(value, "ndim", 1) > 0
    return len(value) if is_sequence else None


def _not_episodes(found: Any) -> StepRefused:
    return StepRefused(
        f"Expected a list of episodes or a list of groups, and found {_described(found)}. Episodes come from "
        "sample(rows), submit(rows).result() and episode(messages)."
    )


def _described(value: Any) -> str:
    return "a single episode" if isinstance(value, EpisodeView) else f"{type(value).__name__} {value!r:.60}"
