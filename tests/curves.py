"""Made-up runs, sampled episode by episode so that their noise is a real run's, and the demo's recorded curves."""

import csv

import numpy as np
from harness import ROOT


def demo(lr):
    """What yamls/demo.yaml recorded with this learning rate."""
    with (ROOT / "tests/fixtures/demo-curves.csv").open() as file:
        lines = [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]
    return [line for line in lines if line["lr"] == lr]


def made_up(seed, skill, groups=16, entropy=1.0, grad_norm=1.0, error=0.008, stale_error=0.0, lr=1e-6):
    """`skill` is each step's log-odds of a right answer to an average prompt. The others are numbers or such arrays.

    Prompts differ widely, the skill wanders, and gradient norms have a long tail.
    """
    rng, steps = np.random.default_rng(seed), len(skill)
    wander = np.convolve(rng.normal(0, 0.04, steps), 0.9 ** np.arange(30))[:steps]
    odds = (skill + wander)[:, None] + rng.normal(0, 2, (steps, groups))
    rewards = rng.random((steps, groups, 8)) < 1 / (1 + np.exp(-odds[..., None]))
    flat = (rewards.all(2) | ~rewards.any(2)).mean(1)
    columns = {
        "step": np.arange(1, steps + 1),
        "reward/mean": rewards.mean((1, 2)),
        "reward/std": rewards.std((1, 2)),
        "episodes/count": groups * 8,
        "groups/flat": flat,
        "entropy": entropy * rng.lognormal(0, np.where(flat == 1, 0.7, 0.25)),  # a flat step measures one episode
        "grad_norm": grad_norm * rng.lognormal(0, 0.5, steps) * (flat < 1),
        "lr": lr,
        "logprob_error/mean": error * rng.lognormal(0, 0.3, steps),
        "logprob_error/stale_mean": stale_error * rng.lognormal(0, 0.3, steps),
    }
    rows = zip(*(np.broadcast_to(column, steps).tolist() for column in columns.values()))
    return [dict(zip(columns, row)) for row in rows]
