"""The numbers that describe a step or an evaluation."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress

import numpy as np

from baton.algorithms.advantages import scored_groups
from baton.config.schema import EvalConfig
from baton.types import FINISH_REASONS, Batch, Episode, Metrics, StepResult


class Stopwatch:
    """Times a step, and adds up the time spent in each of its phases."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._phases = {"wait_for_rollouts": 0.0, "train": 0.0, "weight_sync": 0.0}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phases[phase] += time.perf_counter() - start

    def metrics(self) -> Metrics:
        phases = {f"time/{phase}": seconds for phase, seconds in self._phases.items()}
        return {"time/step": time.perf_counter() - self._start, **phases}


def step_metrics(
    batch: Batch, result: StepResult, times: Metrics, rollout_idle: float, can_score: bool, tasks: Iterable[str] = ()
) -> Metrics:
    """A step with no rewards has no reward metrics, and one that sampled nothing has none about sampling."""
    episodes = batch.episodes
    rewards = np.array(result.rewards, dtype=float)
    sampled = [episode for episode in episodes if not episode.is_given]
    ages = [batch.step - 1 - e.oldest_version for e in sampled if e.oldest_version is not None] or [0]
    return {
        "step": batch.step,
        **_episode_metrics(episodes, rewards, can_score),
        **({"time/rollout_idle": min(rollout_idle, times["time/step"])} if sampled else {}),
        **result.metrics,
        "staleness/max": max(ages),
        "staleness/mean": _mean(ages),
        **times,
        "time/train_idle": times["time/step"] - times["time/train"] - times["time/weight_sync"],
        "tokens/per_second": sum(episode.sampled_tokens for episode in episodes) / times["time/step"],
        **_metrics_by_task(episodes, rewards, can_score, tasks),
    }


def _metrics_by_task(
    episodes: Sequence[Episode], rewards: np.ndarray, can_score: bool, tasks: Iterable[str]
) -> Metrics:
    """A task that has no episode in the step has only its share. Without those zeros, a rare task would look common."""
    metrics: Metrics = {f"tasks/{task}/groups/share": 0.0 for task in tasks}
    for task in sorted({episode.task for episode in episodes if episode.task is not None}):
        is_member = [episode.task == task for episode in episodes]
        members = list(compress(episodes, is_member))
        found = _episode_metrics(members, rewards[is_member], can_score)
        found["groups/share"] = len({e.group for e in members}) / len({e.group for e in episodes})
        metrics |= {f"tasks/{task}/{name}": value for name, value in found.items()}
    return metrics


def _episode_metrics(episodes: Sequence[Episode], rewards: np.ndarray, can_score: bool) -> Metrics:
    is_sampled = np.array([not episode.is_given for episode in episodes])
    has_reward = (is_sampled & can_score) | ~np.isnan(rewards)
    metrics: Metrics = {}
    if has_reward.any():
        metrics |= _reward_metrics(episodes, rewards[has_reward])
        flat = [np.ptp(rewards[members]) == 0 for members in scored_groups(rewards, [e.group for e in episodes])]
        metrics["groups/flat"] = _mean(flat) if flat else 1.0
        metrics["groups/scored"] = len({episode.group for episode in compress(episodes, ~np.isnan(rewards))})
    if is_sampled.any():
        metrics |= _sampling_metrics(list(compress(episodes, is_sampled)))
    return metrics | {"episodes/count": len(episodes)}


def eval_metrics(
    episodes: Sequence[Episode], rewards: np.ndarray, by_task: Mapping[str | None, EvalConfig], can_score: bool = True
) -> Metrics:
    """The names have no prefix. The standard error is over rows, since the samples of one row are not independent."""
    found = {"episodes/count": len(episodes), **_sampling_metrics(episodes)}
    if not can_score:
        return found
    groups = scored_groups(rewards, [episode.group for episode in episodes])
    rows = [rewards[members].mean() for members in groups]
    metrics = _reward_metrics(episodes, rewards) | {"reward/stderr": _standard_error(rows)}
    generations = {by_task[episode.task].generations for episode in episodes}
    if len(generations) > 1:  # a row must not count for more because it has more samples
        metrics["reward/mean"] = _mean(rows)
    passed = np.array([by_task[episode.task].passes(reward) for episode, reward in zip(episodes, rewards)])
    return metrics | found | _passes(groups, passed, min(generations))


def per_token_mean(name: str, sums: np.ndarray, lengths: Sequence[int], rows: Sequence[int]) -> Metrics:
    """The mean over all tokens, from each episode's sum. The standard error is that of a ratio, over rows."""
    totals = np.bincount(rows, sums)
    tokens = np.bincount(rows, lengths)
    if not tokens.any():
        return {name: math.nan, f"{name}/stderr": math.nan}
    mean = float(totals.sum() / tokens.sum())
    residuals = (totals - mean * tokens) / tokens.mean()
    return {name: mean, f"{name}/stderr": _standard_error(residuals.tolist())}


def _passes(groups: list[list[int]], passed: np.ndarray, generations: int) -> Metrics:
    """pass@k for the powers of two below `generations`, and for that. A row counts if it has k scored episodes."""
    counts = [(len(members), int(passed[members].sum())) for members in groups]
    metrics: Metrics = {}
    for k in [*(2**power for power in range((generations - 1).bit_length())), generations]:
        rows = [_pass_at(k, samples, passes) for samples, passes in counts if samples >= k]
        metrics |= {f"pass_at_{k}/mean": _mean(rows), f"pass_at_{k}/stderr": _standard_error(rows)}
    return metrics


def _pass_at(k: int, samples: int, passes: int) -> float:
    """The share of the ways to choose k of the samples that include a pass, which is an unbiased estimate."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def _reward_metrics(episodes: Sequence[Episode], rewards: np.ndarray) -> Metrics:
    scored = rewards[~np.isnan(rewards)]
    metrics = {"reward/mean": _mean(scored.tolist()), "reward/std": float(scored.std()) if len(scored) else math.nan}
    for name in dict.fromkeys(name for episode in episodes for name in episode.scores):
        metrics[f"scores/{name}"] = _mean([s for e in episodes if (s := e.scores.get(name)) is not None])
    for name in dict.fromkeys(name for episode in episodes for name in episode.extras):
        if numbers := [value for e in episodes if isinstance(value := e.extras.get(name), int | float)]:
            metrics[f"extras/{name}"] = _mean(numbers)
    return metrics | {"episodes/unscored": len(rewards) - len(scored)}


def _sampling_metrics(episodes: Sequence[Episode]) -> Metrics:
    endings = Counter(episode.ending for episode in episodes)
    sampled = sum(episode.sampled_tokens for episode in episodes)
    turns = sum(episode.turns for episode in episodes)
    return {
        "episodes/errors": sum(episode.error is not None for episode in episodes),
        **{f"endings/{ending}": endings[ending] / len(episodes) for ending in FINISH_REASONS},
        "turns/mean": turns / len(episodes),
        "tokens/sampled": sampled,
        "tokens/masked": sum(episode.masked_tokens for episode in episodes),
        "tokens/per_turn": sampled / max(turns, 1),
        "tools/calls": sum(episode.tool_calls for episode in episodes),
        "tools/errors": sum(episode.tool_errors for episode in episodes),
    }


def _standard_error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values) if values else math.nan
