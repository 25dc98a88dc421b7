"""Direct preference optimisation (Rafailov et al. 2023), on rows with `prompt`, `chosen` and `rejected`.

    baton train yamls/dpo.yaml

A pair's loss is -log sigmoid(BETA * margin), which ties two episodes together. Its gradient does not: it is that of
the chosen reply's log-prob minus the rejected one's, times a factor. So this finds each pair's factor first, and then
trains on the weighted log-probs. That is exact for one update a step, with `algorithm.normalizer: sums`.
"""

from typing import Any

import numpy as np

import baton

BETA = 0.1


def step(session: baton.Session) -> None:
    pairs = [[session.episode(reply_to(row, row[name])) for name in ("chosen", "rejected")] for row in session.draw()]
    log_ratios = totals(session.logprobs(pairs)) - totals(session.logprobs(pairs, "reference"))
    margins = BETA * (log_ratios[:, 0] - log_ratios[:, 1])
    factors = BETA * np.exp(-np.logaddexp(0, margins))  # BETA * sigmoid(-margin)
    session.log({"dpo/loss": np.logaddexp(0, -margins).mean(), "dpo/accuracy": (margins > 0).mean()})
    # The normaliser divides by the number of episodes, which is twice the number of pairs.
    session.train(pairs, loss=weighted_cross_entropy, weight=np.outer(2 * factors, [1, -1]))


def reply_to(row: dict[str, Any], reply: Any) -> dict[str, Any]:
    return {"prompt": row["prompt"], "completion": reply, "task": row.get("task")}  # the task matters in a mixture


def weighted_cross_entropy(logprobs: Any, weight: Any) -> Any:
    return -weight * logprobs


def totals(pairs: list[list[np.ndarray]]) -> np.ndarray:
    return np.array([[tokens.sum(dtype=float) for tokens in pair] for pair in pairs])
