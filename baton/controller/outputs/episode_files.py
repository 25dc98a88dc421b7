"""The files in `episodes/`. Ray tasks on this node write them, so that the controller never holds the tokens."""

from __future__ import annotations

import asyncio
import json
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any

import pydantic_core
import ray

from baton.actors.worker import on_node
from baton.config.schema import EpisodesConfig
from baton.controller.cluster.ray_runtime import this_node
from baton.support.storage import replace_file
from baton.types import Batch, Row, StepResult, fetch

_MAX_PENDING_FILES = 2
_TOKENS_PER_TASK = 500_000  # most of a second's work, which is about what it costs to start one
_MAX_TASKS = 16


class EpisodeFiles:
    """Turning tokens into JSON is the slow part, so several tasks share that for a large batch. One more writes."""

    def __init__(self, config: EpisodesConfig, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._pending: deque[Any] = deque()  # the task that writes each file, oldest first

    async def write(self, batch: Batch, result: StepResult) -> None:
        """Returns at once, unless the earlier files have fallen behind."""
        if not self._config.every or batch.step % self._config.every:
            return
        await self.flush(_MAX_PENDING_FILES - 1)
        node = this_node()
        path = self._folder.absolute() / f"{batch.step:06d}.jsonl"
        if (tasks := _task_count(batch)) == 1:
            task = on_node(_write_whole, node).remote(path, batch, result, self._config.keep)
        else:
            parts = [on_node(_encode, node).remote(*part) for part in _parts(batch, result, tasks)]
            task = on_node(_write_parts, node).remote(path, parts, self._config.keep)
        self._pending.append(task)

    def pending(self) -> list[Any]:
        """What to await for every file so far to be whole. A failure is also raised by the next `flush`."""
        return list(self._pending)

    async def flush(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            await self._pending.popleft()

    async def rewind(self, step: int) -> None:
        """Removes the files of later steps."""
        await asyncio.gather(*self._pending, return_exceptions=True)
        self._pending.clear()
        for file in self._folder.iterdir():
            if file.suffix == ".partial" or (file.stem.isdecimal() and int(file.stem) > step):
                file.unlink()


def episode_lines(
    batch: Batch, rewards: Sequence[float | None], advantages: Sequence[float | None], more: Sequence[Row] = ()
) -> Iterator[bytes]:
    """`more` has further fields for each line. The transcripts are fetched a few hundred at a time."""
    parts = (batch.transcripts[start : start + 256] for start in range(0, len(batch.episodes), 256))
    transcripts = (transcript for part in parts for transcript in fetch(part))
    for episode, transcript, reward, advantage, fields in zip(
        batch.episodes, transcripts, rewards, advantages, more or repeat({})
    ):
        line = episode.as_json(transcript, reward=reward, advantage=advantage, **fields)
        # Nearly all the work is in the numbers, which pydantic writes faster. It would refuse half a surrogate pair.
        sequences = pydantic_core.to_json(line.pop("sequences"))
        yield b'%s, "sequences": %s}\n' % (json.dumps(line, default=str)[:-1].encode(), sequences)


def _task_count(batch: Batch) -> int:
    """They take at most a quarter of the node's cores, or two."""
    wanted = math.ceil(sum(episode.total_tokens for episode in batch.episodes) / _TOKENS_PER_TASK)
    return max(1, min(wanted, len(batch.episodes), _MAX_TASKS, max(2, (os.cpu_count() or 1) // 4)))


def _parts(batch: Batch, result: StepResult, count: int) -> Iterator[tuple[Batch, list[Any], list[Any]]]:
    for start, end in pairwise(len(batch.episodes) * number // count for number in range(count + 1)):
        part = Batch(batch.step, batch.episodes[start:end], batch.transcripts[start:end])
        yield part, result.rewards[start:end], result.advantages[start:end]


def _encode(batch: Batch, rewards: list[float | None], advantages: list[float | None]) -> bytes:
    return b"".join(episode_lines(batch, rewards, advantages))


def _write_whole(path: Path, batch: Batch, result: StepResult, keep: int | None) -> None:
    _write(path, episode_lines(batch, result.rewards, result.advantages), keep)


def _write_parts(path: Path, parts: list[Any], keep: int | None) -> None:
    _write(path, map(ray.get, parts), keep)


def _write(path: Path, data: Iterable[bytes], keep: int | None) -> None:
    replace_file(path, data)
    numbered = (file for file in path.parent.glob("*.jsonl") if file.stem.isdecimal())
    for old in sorted(numbered, key=lambda file: int(file.stem))[:-keep] if keep else []:
        old.unlink(missing_ok=True)
