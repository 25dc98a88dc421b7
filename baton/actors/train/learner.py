"""One training step on one rank: from the whole batch's scores to the optimizer's updates."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.actors.train.backends.interface import Backend
from baton.actors.train.batching.rank_batch import Fetch, RankBatch, as_float64
from baton.actors.train.critic import Critic
from baton.actors.train.estimator import Estimator
from baton.actors.train.head_start import HeadStart, Piece
from baton.actors.train.memory.host import HostCopy
from baton.actors.train.memory.retry import MicrobatchLimit
from baton.actors.train.models import Models
from baton.actors.train.objective import Objective
from baton.actors.train.parallel.collectives import refusing_together
from baton.actors.train.parallel.sharding import load_policy, reshard
from baton.actors.train.plan import StepPlan, plan_step
from baton.actors.train.policy import Distribution
from baton.algorithms.advantages import overlong_penalty
from baton.algorithms.parts import Algorithm
from baton.config.schema import Config
from baton.errors import BatonError, StepRefused
from baton.rewards.weighting import RewardWeights
from baton.types import UNUSED, Episode, Metrics, StepResult, TrainOptions


class Learner:
    """Runs the algorithm on one train rank, and has its backend make the updates. It lasts as long as the rank does.

    Every method is collective: all ranks call it with the same arguments, and all return or raise together.
    """

    def __init__(self, config: Config, backend: Backend) -> None:
        self._algorithm = Algorithm(config.algorithm, config.longest_rollout)
        self._settings = self._algorithm.settings
        self._backend = backend
        self._reward_weights = RewardWeights(config)
        self._token_budgets = {task: view.rollout.token_budget for task, view in config.by_task().items()}
        self._limit = MicrobatchLimit(config.train, backend.device)
        self._host = HostCopy(backend.device)
        self._kl_factor = torch.ones((), dtype=torch.float64)  # by which kl_target has changed kl_coef
        self.updating = False  # whether the step in progress has already changed the weights
        self._models = Models(config, backend)
        self._head_start = HeadStart(backend, 0)
        self._critic: Critic | None = None
        if self._algorithm.needs_values:
            start = load_policy(config)
            self._critic = Critic(config.algorithm, config.train, config.model.dtype, backend.device, start)
            self._critic.before_pass = lambda: backend.before_pass()
        self._estimator = Estimator(config, backend, self._models, self._critic, self._limit)

    def paths(self) -> dict[str, str]:
        """How each model that is loaded is computed, by its role."""
        return self._models.paths()

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a checkpoint holds. Loading one fills these in."""
        critic = {f"value/{name}": tensor for name, tensor in self._critic.tensors().items()} if self._critic else {}
        return self._backend.tensors() | critic | ({"kl_factor": self._kl_factor} if self._settings.kl_target else {})

    def leave_device(self) -> None:
        """Moves all weights and optimizer state to the host, until the next `step` or `logprobs` brings them back.

        Meanwhile the weights can still be sent, saved, loaded and exported.
        """
        policies = [model.policy for model in self._models.loaded().values()]
        tensors = self._backend.optimizer_state()
        if self._critic:
            policies.append(self._critic.policy)
            tensors += self._critic.optimizer_state()
        for policy in policies:
            reshard(policy)
            tensors += policy.parameters()
        self._host.move_out(tensors)

    def logprobs(
        self, episodes: Sequence[Episode], fetch: Fetch, model: str, temperature: float | None
    ) -> list[np.ndarray]:
        """For each episode, the log-probs of its trained tokens under the policy, the reference or the teacher.

        With a `temperature` they are over the whole vocabulary. Without, they have the sampler's, and its kept sets.
        """
        distribution = self._estimator.as_sampled if temperature is None else Distribution(temperature)
        self._host.move_back()
        source = self._models.get(model)
        chosen = [i for i, episode in enumerate(episodes) if episode.sampled_tokens]
        batch = self._estimator.distribute(episodes, [chosen], fetch, [source])
        return batch.gather(self._estimator.logprobs(source, batch, distribution, batch.microbatches))

    def train_ahead(
        self, step: int, episodes: Sequence[Episode], fetch: Fetch, options: TrainOptions, keys: Sequence[Hashable]
    ) -> None:
        """Makes the first update's passes for some whole groups. `step` will know the episodes by their `keys`."""
        self._host.move_back()
        if self._head_start.step != step:
            self._start_afresh(step)
        try:
            self._train_ahead(step, episodes, fetch, options, keys)
        except BaseException:
            self._start_afresh(step)
            raise

    def step(
        self,
        step: int,
        episodes: Sequence[Episode],
        fetch: Fetch,
        options: TrainOptions | None = None,
        keys: Sequence[Hashable] = (),
    ) -> StepResult:
        """Raises StepRefused if the user's code or input fails while the weights are still unchanged."""
        self._host.move_back()
        if self._head_start.step != step:
            self._start_afresh(step)
        try:
            result = self._step(step, episodes, fetch, options or TrainOptions(), keys)
        except StepRefused as error:
            if not self.updating:
                raise
            raise BatonError(f"Step {step} failed after it had already changed the weights. {error}") from None
        finally:
            self._start_afresh(0)
        self.updating = False
        return result

    def _start_afresh(self, step: int) -> None:
        self._backend.drop_gradient()
        self._models.routing.count([])
        self._head_start = HeadStart(self._backend, step)

    def _plan(self, episodes: Sequence[Episode], options: TrainOptions, is_whole: bool) -> StepPlan:
        rewards = self._reward_weights.rewards(episodes) + self._length_penalties(episodes)
        kl_coef = self._settings.kl_coef * self._kl_factor.item()
        with refusing_together(self._backend.device):
            return plan_step(self._algorithm, episodes, rewards, options, kl_coef, is_whole)

    def _train_ahead(
        self, step: int, episodes: Sequence[Episode], fetch: Fetch, options: TrainOptions, keys: Sequence[Hashable]
    ) -> None:
        plan = self._plan(episodes, options, is_whole=False)
        if not plan.has_gradient or plan.credit.needs_whole_batch or not self._head_start.can_take(plan, keys):
            return
        frozen = self._estimator.frozen_models(plan)
        batch = self._estimator.distribute(episodes, plan.minibatches, fetch, [self._models.policy, *frozen.values()])
        estimates = self._estimator.estimate(plan, batch, frozen)
        advantages = plan.credit.assign(batch, estimates)
        # The passes overwrite the old log-probs. The batch must see those that the advantages came from.
        written = replace(estimates, old_logprobs=estimates.old_logprobs.clone())
        objective = Objective(self._algorithm, plan, batch, written, advantages, step)
        count_experts = self._models.routing.counter()

        def accumulate() -> None:
            if self._head_start.is_whole():
                objective.take_update_metrics()  # drops those of a try that ran out of memory
                count_experts(each.pack for each in batch.microbatches() if plan.first_update_gives_old_logprobs)
                self._backend.accumulate([(e.pack, partial(objective.loss, e, True)) for e in batch.microbatches()])

        with self._backend.policy.under(self._estimator.distribution(plan)):
            self._limit.retrying(self._backend.policy, batch, accumulate)
        if (failure := objective.failure()) is not None:
            raise StepRefused(failure)
        if self._head_start.is_whole():
            weights = {keys[i]: plan.weights[i] for i in plan.minibatches[0]}
            found = written if plan.first_update_gives_old_logprobs else estimates
            self._head_start.pieces.append(Piece(weights, [keys[i] for i in batch.indices], found, objective))

    def _step(
        self, step: int, episodes: Sequence[Episode], fetch: Fetch, options: TrainOptions, keys: Sequence[Hashable]
    ) -> StepResult:
        plan = self._plan(episodes, options, is_whole=True)
        frozen = self._estimator.frozen_models(plan)
        offered = len(self._head_start.keys())
        minibatches = plan.minibatches if plan.has_gradient else [_one_to_compare(episodes)]
        early: list[list[int]] = []
        if placed := self._head_start.place(plan, keys):
            done, early = placed
            minibatches = [[i for i in minibatches[0] if i not in done], *minibatches[1:]]
        else:
            self._start_afresh(step)
        batch = self._estimator.distribute(episodes, minibatches, fetch, [self._models.policy, *frozen.values()], early)
        estimates = self._estimator.estimate(plan, batch, frozen)
        self._head_start.fill_in(estimates)
        compared = self._estimator.logprobs_to_compare(plan, batch, estimates)
        advantages = plan.credit.assign(batch, estimates)
        objective = Objective(self._algorithm, plan, batch, estimates, advantages, step)

        with self._backend.policy.under(self._estimator.distribution(plan)):
            metrics = self._update(plan, batch, objective, step)
        metrics |= objective.divergence_metrics() | objective.sampler_error_metrics(*compared)
        metrics |= self._models.routing.metrics()
        if self._critic and plan.has_gradient and estimates.values is not None and advantages.returns is not None:
            retrying = partial(self._limit.retrying, self._critic.policy, batch)
            metrics |= self._critic.fit(batch, as_float64(estimates.values), advantages.returns, step, retrying)
        if self._settings.kl_target:
            metrics["kl_coef"] = plan.kl_coef
            self._adapt_kl_coef(metrics["kl"] / self._settings.kl_target)
        self._check_weights(step)

        reported = advantages.by_episode
        if plan.credit.teacher_coef and plan.has_gradient:
            reported = reported + batch.episode_means(as_float64(objective.teacher_advantages()))
        metrics |= self._size_metrics(plan, batch, episodes) | self._limit.take_metrics()
        if offered:
            metrics |= {"overlap/kept": self._head_start.kept, "overlap/wasted": offered - self._head_start.kept}
        rewards = self._reward_weights.rewards(episodes).tolist()
        return StepResult(metrics, [None if math.isnan(r) else r for r in rewards], reported.tolist())

    def _length_penalties(self, episodes: Sequence[Episode]) -> np.ndarray:
        """Each episode is held against the budget of its own task."""
        lengths = np.array([episode.sampled_tokens for episode in episodes])
        budgets = np.array([self._token_budgets.get(episode.task, self._algorithm.max_tokens) for episode in episodes])
        return overlong_penalty(lengths / budgets, self._settings.overlong_share)

    def _update(self, plan: StepPlan, batch: RankBatch, objective: Objective, step: int) -> Metrics:
        """Makes the step's optimizer updates, and returns the mean of what they report.

        An update's passes show how far the earlier ones have moved the policy, so a single update has no `step_kl`.
        """
        updates: list[Metrics] = []
        latest: Metrics = {}
        failure: str | None = None
        kl_limit = self._settings.max_step_kl or math.inf

        def accept() -> bool:
            nonlocal latest, failure
            latest = objective.take_update_metrics()
            failure = objective.failure()
            return failure is None and not latest["step_kl"] > kl_limit

        def update(number: int) -> Metrics:
            # With no gradient the optimizer still steps, so that momentum and weight decay act as they otherwise would.
            minibatch = batch.minibatches[number % len(batch.minibatches)] if plan.has_gradient else []
            if number == 0 and plan.first_update_gives_old_logprobs:
                count_experts(each.pack for each in minibatch if not each.is_early)
            objective.take_update_metrics()  # drops those of a try that ran out of memory
            if number == 0 and self._head_start.hand_over(objective):
                minibatch = [each for each in minibatch if not each.is_early]
            passes = [(each.pack, partial(objective.loss, each, number == 0)) for each in minibatch]
            return self._backend.update(passes, step, number, accept)

        count_experts = self._models.routing.counter()
        planned = len(plan.minibatches) * self._settings.epochs
        for number in range(planned):
            reported = self._limit.retrying(self._backend.policy, batch, partial(update, number))
            if failure is not None:
                raise StepRefused(failure)
            if latest["step_kl"] > kl_limit:
                break
            updates.append(reported | latest)
            self.updating = True

        metrics = {"loss": 0.0, "grad_norm": 0.0, "lr": 0.0, "clipped": 0.0}
        for name in dict.fromkeys(name for update in updates for name in update):
            metrics[name] = float(np.mean([update[name] for update in updates if name in update]))
        metrics.pop("step_kl", None)
        if plan.has_gradient and planned > 1:
            metrics["step_kl"] = latest["step_kl"]
        skipped = not updates or not math.isfinite(metrics["grad_norm"])
        return metrics | {"updates": len(updates), "update/skipped": float(skipped)}

    def _adapt_kl_coef(self, kl_over_target: float) -> None:
        """Ziegler et al. 2019, section 2.2."""
        if math.isfinite(kl_over_target):
            self._kl_factor *= 1 + 0.1 * np.clip(kl_over_target - 1, -0.2, 0.2)

    def _check_weights(self, step: int) -> None:
        if not all(model.weights_are_finite() for model in (self._backend, self._critic) if model):
            raise BatonError(
                f"Step {step} made weights that are not finite. They were not sent, saved or exported. Lower train.lr "
                "or train.weight_decay and run again, which goes on from the last checkpoint."
            )

    def _size_metrics(self, plan: StepPlan, batch: RankBatch, episodes: Sequence[Episode]) -> Metrics:
        tokens = torch.tensor([batch.packed_tokens, batch.unpacked_tokens], device=self._backend.device)
        packed, unpacked = batch.total(tokens).tolist()
        return {
            "groups/dropped": len({episode.group for episode in episodes if episode.dropped not in (None, UNUSED)}),
            "tokens/packed": packed,
            "tokens/unpacked": unpacked,
            "microbatches": len(batch.microbatches()),
            "tokens/in_loss": sum(episodes[i].sampled_tokens for i in np.flatnonzero(plan.credit.trainable).tolist()),
        }


def _one_to_compare(episodes: Sequence[Episode]) -> list[int]:
    """A step with no gradient still puts one episode through the model, to compare the sampler with the trainer."""
    return [i for i, episode in enumerate(episodes) if episode.sampled_tokens][:1]
