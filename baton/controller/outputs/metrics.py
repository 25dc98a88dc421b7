"""The numbers that describe a step or an evaluation."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from baton.algorithms.advantages import scored_groups
from baton.config.schema import EvalConfig
from baton.types import FINISH_REASONS, Batch, Episode, Metrics, StepResult

_ROUNDING = 1e-9  # weights of 0.7, 0.2 and 0.1 add up to just under 1


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._phases: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phases[f"time/{phase}"] = time.perf_counter() - start

    def metrics(self) -> Metrics:
        return {"time/step": time.perf_counter() - self._start, **self._phases}


def step_metrics(batch: Batch, result: StepResult, times: Metrics, rollout_idle: float) -> Metrics:
    episodes = batch.episodes
    ages = [batch.step - 1 - e.oldest_version for e in episodes if e.oldest_version is not None] or [0]
    return {
        "step": batch.step,
        **_episode_metrics(episodes, np.array(result.rewards, dtype=float)),
        **result.metrics,
        "staleness/max": max(ages),
        "staleness/mean": _mean(ages),
        **times,
        "time/rollout_idle": min(rollout_idle, times["time/step"]),
        "time/train_idle": times["time/step"] - times["time/train"] - times["time/weight_sync"],
        "tokens/per_second": sum(episode.sampled_tokens for episode in episodes) / times["time/step"],
    }


def eval_metrics(batch: Batch, rewards: np.ndarray, config: EvalConfig) -> Metrics:
    """The standard error is over rows, since the samples of one row are not independent."""
    rows = [rewards[members].mean() for members in scored_groups(rewards, [e.group for e in batch.episodes])]
    found = _episode_metrics(batch.episodes, rewards) | {"reward/stderr": _standard_error(rows)}
    return (
        {"step": batch.step}
        | {f"eval/{name}": value for name, value in found.items()}
        | _passes(batch, rewards, config)
    )


def _passes(batch: Batch, rewards: np.ndarray, config: EvalConfig) -> Metrics:
    """pass@k for the powers of two below `generations`, and for that. A row counts if it has k scored episodes."""
    passed = rewards >= config.pass_reward - _ROUNDING
    groups = scored_groups(rewards, [episode.group for episode in batch.episodes])
    counts = [(len(members), int(passed[members].sum())) for members in groups]
    metrics: Metrics = {}
    for k in [*(2**power for power in range((config.generations - 1).bit_length())), config.generations]:
        rows = [_pass_at(k, samples, passes) for samples, passes in counts if samples >= k]
        metrics |= {f"eval/pass_at_{k}/mean": _mean(rows), f"eval/pass_at_{k}/stderr": _standard_error(rows)}
    return metrics


def _pass_at(k: int, samples: int, passes: int) -> float:
    """The share of the ways to choose k of the samples that include a pass, which is an unbiased estimate."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def _episode_metrics(episodes: Sequence[Episode], rewards: np.ndarray) -> Metrics:
    scored, endings = rewards[~np.isnan(rewards)], Counter(episode.ending for episode in episodes)
    sampled, turns = sum(e.sampled_tokens for e in episodes), sum(e.turns for e in episodes)
    metrics = {"reward/mean": _mean(scored.tolist()), "reward/std": float(scored.std()) if len(scored) else math.nan}
    for name in dict.fromkeys(name for episode in episodes for name in episode.scores):
        metrics[f"scores/{name}"] = _mean([s for e in episodes if (s := e.scores.get(name)) is not None])
    for name in dict.fromkeys(name for episode in episodes for name in episode.extras):
        if numbers := [value for e in episodes if isinstance(value := e.extras.get(name), int | float)]:
            metrics[f"extras/{name}"] = _mean(numbers)
    return metrics | {
        "episodes/count": len(episodes),
        "episodes/unscored": len(rewards) - len(scored),
        "episodes/errors": sum(episode.error is not None for episode in episodes),
        **{f"endings/{ending}": endings[ending] / len(episodes) for ending in FINISH_REASONS},
        "turns/mean": turns / len(episodes),
        "tokens/sampled": sampled,
        "tokens/per_turn": sampled / max(turns, 1),
        "tools/calls": sum(episode.tool_calls for episode in episodes),
        "tools/errors": sum(episode.tool_errors for episode in episodes),
    }


def _standard_error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values) if values else math.nan
