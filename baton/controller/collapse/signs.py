"""The signs of a run going bad. Each is a function of the run's history that gives an alarm or None.

The limits are wide, because a false alarm can cost a rollback. tests/unit/test_collapse.py holds them against noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from baton.config.schema import Config
from baton.controller.collapse.history import (
    STRETCH,
    History,
    Reading,
    mean_reward,
    positive,
    reward_std,
    rise,
    starts_of_fall,
)

MAX_STEPS_WITHOUT_FINITE_GRADIENT = 3
_STANDARD_ERRORS = 4.5  # by which the reward must fall
_GROUPS_TO_SHOW_A_GAIN = 10
_SPIKE = 10  # times the usual gradient norm
_LARGE_LR = 1e-4  # for AdamW on all of a pretrained model's weights
_LORA_LR_FACTOR = 10
_SOLVED = 0.8  # the share of eval.pass_reward above which a low entropy is no surprise


@dataclass(frozen=True)
class Alarm:
    """It is a collapse if it has `suspects`. Any other is only a warning, since going back would not help."""

    kind: str
    message: str
    suspects: range = range(0)  # the steps whose updates may have done it
    is_over: Callable[[Sequence[Reading]], bool] = lambda _: True  # asked of a later stretch of steps


Sign = Callable[[History, Config], Alarm | None]


def learning_stops(history: History, config: Config) -> Alarm | None:
    """A large learning rate can ruin a model before there is enough history to show that its reward has fallen."""
    readings = history.scored
    if not readings or not _is_large(max(reading.lr for reading in readings), config):
        return None
    lowest = min(reading.reward for reading in readings)
    alive = [i for i, reading in enumerate(readings) if reading.flat_share < 1 or reading.reward > lowest]
    if not alive:
        return None
    before, after = readings[: alive[-1] + 1], readings[alive[-1] + 1 :]
    if not 3 <= len(after) <= STRETCH or mean_reward(before) <= lowest:
        return None
    flat_share = max(fmean([reading.flat_share for reading in before]), 0.5)
    chance = flat_share ** sum(reading.groups for reading in after)
    return _fall(history, readings, config) if chance < 0.05 / len(before) ** 2 else None


def reward_falls(history: History, config: Config) -> Alarm | None:
    """Compares each of three windows with twice as many steps before it."""
    for length in (3, 8, STRETCH):
        before, after = history.scored[-3 * length : -length], history.scored[-length:]
        if before and _has_fallen(before, after, _STANDARD_ERRORS):
            return _fall(history, [*before, *after], config)
    return None


def reward_declines(history: History, config: Config) -> Alarm | None:
    """Too slowly for any step to be blamed. The best stretch was partly luck, so the limit is wider."""
    best, latest = history.best, history.scored[-STRETCH:]
    if not best or not _has_fallen(best, latest, _STANDARD_ERRORS + 1.5):
        return None
    return Alarm(
        "reward_fall",
        f"The reward is falling away: it was {mean_reward(best):.3g} over {_steps(best)}, and is "
        f"{mean_reward(latest):.3g} over {_steps(latest)}. Unless the prompts have got harder, lower train.lr or raise "
        "algorithm.kl_coef. checkpoint.keep_highest keeps the best checkpoint.",
    )


def entropy_collapses(history: History, config: Config) -> Alarm | None:
    """Entropy also falls fast in a run that learns fast, so this asks that the reward has not risen."""
    before, after = history.scored[-STRETCH - 5 : -5], history.scored[-5:]
    usual = median(positive(before, "entropy") or [0])
    if usual < 0.1 or not all(reading.entropy < usual / 5 for reading in after):
        return None
    if sum(reading.groups for reading in after) < _GROUPS_TO_SHOW_A_GAIN:
        return None
    suspects = _suspects(history, _first_beyond(before + after, lambda entropy: entropy < usual / 2), config)
    if not suspects or _has_learned(history, after) or _is_solved(after):
        return None
    return Alarm(
        "entropy_collapse",
        f"The entropy has collapsed from {usual:.2g} to {median(each.entropy for each in after):.2g} over "
        f"{_steps(after)}, with no gain in reward: the model gives nearly the same answer every time. "
        f"{_lower_the_rate(history, config)} If that does not help, raise algorithm.entropy_coef or algorithm.kl_coef.",
        suspects,
        lambda later: median(positive(later, "entropy") or [0]) > usual / 2 or _is_solved(later),
    )


def entropy_explodes(history: History, config: Config) -> Alarm | None:
    before, after = history.recent[-STRETCH - 5 : -5], history.recent[-5:]
    usual = median(positive(before, "entropy") or [math.inf])
    limit = max(3 * usual, usual + 2)
    if not all(reading.entropy > limit for reading in after):
        return None
    return Alarm(
        "entropy_explosion",
        f"The entropy has jumped from {usual:.2g} to {median(each.entropy for each in after):.2g} over "
        f"{_steps(after)}: the answers are turning into noise. {_lower_the_rate(history, config)}"
        + (" Or lower algorithm.entropy_coef." if config.algorithm.entropy_coef else ""),
        _suspects(history, _first_beyond(before + after, lambda entropy: entropy > 2 * usual), config),
        lambda later: median(positive(later, "entropy") or [0]) < limit,
    )


def entropy_runs_out(history: History, config: Config) -> Alarm | None:
    """The slow kind, in which the reward rises for a while and then stays short of a pass."""
    before, after = history.scored[-2 * STRETCH : -STRETCH], history.scored[-STRETCH:]
    if len(before) < STRETCH or _is_solved(after):
        return None
    start, now = (median(positive(readings, "entropy") or [0]) for readings in (history.first, after))
    if now >= start / 10 or rise(before, after) > 1:
        return None
    return Alarm(
        "entropy_collapse",
        f"The entropy has collapsed from {start:.2g} at the start to {now:.2g}, and the reward has stopped rising at "
        f"{mean_reward(after):.3g}. Unless the task is solved, the model no longer explores. Raise "
        "algorithm.clip_high, algorithm.entropy_coef or rollout.temperature, or lower train.lr.",
    )


def gradient_spikes(history: History, config: Config) -> Alarm | None:
    """It is a collapse only if clipping let it through."""
    latest = history.recent[-1]
    if not (usual := _usual_norm_before_spike(history.recent)):
        return None
    message = (
        f"The gradient has spiked: its norm at step {latest.step} is {latest.grad_norm:.3g}, where {usual:.3g} is "
        "usual. Look for an extreme reward or answer among that step's episodes."
    )
    if (config.train.max_grad_norm or math.inf) <= _SPIKE * usual:
        return Alarm("gradient_spike", f"{message} The update was clipped. If it happens again, lower train.lr.")
    advice = f"Set train.max_grad_norm to about {2 * usual:.1g}, so that such an update is clipped."
    return Alarm("gradient_spike", f"{message} {advice}", range(latest.step, latest.step + 1))


def gradient_is_lost(history: History, config: Config) -> Alarm | None:
    """A run that may not go back stops for this instead, with a message of the Saver's."""
    latest = [reading for reading in history.recent if reading.grad_norm][-MAX_STEPS_WITHOUT_FINITE_GRADIENT:]
    is_lost = sum(not math.isfinite(reading.grad_norm) for reading in latest) == MAX_STEPS_WITHOUT_FINITE_GRADIENT
    if not is_lost or not config.health.max_rollbacks or not (update := _last_update(history, latest[0].step)):
        return None
    message = f"No gradient was finite over {_steps(latest)}. {_lower_the_rate(history, config)}"
    return Alarm("gradient_spike", message, range(update, update + 1))


def sampler_drifts(history: History, config: Config) -> Alarm | None:
    """On the same weights the two sides differ by rounding, and on older ones also by what was learned since."""
    fresh = "Lower train.lr, or try model.dtype: float32. In a mixture of experts, set algorithm.replay_routing."
    stale = "The policy moves too far while episodes are sampled. Lower algorithm.max_staleness or train.lr."
    for name, floor, advice in (("logprob_error", 0.03, fresh), ("stale_logprob_error", 0.1, stale)):
        earlier, latest = positive([*history.first, *history.recent[:-5]], name), positive(history.recent[-5:], name)
        if len(earlier) < 5 or len(latest) < 3:
            continue
        usual = median(positive(history.first, name) or earlier)
        if min(latest) > max(3 * usual, floor):
            return Alarm(
                "logprob_drift",
                f"The sampler and the trainer are drifting apart: their log-probs differ by {median(latest):.2g} on "
                f"average, up from {usual:.2g}. That biases the gradient, and often comes before a collapse. {advice}",
            )
    return None


REWARD_SIGNS: tuple[Sign, ...] = (learning_stops, reward_falls, reward_declines)  # harder rows would show them too
SIGNS: tuple[Sign, ...] = (
    *(gradient_is_lost, gradient_spikes, learning_stops, reward_falls, entropy_collapses, entropy_explodes),
    *(reward_declines, entropy_runs_out, sampler_drifts),
)


def _has_fallen(before: Sequence[Reading], after: Sequence[Reading], standard_errors: float) -> bool:
    """Beyond the noise, and by enough to matter: half the spread of the episodes' rewards, or half the reward.

    On a solved task there is hardly any spread, so the fall must also be a tenth of the reward.
    """
    level = mean_reward(before)
    if (fall := level - mean_reward(after)) <= 0:
        return False
    enough = max(min(reward_std(before), level if level > 0 else math.inf) / 2, abs(level) / 10)
    return fall > enough and rise(before, after) < -standard_errors


def _fall(history: History, readings: Sequence[Reading], config: Config) -> Alarm:
    starts = starts_of_fall(readings)
    before, after = readings[: starts[0]], readings[starts[0] :]
    high, low = mean_reward(before), mean_reward(after)
    likeliest = _suspects(history, after[0].step, config)
    suspects = [step for start in starts for step in _suspects(history, readings[start].step, config)]
    message = f"The reward has collapsed from {high:.3g} to {low:.3g} since step {after[0].step}"
    if not likeliest:
        return Alarm("reward_fall", f"{message}, with no update to explain it. Check the prompts and the rewards.")
    return Alarm(
        "reward_fall",
        f"{message}, probably from the update of step {likeliest[-1]}. {_lower_the_rate(history, config)} If the "
        "answers in episodes/ still look sound, check the prompts and the rewards instead.",
        range(min(suspects), max(suspects) + 1),
        lambda later: fmean([each.reward > (high + low) / 2 for each in later if each.is_scored] or [0]) >= 0.5,
    )


def _suspects(history: History, first_bad: int, config: Config) -> range:
    """A gradient spike just before `first_bad`, or else the last update whose weights that step may have sampled."""
    staleness = config.algorithm.max_staleness
    for count, reading in enumerate(history.recent, 1):
        if 0 < first_bad - reading.step <= 5 + staleness and _usual_norm_before_spike(history.recent[:count]):
            return range(reading.step, reading.step + 1)
    update = _last_update(history, first_bad)
    return range(max(1, update - staleness), update + 1)


def _last_update(history: History, before: int) -> int:
    """0 if no recent step had a gradient."""
    return max(
        (each.step for each in history.recent if each.step < before and 0 < each.grad_norm < math.inf), default=0
    )


def _first_beyond(readings: Sequence[Reading], is_beyond: Callable[[float], bool]) -> int:
    """The step since which the entropy has stayed beyond a limit."""
    return 1 + max((reading.step for reading in readings if not is_beyond(reading.entropy)), default=readings[0].step)


def _usual_norm_before_spike(readings: Sequence[Reading]) -> float | None:
    """None unless the last reading is a spike. Norms have a long tail, so it must also dwarf the largest so far."""
    earlier = positive(_comparable(readings[:-1], readings[-1]), "grad_norm")
    if len(earlier) < 10:
        return None
    usual = median(earlier)
    return usual if max(_SPIKE * usual, 5 * sorted(earlier)[-2]) < readings[-1].grad_norm < math.inf else None


def _comparable(earlier: Sequence[Reading], latest: Reading) -> list[Reading]:
    """The steps whose gradients should be of the same size as the latest one's.

    A step without rewards has another loss than one with them. Where rewards are sparse, a step whose groups are all
    flat has only the small gradient of a KL penalty or an entropy bonus.
    """
    alike = [reading for reading in earlier if reading.is_scored == latest.is_scored]
    varied = [reading for reading in alike if reading.flat_share < 1]
    return varied if varied or latest.flat_share < 1 else alike


def _has_learned(history: History, latest: Sequence[Reading]) -> bool:
    first = [reading for reading in history.first if reading.is_scored and reading.step < latest[0].step]
    return bool(first) and rise(first, latest) > 1


def _is_solved(readings: Sequence[Reading]) -> bool:
    scored = [reading for reading in readings if reading.is_scored]
    return bool(scored) and mean_reward(scored) >= _SOLVED * fmean([each.pass_reward for each in scored])


def _is_large(lr: float, config: Config) -> bool:
    return config.train.optimizer == "adamw" and lr > _LARGE_LR * (_LORA_LR_FACTOR if config.lora.rank else 1)


def _lower_the_rate(history: History, config: Config) -> str:
    lr = max(reading.lr for reading in history.recent)
    if not _is_large(lr, config):
        return "Lower train.lr."
    usual = "1e-5 to 2e-4 with LoRA" if config.lora.rank else "1e-6 to 2e-5"
    return f"Lower train.lr: {lr:.2g} is very large for a pretrained model, which usually takes {usual}."


def _steps(readings: Sequence[Reading]) -> str:
    return f"steps {readings[0].step} to {readings[-1].step}"
