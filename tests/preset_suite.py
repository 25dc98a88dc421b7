"""What every preset must do on every backend and layout: the updates of its paper, across a checkpoint."""

import math

import reference
from backend_suite import make_episodes, start, train_on, weights_of
from papers import Paper

from baton.actors.train.parallel.shard_files import load_tensors, save_tensors
from baton.actors.train.parallel.sharding import full_tensor

LIMIT = 14
REWARDS = [[1.0, 0.0, 0.25, None, 0.5], [1.0, 1.0, 1.0], [0.3], [0.0, 2.0, 0.5, 1.0]]
# By a case's name: the preset, the learning rate and what else it sets.
CASES = {
    "grpo": ("grpo", 0.2, {}),
    "dr_grpo": ("dr_grpo", 0.3, {}),
    "dapo": ("dapo", 0.2, {}),
    "gspo": ("gspo", 0.1, {}),
    "cispo": ("cispo", 0.2, {"clip_low": 0.03, "clip_high": 0.05}),
    "rloo": ("rloo", 0.1, {"kl_coef": 0.05}),
    "reinforce_pp": ("reinforce_pp", 0.2, {"kl_coef": 0.1, "gamma": 0.9}),
    "ppo": ("ppo", 0.2, {"kl_coef": 0.1, "kl_target": 0.01, "gamma": 0.98, "value_lr": 0.03}),
    "k2-and-entropy": ("grpo", 0.2, {"kl_coef": 0.3, "kl_estimator": "k2", "entropy_coef": 0.1}),
    "k3-in-reward": ("grpo", 0.2, {"kl_coef": 0.1, "kl_in": "reward"}),
}


def check_case(case, folder, device, budget, scratch, **train):
    name, lr, more = CASES[case]
    more = more | {"minibatches": 2, "epochs": 2}
    paper = Paper(name, reference.load(folder), lr, LIMIT, clip=1.0, **more)  # unclipped, SGD would diverge
    for step in (1, 2):
        options = {"rollout": {"max_new_tokens": LIMIT}, "algorithm": {"name": name} | more, "steps": 2} | train
        backend, learner = start(folder, device, lr=lr, max_grad_norm=1.0, max_tokens_per_microbatch=budget, **options)
        if step > 1:
            load_tensors(learner.tensors(), f"{scratch}/{case}-1", lambda: None)
        episodes = make_episodes(paper.model, REWARDS, lengths=(2, 12, 7, 3), seed=step, version=step - 1)
        metrics = train_on(learner, episodes, step).metrics
        loss, norm = paper.step(episodes)
        assert metrics["updates"] == 4
        assert math.isclose(metrics["loss"], loss, rel_tol=1e-3, abs_tol=1e-5), (case, step, metrics["loss"], loss)
        assert math.isclose(metrics["grad_norm"], norm, rel_tol=1e-3), (case, step)
        assert reference.largest_difference(weights_of(backend), paper.model.state_dict()) < 5e-5, (case, step)
        assert (metrics["clipped"] > 0) == (name != "cispo")
        assert save_tensors(learner.tensors(), f"{scratch}/{case}-{step}", lambda: None) is None
    assert len(paper.seen) == 4, (case, paper.seen)  # ratios above and below the range, with each sign of advantage


def check_lora(folder, device, scratch, **train):
    """Against peft's own model in float64, with the bare model as the reference. Returns the trained backend."""
    import peft
    import torch

    options = {"algorithm": {"kl_coef": 0.3}, "lora": {"rank": 4, "alpha": 8}, "lr": 0.2} | train
    base = reference.load(folder)
    for step in (1, 2, 3):
        backend, learner = start(folder, device, **options)
        if step == 1:
            settings = peft.LoraConfig(
                r=4, lora_alpha=8, target_modules=backend.policy.model.peft_config["default"].target_modules
            )
            model = peft.get_peft_model(reference.load(folder), settings).double()
            drawn = {f"base_model.model.{name}": full_tensor(p, torch.float64) for name, p in backend.trained().items()}
            assert not model.load_state_dict(drawn, strict=False).unexpected_keys
        else:
            load_tensors(learner.tensors(), f"{scratch}/lora-{step - 1}", lambda: None)
        episodes = make_episodes(model, REWARDS, seed=step, version=step - 1)
        metrics = train_on(learner, episodes, step).metrics
        reference.sgd_step(model, episodes, 0.2, kl=0.3, start=base)
        assert all(".lora_" in name for name in learner.tensors())
        assert save_tensors(learner.tensors(), f"{scratch}/lora-{step}", lambda: None) is None
    assert metrics["kl"] > 1e-4
    merged = model.merge_and_unload().state_dict()
    assert reference.largest_difference(merged, base.state_dict()) > 1e-3
    assert reference.largest_difference(weights_of(backend), merged) < 1e-5
    return backend
