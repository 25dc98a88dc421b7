"""What the controller works out from a step's episodes."""

import pytest

from baton.controller.outputs.metrics import step_metrics
from baton.types import NOT_SAMPLED, Batch, Episode, StepResult

TIMES = {"time/step": 3.0, "time/train": 1.0, "time/weight_sync": 1.0}


def measure(groups, version=0):
    episodes = [
        Episode(1, group, group, index, oldest_version=version)
        for group, rewards in enumerate(groups)
        for index in range(len(rewards))
    ]
    rewards = [reward for group in groups for reward in group]
    return step_metrics(Batch(1, episodes, []), StepResult({}, rewards, [0.0] * len(rewards)), TIMES, 0.0, True)


@pytest.mark.parametrize(
    ("groups", "share"),
    [
        ([[0, 1], [1, 1], [0, 0], [0.5, 1]], 0.5),
        ([[1, None, 1], [0, None, 1], [None, None]], 0.5),
        ([[None, None]], 1),
    ],
)
def test_a_group_is_flat_when_its_scored_episodes_have_one_reward(groups, share):
    assert measure(groups)["groups/flat"] == share


def test_a_group_is_scored_when_any_of_its_episodes_is():
    assert measure([[0, 1], [None, 1], [None, None]])["groups/scored"] == 2


def test_given_conversations_have_no_flat_share_unless_they_are_given_rewards():
    assert "groups/flat" not in measure([[None, None]], NOT_SAMPLED)
    assert measure([[0, 1]], NOT_SAMPLED)["groups/flat"] == 0
