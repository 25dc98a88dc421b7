"""pass@k and standard errors, against counting every case."""

import itertools
import math
import statistics

import numpy as np
import pytest

from baton.config.schema import EvalConfig
from baton.controller.outputs.metrics import eval_metrics
from baton.types import Episode


def evaluate(rows, **settings):
    episodes = [Episode(0, row, row, i) for row, rewards in enumerate(rows) for i in range(len(rewards))]
    config = EvalConfig(generations=len(rows[0]), **settings)
    found = eval_metrics(episodes, np.array(rows, float).ravel(), {None: config})
    return {f"eval/{name}": value for name, value in found.items()}


@pytest.mark.parametrize(("size", "ks"), [(1, [1]), (2, [1, 2]), (7, [1, 2, 4, 7]), (8, [1, 2, 4, 8])])
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass(size, ks):
    rows = np.random.default_rng(size).choice([0, 0.4, 0.5, 2, math.nan], (30, size), p=[0.4, 0.3, 0.1, 0.1, 0.1])
    metrics = evaluate(rows.tolist(), pass_reward=0.5)
    assert [name for name in metrics if "pass" in name] == [
        f"eval/pass_at_{k}/{x}" for k in ks for x in ("mean", "stderr")
    ]
    scored = [[reward for reward in row if not math.isnan(reward)] for row in rows.tolist()]
    expected = {"reward": [statistics.mean(row) for row in scored if row]}
    for k in ks:
        subsets = [list(itertools.combinations(row, k)) for row in scored]
        shares = expected[f"pass_at_{k}"] = [sum(max(s) >= 0.5 for s in row) / len(row) for row in subsets if row]
        assert metrics[f"eval/pass_at_{k}/mean"] == pytest.approx(statistics.mean(shares))
    for name, values in expected.items():
        assert metrics[f"eval/{name}/stderr"] == pytest.approx(statistics.stdev(values) / math.sqrt(len(values)))


def test_the_estimate_is_unbiased():
    outcomes = list(itertools.product([0, 1], repeat=5))
    chances = [0.3 ** sum(outcome) * 0.7 ** (5 - sum(outcome)) for outcome in outcomes]
    for k in (1, 2, 4, 5):
        estimates = [evaluate([outcome])[f"eval/pass_at_{k}/mean"] for outcome in outcomes]
        assert np.dot(chances, estimates) == pytest.approx(1 - 0.7**k)


def test_rounding_fails_no_episode_and_too_little_data_gives_nan():
    metrics = evaluate([[0.7 + 0.2 + 0.1, math.nan]])
    assert metrics["eval/pass_at_1/mean"] == 1
    assert math.isnan(metrics["eval/pass_at_1/stderr"])
    assert math.isnan(metrics["eval/pass_at_2/mean"])
