"""The `algorithm` section, and the presets that its `name` stands for."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from baton.config.keys import key
from baton.types import Code

PARTS = ("advantage", "loss", "normalizer", "kl_estimator")  # the keys that name a function

_GRPO = {
    "advantage": "group_normalized",
    "whiten": False,
    "loss": "clipped",
    "normalizer": "tokens",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "kl_estimator": "k3",
    "kl_in": "loss",
    "refills": 0,
    "overlong_share": 0.0,
    "teacher_coef": 0.0,
}
COMPARING = ("group_normalized", "group_centered", "leave_one_out")  # estimators whose baseline is the group
_KL_IN_REWARD = {"kl_estimator": "k1", "kl_in": "reward"}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": _GRPO,
    "dr_grpo": _GRPO | {"advantage": "group_centered", "normalizer": "constant"},
    "dapo": _GRPO | {"clip_high": 0.28, "refills": 3, "overlong_share": 0.2},
    "gspo": _GRPO | {"loss": "sequence_clipped", "normalizer": "episodes", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": _GRPO | {"loss": "clipped_weight", "clip_low": 1.0, "clip_high": 4.0},
    "rloo": _GRPO | _KL_IN_REWARD | {"advantage": "leave_one_out", "loss": "whole_clipped", "normalizer": "sums"},
    "reinforce_pp": _GRPO | _KL_IN_REWARD | {"advantage": "returns", "whiten": True},
    "ppo": _GRPO | _KL_IN_REWARD | {"advantage": "gae", "whiten": True},
    "sft": _GRPO | {"loss": "cross_entropy"},
    "distill": _GRPO | {"teacher_coef": 1.0},
}


@dataclass(kw_only=True)
class AlgorithmConfig:
    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo", "sft", "distill"] = key(
        "grpo", "A preset. DPO and others are [recipes](python.md), in `recipes/`."
    )
    advantage: Code | None = key(None, "The advantage estimator: a built-in name or `file.py:function`.")
    whiten: bool | None = key(None, "Shift and scale the advantages to mean 0 and variance 1 over the batch's tokens.")
    loss: Code | None = key(None, "The policy loss: a built-in name or `file.py:function`.")
    normalizer: Code | None = key(None, "The weight of each token's loss: a built-in name or `file.py:function`.")
    clip_low: float | None = key(None, "The ratio is clipped below at 1 minus this.", ge=0)
    clip_high: float | None = key(None, "The ratio is clipped above at 1 plus this.", ge=0)
    minibatches: int = key(1, "Optimizer steps that a batch is split into.", ge=1, le=4096)
    epochs: int = key(1, "Passes over a batch.", ge=1, le=1024)
    max_step_kl: float | None = key(None, "A step makes no more updates once it has moved this far in KL.", gt=0)
    kl_coef: float = key(0.0, "Weight of the KL penalty to the reference model, which is loaded only if needed.", ge=0)
    kl_estimator: Code | None = key(None, "`k1`, `k2`, `k3` or `file.py:function`.")
    kl_in: Literal["loss", "reward"] | None = key(None, "Whether the penalty is in the `loss` or the `reward`.")
    kl_target: float | None = key(None, "Adapt `kl_coef` to hold the KL per token here; null keeps it fixed.", gt=0)
    kl_stop: float | None = key(None, "The run finishes early once the KL per token reaches this.", gt=0)
    teacher_coef: float | None = key(None, "Weight of the per-token reverse KL to `teacher` in the advantage.", ge=0)
    entropy_coef: float = key(0.0, "Weight of the entropy bonus.", ge=0)
    refills: int | None = key(None, "Dynamic sampling: most extra rounds of draws to replace flat groups.", ge=0, le=64)
    overlong_share: float | None = key(None, "The last part of the token budget, which costs up to 1.", ge=0, le=1)
    gamma: float = key(1.0, "The discount per token, for `returns` and `gae`.", ge=0, le=1)
    lam: float = key(0.95, "GAE's lambda.", ge=0, le=1)
    value_lr: float | None = key(None, "The value model's learning rate; null is ten times `train.lr`.", ge=0)
    value_clip: float | None = key(0.2, "How far a value may move in a step and still gain; null is any.", gt=0)
    max_staleness: int = key(0, "Versions by which rollouts may run ahead of training.", ge=0, le=1024)
    max_correction: float | None = key(2.0, "Cap on the trainer-to-sampler importance weight; null omits it.", ge=1)
    replay_routing: bool = key(False, "In a mixture of experts, train each token with the experts that sampled it.")
    mask_truncated: bool = key(False, "Leave episodes that were cut off out of the loss.")

    def resolved(self) -> Any:
        """With the preset's value for each of its keys that is null."""
        return replace(self, **{name: v for name, v in PRESETS[self.name].items() if getattr(self, name) is None})

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_coef or self.kl_stop)
