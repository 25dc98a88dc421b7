"""The training loop. On-policy training is the case where `max_staleness` is 0."""

from __future__ import annotations

from typing import Any

from baton.controller.fleet.supervision import Fleet
from baton.controller.outputs.metrics import Stopwatch
from baton.controller.schedule.admission import Feed


async def train_steps(run: Any, fleet: Fleet, feed: Feed) -> None:
    """Trains from the fleet's version to the last step, or until the run is asked to stop."""
    while (step := fleet.version + 1) <= run.last_step:
        watch = Stopwatch()

        # The replicas hold version step - 1, which admits every block up to step + max_staleness.
        feed.admit(step, up_to=min(step + run.config.algorithm.max_staleness, run.last_step))

        with watch("wait_for_rollouts"):
            batch = await run.unless_stopped(feed.collect(step))
        with watch("train"):
            result = await run.unless_abandoned(fleet.train(batch), fleet)
        with watch("weight_sync"):
            await fleet.publish()

        await run.record(fleet, batch, result, watch)
        await run.evaluate_if_due(fleet)
        await run.save_if_due(fleet, feed)
