"""Trying each task's rewards before a run."""

from __future__ import annotations

import asyncio
import operator

import numpy as np

from baton.actors.rollout.episodes.runner import as_messages, with_prompt_text
from baton.config.schema import Config
from baton.config.tasks import in_task
from baton.controller.preflight.inputs import Checked
from baton.controller.signals import unless_stopped
from baton.errors import ConfigError
from baton.rewards.pool import RewardPool
from baton.types import Episode, GroupRequest, TokenSequence, Transcript

_SAMPLE_REPLIES = ("42", "The answer is 7.")


async def try_rewards(checked: Checked, stop: asyncio.Event) -> None:
    """Calls each reward on made-up replies, in real workers. One that fails on all of them is a problem.

    Reward models and rewards that take `environments` are left out, since nothing that they need is running.
    """
    problems = []
    for task, view in checked.config.by_task().items():
        if view.rewards and (block := checked.first_requests(task, view.train.prompts_per_step)):
            problems += [in_task(task, problem) for problem in await _failures(view, block, checked, stop)]
    if problems:
        raise ConfigError(*problems)


async def _failures(config: Config, block: list[GroupRequest], checked: Checked, stop: asyncio.Event) -> list[str]:
    pool = RewardPool(config.rewards, len(config.rewards), config.rollout.reward_memory_gb, config.train.steps)
    block = [with_prompt_text(request, checked.chat) for request in block]
    failing: dict[str, str] | None = None
    try:
        for reply, request in zip(_SAMPLE_REPLIES, (block[0], block[-1])):
            ids = np.array(checked.chat.encode(reply), np.int32)
            messages = [
                *as_messages(request.prompt, config.data.system_prompt),
                {"role": "assistant", "content": reply},
            ]
            transcript = Transcript(reply, messages, [TokenSequence(ids, ids * 0 + 1, ids * 0.0, ids * 0)])
            played = [(Episode(0, request.row, 0, i), transcript) for i in range(len(request.indices))]
            scoring = asyncio.gather(pool.score(request, played[:1]), pool.score(request, played, as_group=True))
            errors = operator.or_(*await unless_stopped(stop, scoring))
            failing = {name: error for name, error in errors.items() if failing is None or name in failing}
            if not failing:
                break
    finally:
        pool.close()
        await pool.reaped()
    return [f"rewards: on a sample reply to row {request.row}: {error}" for error in (failing or {}).values()]
