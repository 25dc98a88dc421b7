"""The training loop. On-policy training is the case where `max_staleness` is 0."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from baton.controller.metrics import Stopwatch

if TYPE_CHECKING:
    from baton.controller.draws import PromptSource
    from baton.controller.fleet import Fleet
    from baton.controller.run import Run
    from baton.types import Batch


async def train_steps(run: Run, fleet: Fleet, prompts: PromptSource) -> None:
    """Trains from the fleet's version to the last step, or until the run is asked to stop."""
    last, staleness = run.config.train.steps, run.config.algorithm.max_staleness
    blocks: dict[int, asyncio.Future[Batch]] = {}
    for step in range(fleet.version + 1, last + 1):
        watch = Stopwatch()

        # The replicas hold version step - 1, which admits every block up to step + staleness.
        for ahead in range(step + len(blocks), min(step + staleness, last) + 1):
            blocks[ahead] = fleet.dispatcher.submit(prompts.block(ahead), min_version=ahead - 1 - staleness)

        with watch("wait_for_rollouts"):
            batch = await run.unless_stopped(blocks.pop(step))
        with watch("train"):
            result = await run.unless_abandoned(fleet.train(batch), fleet)
        with watch("weight_sync"):
            await fleet.publish()

        await run.record(fleet, batch, result, watch)
        await run.evaluate_if_due(fleet)
        await run.save_if_due(fleet, prompts)
