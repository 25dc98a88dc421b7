"""The first stage of a step: what is trained, with which loss and weights. It runs no model, and all ranks agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from baton.actors.train.credit import Credit, GivenCredit, NoCredit, RewardCredit
from baton.algorithms.parts import Algorithm, Loss
from baton.errors import StepRefused
from baton.types import Episode, TrainOptions


@dataclass
class StepPlan:
    loss: Loss
    credit: Credit
    kl_coef: float
    columns: dict[str, list[np.ndarray]]  # a number or an array for each episode
    weights: np.ndarray  # the normaliser's weight for the tokens of each episode
    minibatches: list[list[int]]  # the episodes that each update puts through the model

    @property
    def has_gradient(self) -> bool:
        return any(self.minibatches)

    @property
    def first_update_gives_old_logprobs(self) -> bool:
        """Those of its own minibatch, which saves a pass unless the advantages need them sooner."""
        return self.has_gradient and not self.credit.needs_old_logprobs


def plan_step(
    algorithm: Algorithm,
    episodes: Sequence[Episode],
    rewards: np.ndarray,
    options: TrainOptions,
    kl_coef: float,
    is_whole: bool = True,
) -> StepPlan:
    """A part of a batch is planned as part of the first update. Its weights are relative to a one-token episode's."""
    settings = algorithm.settings
    _check_order(episodes)
    loss = algorithm.step_loss(options.loss, options.columns)
    columns = {name: _as_arrays(entries, episodes, f"The column '{name}'") for name, entries in options.columns.items()}
    usable = np.array([_is_usable(episode, settings.mask_truncated) for episode in episodes], bool)

    credit: Credit
    if options.advantages is not None:
        if "advantages" not in loss.asks_for:
            raise StepRefused(f"{loss.key} does not ask for `advantages`, so those given would be ignored.")
        credit = GivenCredit(_as_arrays(options.advantages, episodes, "`advantages`"), usable)
    elif loss.is_policy_gradient:
        credit = RewardCredit(algorithm, episodes, rewards, usable, kl_coef)
    else:
        credit = NoCredit(usable)

    # A built-in loss has no gradient where the advantage is 0, so such an episode can skip the model.
    may_skip = loss.is_built_in and not settings.needs_reference and not settings.entropy_coef
    lengths = np.array([episode.sampled_tokens for episode in episodes])
    weights = np.zeros(len(episodes))
    minibatches = []
    updates = settings.minibatches if is_whole else 1
    for members in filter(len, np.array_split(np.flatnonzero(credit.trainable), updates)):
        if is_whole:
            weights[members] = algorithm.normalizer(lengths=lengths[members])
        else:
            unit, *found = algorithm.normalizer(lengths=np.append(1, lengths[members]))
            weights[members] = np.array(found) / unit
        minibatches.append([i for i in members.tolist() if not (may_skip and credit.zero_advantage[i])])
    return StepPlan(loss, credit, kl_coef, columns, weights, minibatches)


def _is_usable(episode: Episode, mask_truncated: bool) -> bool:
    masked = mask_truncated and episode.finish_reason == "length"
    return episode.sampled_tokens > 0 and episode.dropped is None and not masked


def _as_arrays(entries: Sequence[Any], episodes: Sequence[Episode], name: str) -> list[np.ndarray]:
    """Checks that each episode has a number, or an array over its trained tokens. A dropped episode gets 0."""
    if len(entries) != len(episodes):
        raise StepRefused(f"{name} has {len(entries)} entries for {len(episodes)} episodes.")
    arrays = []
    for i, (entry, episode) in enumerate(zip(entries, episodes)):
        try:
            array = np.asarray(entry if episode.dropped is None else 0.0, np.float64)
        except (TypeError, ValueError):
            raise StepRefused(f"{name}: entry {i} is not a number or an array of numbers.") from None
        if array.shape not in ((), (episode.sampled_tokens,)):
            raise StepRefused(
                f"{name}: entry {i} has shape {array.shape}, but its episode has {episode.sampled_tokens} trained "
                "tokens. Give one number, or one for each of those tokens."
            )
        if not np.isfinite(array).all():
            raise StepRefused(f"{name}: entry {i} is missing or not finite.")
        arrays.append(array)
    return arrays


def _check_order(episodes: Sequence[Episode]) -> None:
    groups = [episode.group for episode in episodes]
    identities = {(episode.group, episode.index) for episode in episodes}
    if groups != sorted(groups) or len(identities) < len(episodes):
        raise ValueError("A batch must list each group whole and in order (AAAA BBBB), and no episode twice.")
