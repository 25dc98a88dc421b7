"""Who was busy and who waited, from the seconds that each step recorded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from baton.report.reading import Column, spread, stretches

_MAX_STRETCHES = 100
_MAX_ENGINES = 8


@dataclass
class Bar:
    kind: str
    steps: str
    start: float
    seconds: float


@dataclass
class Lane:
    """One row of the timeline. The time between its bars was spent waiting."""

    name: str
    bars: list[Bar] = field(default_factory=list)

    @property
    def busy(self) -> float:
        return sum(bar.seconds for bar in self.bars)


@dataclass
class Timeline:
    seconds: float
    lanes: list[Lane]


def timeline(metrics: Mapping[str, Column]) -> Timeline | None:
    """A step records how long the replicas worked but not when, so their work is drawn from its start."""

    def total(name: str, steps: Sequence[int]) -> float:
        return sum(metrics.get(name, {}).get(step, 0.0) for step in steps)

    names = [name for name in metrics if re.fullmatch(r"rollout-\d+/engine/busy", name)]
    names = spread(sorted(names, key=lambda name: (len(name), name)), _MAX_ENGINES)
    engines = {name: Lane(f"{name.partition('/')[0]} engine") for name in names}
    trainers = Lane("Trainers")
    rollouts = Lane("Rollouts")
    idle_times = metrics.get("time/rollout_idle", {})  # a step with no replicas has none
    now = 0.0
    for steps in stretches(sorted(metrics.get("time/step", {})), _MAX_STRETCHES):
        label = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
        waiting = total("time/wait_for_rollouts", steps)
        training = total("time/train", steps)
        sending = total("time/weight_sync", steps)
        playing = total("time/step", [step for step in steps if step in idle_times]) - total("time/rollout_idle", steps)
        trainers.bars.append(Bar("training", label, now + waiting, training))
        trainers.bars.append(Bar("sending", label, now + waiting + training, sending))
        rollouts.bars.append(Bar("playing", label, now, playing))
        for name, lane in engines.items():  # an engine's busy time includes any evaluation just before the step
            lane.bars.append(Bar("generating", label, now, min(total(name, steps), playing)))
        now += total("time/step", steps)
    lanes = [trainers, rollouts, *engines.values()] if rollouts.busy > 0 else [trainers]
    return Timeline(now, lanes) if now > 0 else None
