import math

import numpy as np
import pytest
import reference
import torch

from baton.algorithms.advantages import group_normalized, weighted_rewards
from baton.algorithms.losses import clipped
from baton.types import Episode


def test_a_group_id_and_not_the_order_decides_the_baseline():
    groups = np.random.default_rng(0).permutation([0, 0, 0, 0, 1, 1, 1, 1])
    assert group_normalized(groups.astype(float), groups.tolist()).tolist() == [0] * 8


def test_unequal_groups_keep_their_own_statistics():
    advantages = group_normalized(np.array([0, 1, 0, 1, 5, 5, 5, 9.0]), [0, 0, 0, 0, 1, 1, 1, 2])
    assert advantages[4:].tolist() == [0] * 4
    assert advantages[:4] == pytest.approx(np.array([-1, 1, -1, 1]) * 0.5 / (math.sqrt(1 / 3) + 1e-4))


@pytest.mark.parametrize(
    "rewards", [[0.35] * 7 + [0], [0.1] * 8, [3, 1, 4, 1], [1e9, 1e9 + 1], [-1, -1, None, -1], [None, None]]
)
def test_advantages_match_exact_arithmetic(rewards):
    expected = reference.advantages([{"group": 0, "reward": reward} for reward in rewards])
    found = group_normalized(np.array(rewards, dtype=float), [0] * len(rewards))
    assert found == pytest.approx(expected, rel=1e-9, abs=0)


def test_a_reward_is_the_weighted_sum_of_the_scores_that_exist():
    scores = [{"a": 1.0, "b": 2.0}, {"a": None, "b": 2.0}, {"a": None}, {"a": 1.0, "environment": 4.0}, {"a": 1.0}]
    episodes = [Episode(1, 0, 0, i, scores=entry) for i, entry in enumerate(scores)]
    episodes[-1].error = "another reward raised"
    np.testing.assert_array_equal(weighted_rewards(episodes, {"a": 0.5, "b": -1}), [-1.5, -2, np.nan, 4.5, np.nan])


def test_the_clip_stops_the_gradient_only_on_the_side_that_the_advantage_favours():
    logprobs = torch.tensor([0.5, 1.5, 0.5, 1.5]).log().requires_grad_()
    clipped(logprobs, torch.zeros(4), torch.tensor([1.0, 1, -1, -1]), 0.2, 0.2).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5, 0, 0, 1.5])
