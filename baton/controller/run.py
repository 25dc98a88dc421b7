"""One run from start to finish: resuming, recording, evaluating, saving, and starting over when a trainer is lost."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ray.exceptions import ObjectLostError

from baton.algorithms.advantages import weighted_rewards
from baton.config.schema import Config
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.placement import Placement
from baton.controller.data.draws import PromptSource, eval_block
from baton.controller.export import export_model
from baton.controller.fleet.supervision import Fleet
from baton.controller.loop import train_steps
from baton.controller.outputs.metrics import Stopwatch, eval_metrics, step_metrics
from baton.controller.outputs.recorder import Recorder
from baton.controller.preflight.inputs import Checked
from baton.controller.saving import Saver
from baton.controller.schedule.admission import Feed
from baton.controller.schedule.dispatch import WorkerLost
from baton.controller.signals import Stopped, first_of, unless_stopped
from baton.errors import BatonError, ConfigError
from baton.rewards.calling import reward_weights
from baton.types import Batch, Metrics, StepResult

T = TypeVar("T")
_STOP_SECONDS = 5


class Run:
    def __init__(self, config: Config, checked: Checked, recorder: Recorder, stop: asyncio.Event) -> None:
        self.config, self._checked, self._recorder, self._stop = config, checked, recorder, stop
        self._saver = Saver(config, checked.identity, recorder)
        self.last_step = config.train.steps  # unless algorithm.kl_stop brings it forward
        self._idle = 0.0  # the dispatcher's count when the last step ended

    async def to_the_end(self, place: Callable[[], Placement]) -> None:
        recorder, placement = self._recorder, place()
        while True:
            recorder.show_placement(placement)
            fleet = Fleet(self.config, placement, self._replica_lost, recorder.folder.publish_endpoints)
            try:
                return await first_of(self._drive(fleet), fleet.supervise(), self._hurry_on_stop(fleet))
            except (WorkerLost, ObjectLostError) as error:
                loss = error if isinstance(error, WorkerLost) else WorkerLost("A node", "with episodes was lost.")
                loss = await self.unless_stopped(fleet.root_cause(loss))
                if self.config.checkpoint.every is None and fleet.version:
                    raise BatonError(f"{loss}\nNothing was saved to go back to: checkpoint.every is null.") from None
                recorder.health.worker_lost(loss, "Going back to the last checkpoint")
            finally:
                await fleet.close()
                recorder.folder.publish_endpoints(None)
            await self.unless_stopped(ray_runtime.settle())
            try:
                placement = place()
            except ConfigError as error:
                raise BatonError(f"The nodes that are left have no room for the run. {error}") from None

    async def unless_stopped(self, work: Awaitable[T]) -> T:
        return await unless_stopped(self._stop, work)

    async def unless_abandoned(self, training: Awaitable[StepResult | None], fleet: Fleet) -> StepResult:
        """A stop ends the step between two of its passes, or else lets it finish."""
        task = asyncio.ensure_future(training)
        try:
            try:
                await self.unless_stopped(asyncio.shield(task))
            except Stopped:
                await fleet.abandon_step()
            if (result := await task) is None:
                raise Stopped
            return result
        finally:
            task.cancel()

    async def record(self, fleet: Fleet, batch: Batch, result: StepResult, watch: Stopwatch) -> None:
        usage = await fleet.usage()
        idle, self._idle = fleet.dispatcher.idle_seconds() - self._idle, fleet.dispatcher.idle_seconds()
        await self._recorder.step(batch, result, step_metrics(batch, result, watch.metrics(), idle) | usage)
        await self._saver.note_gradient(batch.step, result.metrics["grad_norm"])
        await fleet.replace_blocked()
        self._finish_if_far(batch.step, result.metrics)

    async def evaluate_if_due(self, fleet: Fleet) -> None:
        step, every, data = fleet.version, self.config.eval.every, self._checked.eval
        due = step in (0, self.last_step) or (every and step % every == 0)
        if data and due and not self._recorder.has_evaluated(step):
            batch = await self.unless_stopped(fleet.dispatcher.submit(eval_block(self.config, data, step), step))
            rewards = weighted_rewards(batch.episodes, reward_weights(self.config.rewards))
            await self._recorder.evaluation(batch, eval_metrics(batch, rewards, self.config.eval))
            await fleet.usage()  # so that the next step counts only its own work
            self._idle = fleet.dispatcher.idle_seconds()

    async def save_if_due(self, fleet: Fleet, feed: Feed, stopping: bool = False) -> None:
        step = fleet.version
        await self._saver.save_if_due(fleet, feed.positions[step], last=step == self.last_step, stopping=stopping)

    def _finish_if_far(self, step: int, metrics: Metrics) -> None:
        if (limit := self.config.algorithm.kl_stop) and metrics.get("kl", 0) >= limit and step < self.last_step:
            self.last_step = step
            self._recorder.event("kl_stop", f"The KL is {metrics['kl']:.3g}, past algorithm.kl_stop, so the run ends.")

    def _replica_lost(self, loss: WorkerLost) -> None:
        self._recorder.health.worker_lost(loss, "Replacing it")

    async def _hurry_on_stop(self, fleet: Fleet) -> None:
        """The save needs no replica, so one that is stuck must not use up the platform's grace period."""
        await self._stop.wait()
        await asyncio.sleep(_STOP_SECONDS)
        fleet.dismiss_replicas()
        await asyncio.Future()

    async def _drive(self, fleet: Fleet) -> None:
        await self.unless_stopped(asyncio.to_thread(self._recorder.tracker.check))
        start = await self.unless_stopped(self._saver.restore(fleet))
        self.last_step = self.config.train.steps
        prompts = PromptSource(self.config, self._checked.train, start.position)
        feed = Feed(self.config, prompts, fleet.dispatcher, start.step)
        await self._recorder.rewind(start.step)
        if self.config.algorithm.kl_stop:
            self._finish_if_far(start.step, self._recorder.final_metrics())
        await self.unless_stopped(fleet.open(start.step))
        try:
            await self.evaluate_if_due(fleet)
            self._idle = fleet.dispatcher.idle_seconds()
            await train_steps(self, fleet, feed)
        except Stopped:
            await self.save_if_due(fleet, feed, stopping=True)
            raise
        await export_model(self.config, self._checked.chat, fleet.export, self._recorder.folder.model, fleet.version)
        await self._recorder.folder.flush()
        await self._saver.finish()
        self._recorder.folder.update_state(finished=fleet.version)
