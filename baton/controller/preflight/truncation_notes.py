"""What a run that samples with `top_p` or `top_k` is told at its start."""

from baton.config.schema import RolloutConfig
from baton.support.kept_sets import MAX_KEPT


def truncation_notes(rollout: RolloutConfig) -> list[str]:
    if rollout.top_k == 1:
        return ["Warning: rollout.top_k: 1 leaves no choice of token, so a policy-gradient loss has no gradient."]
    if rollout.top_p < 1 and rollout.top_k is None:
        return [
            f"rollout.top_p: in training, a nucleus of more than {MAX_KEPT:,} tokens is cut to its likeliest "
            f"{MAX_KEPT:,}. The metric kept/at_limit says how often."
        ]
    return []
