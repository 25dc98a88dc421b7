"""Measuring the policy on `data.eval`: by its rewards, its loss on given replies, or its KL to the teacher."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import ray

from baton.algorithms.advantages import weighted_rewards
from baton.controller.data import conversations
from baton.controller.data.draws import CheckedRows, eval_block
from baton.controller.fleet.supervision import Fleet
from baton.controller.fleet.trainers import Model
from baton.controller.fleet_calls import FleetCalls
from baton.controller.outputs.metrics import eval_metrics, per_token_mean
from baton.controller.preflight.inputs import Checked
from baton.rewards.calling import reward_weights
from baton.types import Batch, Metrics, Stored

_ROWS_AT_ONCE = 1024


def evaluate(checked: Checked, calls: FleetCalls) -> tuple[Metrics, Batch | None]:
    """Returns the figures, and the episodes if any were sampled."""
    config, data = checked.config, checked.eval
    assert data is not None
    step = calls.fleet.trainers.version
    metrics: Metrics = {"step": step}
    if data.has_replies:
        metrics |= _loss(checked, data, calls)
    if not data.has_prompts:
        return metrics, None

    async def sample(fleet: Fleet) -> Batch:
        await fleet.prepare_to_sample()
        return await fleet.dispatcher.submit(eval_block(config, data, step), step)

    batch = calls.run_unless_stopped(sample)
    rewards = weighted_rewards(batch.episodes, reward_weights(config.rewards))
    metrics |= eval_metrics(batch, rewards, config.eval, checked.can_score)
    if config.teacher.name:
        policy = _logprob_sums(calls, batch, "policy", config.rollout.temperature)
        teacher = _logprob_sums(calls, batch, "teacher", config.rollout.temperature)
        lengths = [episode.sampled_tokens for episode in batch.episodes]
        metrics |= per_token_mean("eval/teacher_kl", policy - teacher, lengths, [e.group for e in batch.episodes])
    return metrics, batch


def _loss(checked: Checked, data: CheckedRows, calls: FleetCalls) -> Metrics:
    """The cross-entropy per token of the rows' replies."""
    sums, lengths = [], []
    for start in range(0, len(data.usable), _ROWS_AT_ONCE):
        numbers = data.usable[start : start + _ROWS_AT_ONCE].tolist()
        made = [
            conversations.given_episode(checked.chat, conversations.of_row(row, checked.config.data), 0, number)
            for number, row in zip(numbers, data.rows.take(numbers))
        ]
        bundle = ray.put([transcript for _, transcript in made])
        episodes = [replace(episode, group=group) for group, (episode, _) in enumerate(made)]
        batch = Batch(0, episodes, [Stored(bundle, place) for place in range(len(made))])
        sums.append(-_logprob_sums(calls, batch, "policy", 1.0))
        lengths += [episode.sampled_tokens for episode in episodes]
    return per_token_mean("eval/loss", np.concatenate(sums), lengths, range(len(lengths)))


def _logprob_sums(calls: FleetCalls, batch: Batch, model: Model, temperature: float) -> np.ndarray:
    logprobs = calls.run_model(lambda fleet: fleet.trainers.logprobs(batch, model, temperature))
    return np.array([episode.sum(dtype=np.float64) for episode in logprobs])
