"""Rewards that a config can name without a file. A class is made once, from the reward's `args`."""

from collections.abc import Callable
from typing import Any

from baton.rewards.answers import ExactMatch, MultipleChoice, gsm8k, math
from baton.rewards.code.reward import Code
from baton.rewards.gym import ReasoningGym
from baton.rewards.model import RewardModel
from baton.rewards.remote import HttpScorer, Judge
from baton.rewards.shape import Format, Length, unfinished

BUILT_IN: dict[str, Callable[..., Any]] = {
    "gsm8k": gsm8k,
    "math": math,
    "multiple_choice": MultipleChoice,
    "exact_match": ExactMatch,
    "code": Code,
    "reasoning_gym": ReasoningGym,
    "format": Format,
    "length": Length,
    "unfinished": unfinished,
    "reward_model": RewardModel,
    "http": HttpScorer,
    "judge": Judge,
}
