"""Measuring the policy on held-out rows: by its rewards, its loss on given replies, or its KL to the teacher.

Each figure is given for all the rows together as `eval/...`, and again for each task and each named set.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import ray

from baton.config.schema import Config
from baton.controller.data import conversations
from baton.controller.data.prompts import with_task
from baton.controller.data.sets import CheckedRows, eval_block
from baton.controller.fleet.supervision import Fleet
from baton.controller.fleet.trainers import Model
from baton.controller.fleet_calls import FleetCalls
from baton.controller.outputs.metrics import eval_metrics, per_token_mean
from baton.controller.preflight.inputs import Checked
from baton.rewards.weighting import RewardWeights
from baton.types import Batch, Metrics, Stored

_ROWS_AT_ONCE = 1024


def evaluate(checked: Checked, calls: FleetCalls) -> tuple[Metrics, Batch | None]:
    """Returns the figures, and the episodes if any were sampled."""
    config = checked.config
    step = calls.fleet.trainers.version
    metrics: Metrics = {"step": step}
    if with_replies := [rows for rows in checked.eval_sets if rows.has_replies]:
        sums, lengths = np.concatenate([_loss_by_row(checked, rows, calls) for rows in with_replies], axis=1)
        metrics |= _per_token_means("loss", with_replies, sums, lengths, np.arange(len(sums)))
    sets = [rows for rows in checked.eval_sets if rows.has_prompts]
    if not sets:
        return metrics, None

    async def sample(fleet: Fleet) -> Batch:
        await fleet.prepare_to_sample()
        return await fleet.dispatcher.submit(eval_block(config, sets, step), step)

    batch = calls.run_unless_stopped(sample)
    metrics |= held_out_metrics(config, sets, batch, RewardWeights(config).rewards(batch.episodes))
    if config.teacher.name:
        policy = _logprob_sums(calls, batch, "policy", config.rollout.temperature)
        teacher = _logprob_sums(calls, batch, "teacher", config.rollout.temperature)
        lengths = np.array([episode.sampled_tokens for episode in batch.episodes])
        groups = np.array([episode.group for episode in batch.episodes])
        metrics |= _per_token_means("teacher_kl", sets, policy - teacher, lengths, groups)
    return metrics, batch


def held_out_metrics(config: Config, sets: Sequence[CheckedRows], batch: Batch, rewards: np.ndarray) -> Metrics:
    """For the episodes of `eval_block`."""
    groups = np.array([episode.group for episode in batch.episodes])
    settings = {name: view.eval for name, view in config.by_task().items()}
    metrics: Metrics = {}
    for prefix, members, is_member in _scopes(sets, groups):
        episodes = list(compress(batch.episodes, is_member))
        can_score = any(rows.can_score for rows in members)
        found = eval_metrics(episodes, rewards[is_member], settings, can_score)
        metrics |= {prefix + name: value for name, value in found.items()}
    return metrics


def _scopes(sets: Sequence[CheckedRows], groups: np.ndarray) -> Iterator[tuple[str, list[CheckedRows], np.ndarray]]:
    """Each prefix of the metrics' names, with the sets that it covers and a mask of their entries in `groups`.

    The rows of all the sets are numbered one after another, and `groups` has such a number for each entry.
    """
    indices = defaultdict(list)
    for index, rows in enumerate(sets):
        names = ["eval", *filter(None, (rows.task, rows.name))]
        for depth in range(len(names)):
            indices["/".join(names[: depth + 1]) + "/"].append(index)
    owners = np.repeat(np.arange(len(sets)), [len(rows.usable) for rows in sets])[groups]
    for prefix, covered in indices.items():
        yield prefix, [sets[index] for index in covered], np.isin(owners, covered)


def _per_token_means(
    name: str, sets: Sequence[CheckedRows], sums: np.ndarray, lengths: np.ndarray, groups: np.ndarray
) -> Metrics:
    metrics: Metrics = {}
    for prefix, _, is_member in _scopes(sets, groups):
        _, rows = np.unique(groups[is_member], return_inverse=True)
        metrics |= per_token_mean(prefix + name, sums[is_member], lengths[is_member].tolist(), rows.tolist())
    return metrics


def _loss_by_row(checked: Checked, data: CheckedRows, calls: FleetCalls) -> np.ndarray:
    """[2, rows]: the summed cross-entropy of each row's replies, and how many tokens they have."""
    config = data.view(checked.config).data
    sums, lengths = [], []
    for start in range(0, len(data.usable), _ROWS_AT_ONCE):
        numbers = data.usable[start : start + _ROWS_AT_ONCE].tolist()
        made = [
            conversations.given_episode(
                checked.chat, conversations.of_row(with_task(row, data.task), config), 0, number
            )
            for number, row in zip(numbers, data.rows.take(numbers))
        ]
        bundle = ray.put([transcript for _, transcript in made])
        episodes = [replace(episode, group=group) for group, (episode, _) in enumerate(made)]
        batch = Batch(0, episodes, [Stored(bundle, place) for place in range(len(made))])
        sums.append(-_logprob_sums(calls, batch, "policy", 1.0))
        lengths += [episode.sampled_tokens for episode in episodes]
    return np.stack([np.concatenate(sums), lengths])


def _logprob_sums(calls: FleetCalls, batch: Batch, model: Model, temperature: float) -> np.ndarray:
    logprobs = calls.run_model(lambda fleet: fleet.trainers.logprobs(batch, model, temperature))
    return np.array([episode.sum(dtype=np.float64) for episode in logprobs])
